"""A matmul on Hopper's warpgroup instructions, for 16-bit operands with aligned rows. Either may be transposed.

One warp has TMA fill a ring of tiles, from which two warpgroups compute 64 x 256 results each. Two blocks form a
cluster, and each loads half of the right operand for both. The blocks are persistent and take one tile after another,
so the next tile's loads overlap this tile's stores.
"""

from std.math import ceildiv
from std.sys import size_of

from .fragments import column_of, row_of
from .gpu import THREADS, Bytes, Floats, Kernel, Launcher, TensorMap, Thread, divide, item
from .hopper import PANEL, Panels, Ring, await_matmuls, await_stores, begin_matmuls, end_matmuls, coordinates
from .problems import Form, Matmul

comptime DOWN = 128
comptime DEPTH = 64
comptime BAND = 8  # Tiles are visited in bands of this many rows, so that the running clusters share their operands.


@fieldwise_init
struct WarpgroupMatmul[form: Form, ACROSS: Int = 256](Kernel):
    comptime Box = Panels[Self.form.dtype, PANEL, PANEL]
    comptime Stages = Ring[4 if Self.ACROSS == 256 else 6, (DOWN + Self.ACROSS) // PANEL * Self.Box.bytes]
    comptime Staging = Panels[Self.form.dtype, 16, PANEL]  # each warp has two
    comptime staging_bytes = 8 * 2 * Self.Staging.bytes
    comptime shared_bytes = Self.Stages.bytes + Self.staging_bytes + Self.Stages.mbarrier_bytes
    comptime threads = 2 * THREADS + 32
    comptime cluster = 2

    var left: TensorMap
    var right: TensorMap
    var results: TensorMap
    var problem: Matmul
    var down: Int  # the number of tiles in each direction, where a tile is a cluster's work
    var across: Int
    var clusters: Int

    @always_inline
    def tile(self, number: Int, rank: Int) -> Tuple[Int, Int, Int]:
        """Return a tile's index in the batch, its top row and its left column."""
        var index, within = divide(number, self.down * self.across)
        var band, in_band = divide(within, BAND * self.across)
        var column, row = divide(in_band, min(BAND, self.down - BAND * band))
        return index, ((BAND * band + row) * Self.cluster + rank) * DOWN, column * Self.ACROSS

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        var ring = Self.Stages(shared, shared.unsafe_offset(Self.Stages.bytes + Self.staging_bytes))
        var number, rank = divide(thread.block(), Self.cluster)
        var tiles, group, step = self.problem.batch * self.down * self.across, thread.warpgroup(), UInt32(0)
        if thread.index() == 0:
            ring.start(thread, 8 * Self.cluster)
        thread.cluster_barrier()
        if group < 2:
            while number < tiles:
                var index, top, left = self.tile(number, rank)
                comptime if Self.form.adds:
                    self.prefetch_added(thread, index, top, left)
                var sums = Self.multiply(thread, ring, step, Int32(self.problem.depth), group)
                top += thread.index() // 32 * 16
                self.store(thread, shared.unsafe_offset(Self.Stages.bytes), sums, index, top, left)
                number += self.clusters
            await_stores(thread)
        elif thread.index() == 2 * THREADS:
            while number < tiles:
                var index, top, left = self.tile(number, rank)
                for k in range(0, self.problem.depth, DEPTH):
                    self.load(thread, ring, step, index, top, left, k, rank)
                    step += 1
                number += self.clusters
        thread.cluster_barrier()  # the other block may still arrive at this one's mbarriers

    @always_inline
    def load[
        T: Thread
    ](self, thread: T, ring: Self.Stages, step: UInt32, index: Int, top: Int, left: Int, k: Int, rank: Int):
        var full = ring.claim(thread, step)
        comptime for i in range(DOWN // PANEL):
            var row = top + PANEL * i
            var first = coordinates(row, 0, k, index) if Self.form.left_transposed else coordinates(k, 0, row, index)
            thread.load_box(ring.stage(step, i * Self.Box.bytes), self.left, first, full)
        comptime for i in range(0, Self.ACROSS // PANEL, Self.cluster):
            var column, to = left + PANEL * (i + rank), ring.stage(step, (DOWN // PANEL + i + rank) * Self.Box.bytes)
            var first = coordinates(k, 0, column, index) if Self.form.right_transposed else coordinates(
                column, 0, k, index
            )
            thread.load_box[Self.cluster](to, self.right, first, full)

    @always_inline
    def prefetch_added[T: Thread](self, thread: T, index: Int, top: Int, left: Int):
        comptime size = size_of[Self.form.result]()
        var problem, row = self.problem.one[Self.form](index), top + thread.index() // 2
        comptime for line in range(0, Self.ACROSS * size // 128, 2):
            var column = left + (line + thread.index() % 2) * (128 // size)
            if row < problem.m and column < problem.n:
                thread.prefetch(problem.added + (row * problem.n + column) * size)

    @staticmethod
    @always_inline
    def multiply[
        T: Thread
    ](thread: T, ring: Self.Stages, mut step: UInt32, depth: Int32, group: Int) -> Floats[Self.ACROSS // 2]:
        comptime a_transposed, b_transposed = Self.form.left_transposed, not Self.form.right_transposed
        var sums, done = thread.fence_registers(Floats[Self.ACROSS // 2](0)), Int32(0)
        while done < depth:
            ring.await_full(thread, step)
            var a, b = Self.Box(ring.stage(step, group * Self.Box.bytes)), Self.Box(
                ring.stage(step, 2 * Self.Box.bytes)
            )
            begin_matmuls(thread)
            comptime for k in range(0, DEPTH, 16):
                var left, right = a.descriptor[a_transposed](thread, k), b.descriptor[b_transposed](thread, k)
                sums = thread.wgmma[Self.form.dtype, a_transposed, b_transposed, True](left, right, sums)
            end_matmuls(thread)
            await_matmuls[but_the_last=True](thread)
            if done > 0:
                ring.release[Self.cluster](thread, step - 1)
            step += 1
            done += Int32(DEPTH)
        await_matmuls(thread)
        ring.release[Self.cluster](thread, step - 1)
        return thread.fence_registers(sums)

    @always_inline
    def store[
        T: Thread
    ](self, thread: T, staging_memory: Bytes, sums: Floats[Self.ACROSS // 2], index: Int, top: Int, left: Int):
        comptime result = Self.form.result
        var problem = self.problem.one[Self.form](index)
        var row, column = top + row_of(thread, 0), left + column_of(thread, 0)
        var rows_inside, columns_inside = Int32(problem.m - row), Int32(problem.n - left)
        comptime for panel in range(Self.ACROSS // PANEL):
            var values = sums.slice[PANEL // 2, offset=panel * PANEL // 2]()
            comptime for i in range(0, PANEL // 2, 2):
                comptime down, across = i % 4 * 4, PANEL * panel + i // 4 * 8
                var inside = Int32(down) < rows_inside and Int32(across) < columns_inside
                var pair = problem.epilogue[Self.form, aligned=True](
                    values.slice[2, offset=i](), row + down, column + across, inside
                )
                values = values.insert[offset=i](pair)
            comptime if result == Self.form.dtype:
                await_stores[but_the_last=True](thread)
                thread.warp_barrier()
                var staging = Self.Staging(
                    staging_memory.unsafe_offset((thread.index() // 32 * 2 + panel % 2) * Self.Staging.bytes)
                )
                staging.store(thread, values, self.results, coordinates(left + PANEL * panel, 0, top, index))
            else:
                comptime for i in range(0, PANEL // 2, 2):
                    comptime down, across = i % 4 * 4, PANEL * panel + i // 4 * 8
                    if Int32(down) < rows_inside and Int32(across) < columns_inside:
                        var to = item[result](problem.result, (row + down) * problem.n + column + across)
                        to.unsafe_store[alignment=8](values.slice[2, offset=i]().cast[result]())


@no_inline
def multiply_on_hopper[L: Launcher, //, form: Form](gpu: L, problem: Matmul) raises:
    def map(address: Int, rows: Int, columns: Int, step: Int, box: Int) raises {imm} -> TensorMap:
        var sizes = SIMD[DType.int64, 4](Int64(columns), 1, Int64(rows), Int64(problem.batch))
        return gpu.tensor_map(address, sizes, SIMD[DType.int64, 4](1, Int64(columns), Int64(columns), Int64(step)), box)

    comptime K = WarpgroupMatmul[form]
    var m, n, depth = problem.m, problem.n, problem.depth
    var left = map(
        problem.left,
        depth if form.left_transposed else m,
        m if form.left_transposed else depth,
        problem.left_step,
        PANEL,
    )
    var right = map(
        problem.right,
        n if form.right_transposed else depth,
        depth if form.right_transposed else n,
        problem.right_step,
        PANEL,
    )
    var down, across = ceildiv(m, K.cluster * DOWN), ceildiv(n, K.ACROSS)
    var clusters = min(problem.batch * down * across, gpu.processors() // K.cluster)
    var results = map(problem.result, m, n, problem.result_step, 16)
    gpu.launch(clusters * K.cluster, K(left, right, results, problem, down, across, clusters))
