"""An FP8 matmul on Hopper's warpgroup instructions, with the whole epilogue fused, so its sums never reach memory.

The epilogue takes about as long as the sums, so two warpgroups take turns: one has the tensor cores for a tile of
128 x 128, while the other finishes its last tile. Both operands have the summed dimension innermost. To TMA and to the
descriptors, two FP8 values look like one 16-bit value, so the tiles are loaded exactly as in matmul_hopper.mojo.

The tensor cores keep only about 14 bits of an FP8 sum. That is enough for a sum over a layer's width, and not for one
over all the tokens, so a weight's gradient is left to the vendor's matmul.
"""

from std.math import ceildiv

from .fp8_epilogue import FP8, TILE_COLUMNS, TILE_ROWS, Epilogue, Steps
from .fragments import column_of, row_of
from .gpu import THREADS, Bytes, Floats, Kernel, Launcher, TensorMap, Thread, divide
from .hopper import MBARRIER_BYTES, PANEL, Staged, await_matmuls, begin_matmuls, end_matmuls
from .matmul_hopper import DEPTH, DOWN, WarpgroupMatmul
from .problems import Form, Matmul

comptime ACROSS = 2 * TILE_COLUMNS
comptime Sums = Floats[ACROSS // 2]  # a thread's share of 64 rows
comptime Rounded = SIMD[DType.bfloat16, TILE_COLUMNS // 2]


@fieldwise_init
struct WarpgroupFp8Matmul[steps: Steps](Kernel):
    comptime Pairs = WarpgroupMatmul[Form(DType.bfloat16, False, True), ACROSS]
    comptime Stages = Self.Pairs.Stages
    comptime tile_bytes = 2 * TILE_ROWS * TILE_COLUMNS  # each warp stages one tile
    comptime mbarriers_at = Self.Stages.bytes + 8 * Self.tile_bytes
    comptime shared_bytes = Self.mbarriers_at + 2 * MBARRIER_BYTES + Self.Stages.mbarrier_bytes
    comptime threads = 3 * THREADS  # the third warpgroup loads, and gives most of its registers to the other two
    comptime cluster = Self.Pairs.cluster

    var pairs: Self.Pairs  # the same matmul on pairs of values, which orders the tiles and loads them
    var epilogue: Epilogue[Self.steps]

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        var turns = shared.unsafe_offset(Self.mbarriers_at)  # an mbarrier for each warpgroup
        var ring = Self.Stages(shared, turns.unsafe_offset(2 * MBARRIER_BYTES))
        var first, rank = divide(thread.block(), Self.cluster)
        var tiles, clusters, group = self.pairs.down * self.pairs.across, self.pairs.clusters, thread.warpgroup()
        if thread.index() == 0:
            comptime for i in range(2):
                thread.start_mbarrier(turns.unsafe_offset(i * MBARRIER_BYTES), 4)
            ring.start(thread, 4 * Self.cluster)
        thread.cluster_barrier()
        if group < 2:
            thread.order["setmaxnreg.inc.sync.aligned.u32 232;"]()
            var factors, warp = self.epilogue.start(), thread.index() // 32
            var staged = Staged(shared.unsafe_offset(Self.Stages.bytes + warp * Self.tile_bytes))
            var count = UInt32(divide(self.pairs.problem.depth + DEPTH - 1, DEPTH)[0])  # of the steps in a tile
            var step, parity = UInt32(group) * count, UInt32(1 - group)
            for number in range(first + group * clusters, tiles, 2 * clusters):
                var _, top, left = self.pairs.tile(number, rank)
                top += warp % 4 * TILE_ROWS
                self.epilogue.prefetch(thread, top, left, ACROSS)
                thread.await_phase(turns.unsafe_offset(group * MBARRIER_BYTES), parity)
                var others_turn = turns.unsafe_offset((1 - group) * MBARRIER_BYTES)
                var even, odd = Self.multiply(thread, ring, step, count, others_turn)
                var panel = (Self.rounded[0](even), Self.rounded[0](odd))
                var next_panel = (Self.rounded[1](even), Self.rounded[1](odd))
                var column = left
                while column < left + ACROSS:  # not unrolled, so that the epilogue's code is there only once
                    Self.stage(thread, staged, panel[0], panel[1])
                    self.epilogue.finish(thread, staged, top, column, self.epilogue.n, factors)
                    panel, column = next_panel, column + TILE_COLUMNS
                step, parity = step + 2 * count, parity ^ 1
            self.epilogue.record_amax(thread, factors)
        else:
            thread.order["setmaxnreg.dec.sync.aligned.u32 40;"]()
            var step = UInt32(0)
            for number in range(first, tiles if thread.index() == 2 * THREADS else 0, clusters):
                var _, top, left = self.pairs.tile(number, rank)
                for k in range(0, self.pairs.problem.depth, DEPTH):
                    self.pairs.load(thread, ring, step, 0, top, left, k, rank)
                    step += 1
        thread.cluster_barrier()  # the other block may still arrive at this one's mbarriers

    @staticmethod
    @always_inline
    def multiply[
        T: Thread
    ](thread: T, ring: Self.Stages, first: UInt32, count: UInt32, next_turn: Bytes) -> Tuple[Sums, Sums]:
        """Return the sums of the even groups of eight rows, and of the odd ones. So a warp has 32 adjacent rows."""
        comptime Box = Self.Pairs.Box
        comptime EIGHT_ROWS = 8 * 2 * PANEL
        var even, odd, step = thread.fence_registers(Sums(0)), thread.fence_registers(Sums(0)), first
        while step != first + count:
            ring.await_full(thread, step)
            var a, next_a = Box(ring.stage(step)), Box(ring.stage(step, EIGHT_ROWS))
            var b = Box(ring.stage(step, 2 * Box.bytes))
            begin_matmuls(thread)
            comptime for k in range(0, DEPTH, 16):
                var right = b.descriptor[False](thread, k)
                even = thread.wgmma[FP8, False, False, True](a.descriptor[False, 2](thread, k), right, even)
                odd = thread.wgmma[FP8, False, False, True](next_a.descriptor[False, 2](thread, k), right, odd)
            end_matmuls(thread)
            await_matmuls[but_the_last=True](thread)
            if step != first:
                ring.release[Self.cluster](thread, step - 1)
            step += 1
        thread.warp_barrier()
        if thread.index() % 32 == 0:
            thread.arrive(next_turn)
        await_matmuls(thread)
        ring.release[Self.cluster](thread, step - 1)
        return thread.fence_registers(even), thread.fence_registers(odd)

    @staticmethod
    @always_inline
    def rounded[panel: Int](sums: Sums) -> Rounded:
        return sums.slice[TILE_COLUMNS // 2, offset=panel * TILE_COLUMNS // 2]().cast[DType.bfloat16]()

    @staticmethod
    @always_inline
    def stage[T: Thread](thread: T, staged: Staged, even: Rounded, odd: Rounded):
        thread.warp_barrier()
        comptime for i in range(0, TILE_COLUMNS // 2, 2):
            var down, across = row_of(thread, 0) + i // 2 % 2 * 16, column_of(thread, 0) + i // 4 * 8
            staged.at(down, across).unsafe_store[alignment=4](even.slice[2, offset=i]())
            staged.at(down + 8, across).unsafe_store[alignment=4](odd.slice[2, offset=i]())
        thread.warp_barrier()


@no_inline
def multiply_fp8_on_hopper[
    L: Launcher, steps: Steps, //
](gpu: L, left: Int, right: Int, depth: Int, epilogue: Epilogue[steps]) raises:
    comptime K = WarpgroupFp8Matmul[steps]
    var m, n, pairs = epilogue.m, epilogue.n, Int64(depth // 2)

    def map(address: Int, rows: Int) raises {imm} -> TensorMap:
        var sizes = SIMD[DType.int64, 4](pairs, 1, Int64(rows), 1)
        return gpu.tensor_map(address, sizes, SIMD[DType.int64, 4](1, pairs, pairs, pairs * Int64(rows)), PANEL)

    var down, across = ceildiv(m, K.cluster * DOWN), ceildiv(n, ACROSS)
    var clusters, problem = min(down * across, gpu.processors() // K.cluster), Matmul(0, left, right, m, n, depth // 2)
    var loads = K.Pairs(map(left, m), map(right, n), TensorMap(0, 0), problem, down, across, clusters)
    gpu.launch(clusters * K.cluster, K(loads, epilogue))
