"""Causal attention in bf16 on Hopper's warpgroup matmuls (wgmma) and tensor copies (TMA), forward and backward.

A warpgroup keeps 64 queries, or 64 keys, fixed in shared memory. The other side streams through a ring buffer that one
thread refills. Several warpgroups share a multiprocessor, so one's softmax overlaps another's matmuls. The backward
pass is two kernels. That costs two more matmuls than a single kernel, but needs no atomic adds and no fp32 buffer for
them. The head size must be a multiple of eight, and at most 128.

With `casts`, the kernels can write their results in FP8 for the next matmuls. The gradients then have no bf16 copy.
"""

from std.math import ceildiv, exp2, log2, recip, sqrt

from .fp8_epilogue import Cast
from .fragments import Rows, column_of, reduce_rows, row_of, spread
from .gpu import THREADS, Bytes, Floats, Kernel, Launcher, Floats8, TensorMap, Thread, divide, item
from .hopper import (
    MBARRIER_BYTES,
    PANEL,
    Panels,
    Ring,
    Staged,
    await_matmuls,
    await_stores,
    begin_matmuls,
    end_matmuls,
    coordinates,
)
from .problems import HIDDEN, LOG2_E, PADDED, Attention, Heads, hide_future

comptime BF16 = DType.bfloat16
comptime SIDE = 64  # a warpgroup's tile of scores is SIDE x SIDE
comptime WARP_ROWS = 16
# For each pair of queries: minus their log-sum-exp in base 2, and then their dot(output, d_output).
comptime STATISTICS_BYTES = 2 * 4 * SIDE


@fieldwise_init
struct Tiling(TrivialRegisterPassable):
    var groups: Int  # warpgroups in a block
    var resident: Int
    var stages: Int


comptime Tile[width: Int] = Panels[BF16, SIDE, width]
comptime Scores = Floats[SIDE // 2]


@always_inline
def dots[T: Thread, width: Int](thread: T, left: Tile[width], right: Tile[width]) -> Scores:
    """Start the matmul of `left` with the transpose of `right`.

    The left operand stays in shared memory, because ptxas 13.0 overwrites one that stays in registers during a loop.
    """
    var sums = Scores(0)
    comptime for d in range(0, width, 16):
        sums = thread.wgmma[BF16, False, False, (d > 0)](
            left.descriptor[False](thread, d), right.descriptor[False](thread, d), sums
        )
    end_matmuls(thread)
    return sums


@always_inline
def add_weighted_rows[
    T: Thread, width: Int
](thread: T, mut sums: Floats[width // 2], weights: SIMD[BF16, SIDE // 2], tile: Tile[width]):
    """Start adding a weighted sum of the tile's rows to `sums`."""
    comptime for j in range(0, SIDE, 16):
        sums = thread.wgmma_from_registers[True, True](
            weights.slice[8, offset=j // 2](), tile.descriptor[True](thread, j), sums
        )


@always_inline
def by_row[count: Int](rows: Rows) -> Floats[count]:
    var values = Floats[count](0)
    comptime for i in range(count):
        values[i] = rows[i // 2 % 2]
    return values


@always_inline
def fold_rows[count: SIMDLength, //, largest: Bool](values: Floats[count]) -> Floats8:
    var folded = values.slice[8]()
    comptime for i in range(8, count, 8):
        folded = max(folded, values.slice[8, offset=i]()) if largest else folded + values.slice[8, offset=i]()
    return folded


@always_inline
def without_future[
    T: Thread, //, rows_are_keys: Bool = False
](thread: T, var scores: Scores, top: Int, left: Int) -> Scores:
    comptime for i in range(0, SIDE // 2, 8):
        scores = scores.insert[offset=i](
            hide_future[rows_are_keys](thread, scores.slice[8, offset=i](), top, left + 2 * i)
        )
    return scores


@always_inline
def without_padding[
    T: Thread, //, rows_are_keys: Bool = False
](thread: T, problem: Attention, var scores: Scores, row: Int, top: Int, left: Int, hidden: Float32) -> Scores:
    comptime for i in range(0, SIDE // 2, 8):
        var part = problem.hide_padding[rows_are_keys](
            thread, scores.slice[8, offset=i](), row, top, left + 2 * i, hidden
        )
        scores = scores.insert[offset=i](part)
    return scores


@always_inline
def dropout_factors[T: Thread](thread: T, problem: Attention, row: Int, head: Int, top: Int, left: Int) -> Scores:
    var factors = Scores(0)
    comptime for i in range(0, SIDE // 2, 8):
        factors = factors.insert[offset=i](problem.dropout_factors(thread, row, head, top, left + 2 * i))
    return factors


@always_inline
def cast_staged[
    T: Thread, width: Int
](thread: T, cast: Cast, problem: Attention, tile: Tile[width], row: Int, top: Int, head: Int):
    """Write the warp's rows of one head in FP8. `head` counts along the packed queries, keys and values."""
    thread.warp_barrier()
    if top < problem.time:
        var factors, token, first = cast.start(), row * problem.time + top, head * problem.dim
        for panel in range(width // PANEL):
            var staged = Staged(tile.warp_rows(thread, panel))
            cast.finish[WARP_ROWS](thread, staged, token, first + panel * PANEL, first + problem.dim, factors)
        cast.record_amax(thread, factors)


@fieldwise_init
struct BlockMemory[width: Int, tiling: Tiling, tensors: Int](ImplicitlyCopyable):
    """A block's shared memory: each warpgroup's fixed tiles, a ring with two tiles in each stage, and the mbarriers."""

    comptime Stages = Ring[Self.tiling.stages, 2 * Tile[Self.width].bytes]
    comptime fixed_bytes = Self.tensors * Self.tiling.groups * Tile[Self.width].bytes
    comptime statistics_at = Self.fixed_bytes + Self.Stages.bytes
    comptime mbarriers_at = Self.statistics_at + Self.tiling.stages * STATISTICS_BYTES
    comptime bytes = Self.mbarriers_at + MBARRIER_BYTES + Self.Stages.mbarrier_bytes

    var shared: Bytes

    @always_inline
    def ring(self) -> Self.Stages:
        return Self.Stages(
            self.shared.unsafe_offset(Self.fixed_bytes), self.fixed_mbarrier().unsafe_offset(MBARRIER_BYTES)
        )

    @always_inline
    def fixed_mbarrier(self) -> Bytes:
        """Return the mbarrier that signals the arrival of the fixed tiles."""
        return self.shared.unsafe_offset(Self.mbarriers_at)

    @always_inline
    def fixed(self, tensor: Int, group: Int) -> Tile[Self.width]:
        return Tile[Self.width](
            self.shared.unsafe_offset((tensor * Self.tiling.groups + group) * Tile[Self.width].bytes)
        )

    @always_inline
    def streamed(self, tensor: Int, step: UInt32) -> Tile[Self.width]:
        return Tile[Self.width](self.ring().stage(step, tensor * Tile[Self.width].bytes))

    @always_inline
    def statistics(self, step: UInt32) -> Bytes:
        return self.shared.unsafe_offset(Self.statistics_at + self.ring().slot(step) * STATISTICS_BYTES)

    @always_inline
    def start[T: Thread](self, thread: T):
        thread.start_mbarrier(self.fixed_mbarrier(), 1)
        self.ring().start(thread, 4 * Self.tiling.groups)
        thread.arrive_expecting(self.fixed_mbarrier(), Self.fixed_bytes)

    @always_inline
    def load_fixed[T: Thread](self, thread: T, tensor: Int, map: TensorMap, row: Int, head: Int, start: Int):
        comptime for group in range(Self.tiling.groups):
            self.fixed(tensor, group).load(
                thread, map, coordinates(0, head, start + SIDE * group, row), self.fixed_mbarrier()
            )

    @always_inline
    def load_keys[T: Thread](self, thread: T, step: UInt32, keys: TensorMap, values: TensorMap, row: Int, head: Int):
        var full, first = self.ring().claim(thread, step), coordinates(0, head, Int(step) * SIDE, row)
        self.streamed(0, step).load(thread, keys, first, full)
        self.streamed(1, step).load(thread, values, first, full)


@fieldwise_init
struct QueryBlock[tiling: Tiling](ImplicitlyCopyable):
    """A thread's position in a block of queries. The last warpgroup sees the most keys, so it refills the ring."""

    var row: Int
    var head: Int
    var key_head: Int
    var start: Int  # the block's first query
    var top: Int  # the warp's first query
    var last: UInt32  # the warpgroup's last step, and the only one that needs the causal mask

    @always_inline
    def __init__[T: Thread](out self, thread: T, problem: Attention):
        comptime span = SIDE * Self.tiling.groups
        var row, head, rank = problem.task(thread.block(), problem.heads, span)
        var start = (divide(problem.time - 1, span)[0] - rank) * span
        var last = UInt32(start + SIDE * thread.warpgroup()) // UInt32(SIDE)
        self = Self(row, head, divide(head, problem.group())[0], start, start + thread.index() // 32 * 16, last)

    @always_inline
    def is_producer[T: Thread](self, thread: T) -> Bool:
        return thread.index() == THREADS * (Self.tiling.groups - 1)


@fieldwise_init
struct WarpgroupForward[width: Int, drops: Bool, has_mask: Bool, casts: Bool, tiling: Tiling](Kernel):
    comptime SharedMemory = BlockMemory[Self.width, Self.tiling, 1]
    comptime shared_bytes = Self.SharedMemory.bytes
    comptime threads = THREADS * Self.tiling.groups
    comptime resident = Self.tiling.resident

    var query: TensorMap
    var key: TensorMap
    var value: TensorMap
    var output: TensorMap
    var problem: Attention
    var cast: Cast

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        comptime stages = UInt32(Self.tiling.stages)
        var memory, block = Self.SharedMemory(shared), QueryBlock[Self.tiling](thread, self.problem)
        if block.is_producer(thread):
            memory.start(thread)
            memory.load_fixed(thread, 0, self.query, block.row, block.head, block.start)
            for step in range(Int(min(stages - 1, block.last + 1))):
                memory.load_keys(thread, UInt32(step), self.key, self.value, block.row, block.key_head)
        thread.barrier()
        thread.await_phase(memory.fixed_mbarrier(), 0)
        var queries = memory.fixed(0, thread.warpgroup())
        var scale = LOG2_E / sqrt(Float32(self.problem.dim))
        var results = Floats[Self.width // 2](0)
        var maxima, totals, step = Rows(HIDDEN), Rows(0), UInt32(0)
        comptime for phase in range(2):
            comptime is_last = phase == 1
            while is_last or step < block.last:
                memory.ring().await_full(thread, step)
                begin_matmuls(thread)
                var scores = dots(thread, queries, memory.streamed(0, step))
                comptime if not is_last:
                    if block.is_producer(thread) and step + stages - 1 <= block.last:
                        memory.load_keys(thread, step + stages - 1, self.key, self.value, block.row, block.key_head)
                var has_padding = Self.has_mask and self.problem.has_padding(thread, block.row, Int(step) * SIDE)
                await_matmuls(thread)
                scores = thread.fence_registers(scores)
                if has_padding:
                    scores = without_padding(
                        thread, self.problem, scores, block.row, block.top, Int(step) * SIDE, PADDED
                    )
                comptime if is_last:
                    scores = without_future(thread, scores, block.top, Int(step) * SIDE)
                var new_maxima = max(maxima, reduce_rows[True](thread, fold_rows[True](scores)))
                var rescale = exp2((maxima - new_maxima) * scale)
                var weights = exp2(scores.fma(scale, by_row[SIDE // 2](-scale * new_maxima)))
                var folded = fold_rows[False](weights)
                var four = folded.slice[4]() + folded.slice[4, offset=4]()
                maxima, totals = new_maxima, totals.fma(rescale, Rows(four[0] + four[1], four[2] + four[3]))
                comptime if Self.drops:
                    weights *= dropout_factors(thread, self.problem, block.row, block.head, block.top, Int(step) * SIDE)
                var rounded = weights.cast[BF16]()
                results = thread.fence_registers(results * by_row[Self.width // 2](rescale))
                begin_matmuls(thread)
                add_weighted_rows(thread, results, rounded, memory.streamed(1, step))
                end_matmuls(thread)
                await_matmuls(thread)
                results = thread.fence_registers(results)
                comptime if is_last:
                    break
                else:
                    memory.ring().release(thread, step)
                    step += 1
        var sums = reduce_rows[False](thread, Floats8(totals[0], 0, totals[1], 0, 0, 0, 0, 0))
        queries.store(
            thread,
            results * by_row[Self.width // 2](1 / sums),
            self.output,
            coordinates(0, block.head, block.top, block.row),
        )
        var log_sum_exp = (scale * maxima + log2(sums)) / LOG2_E
        comptime for i in range(2):
            var position = block.top + row_of(thread, 2 * i)
            if thread.index() % 4 == 0 and position < self.problem.time:
                item[DType.float32](
                    self.problem.log_sum_exp,
                    (block.row * self.problem.heads + block.head) * self.problem.time + position,
                )[] = log_sum_exp[i]
        comptime if Self.casts:
            if self.cast.state:
                cast_staged(thread, self.cast, self.problem, queries, block.row, block.top, block.head)
        await_stores(thread)


@fieldwise_init
struct WarpgroupQueryGradient[width: Int, drops: Bool, has_mask: Bool, casts: Bool, tiling: Tiling](Kernel):
    """Computes the queries' gradient, and stores each query's statistics for `WarpgroupKeyGradients`."""

    comptime SharedMemory = BlockMemory[Self.width, Self.tiling, 3]
    comptime shared_bytes = Self.SharedMemory.bytes
    comptime threads = THREADS * Self.tiling.groups
    comptime resident = Self.tiling.resident

    var query: TensorMap
    var key: TensorMap
    var value: TensorMap
    var output: TensorMap
    var d_output: TensorMap
    var d_query: TensorMap
    var problem: Attention
    var statistics: Int  # (rows, heads, tiles of 64 queries)
    var cast: Cast

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        comptime stages = UInt32(Self.tiling.stages)
        var memory, block, group = (
            Self.SharedMemory(shared),
            QueryBlock[Self.tiling](thread, self.problem),
            thread.warpgroup(),
        )
        if block.is_producer(thread):
            memory.start(thread)
            memory.load_fixed(thread, 0, self.query, block.row, block.head, block.start)
            memory.load_fixed(thread, 1, self.d_output, block.row, block.head, block.start)
            memory.load_fixed(thread, 2, self.output, block.row, block.head, block.start)
            for step in range(Int(min(stages - 1, block.last + 1))):
                memory.load_keys(thread, UInt32(step), self.key, self.value, block.row, block.key_head)
        var time, head, maxima = self.problem.time, block.row * self.problem.heads + block.head, Rows(0)
        comptime for i in range(2):
            var position = block.top + row_of(thread, 2 * i)
            maxima[i] = (
                -LOG2_E * item[DType.float32](self.problem.log_sum_exp, head * time + position)[] if position
                < time else 0
            )
        thread.barrier()
        thread.await_phase(memory.fixed_mbarrier(), 0)
        var queries = memory.fixed(0, group)
        var d_outputs = memory.fixed(1, group)
        var outputs = memory.fixed(2, group)
        var products = (
            outputs.thread_values(thread).cast[DType.float32]() * d_outputs.thread_values(thread).cast[DType.float32]()
        )
        var deltas, padded = reduce_rows[False](thread, fold_rows[False](products)), (time + SIDE - 1) & -SIDE
        comptime for i in range(2):
            var position = block.top + row_of(thread, 2 * i)
            if thread.index() % 4 < 2 and position < padded:
                var index = 2 * (head * padded + position) - (position & 1) + 2 * (thread.index() % 4)
                item[DType.float32](self.statistics, index)[] = maxima[i] if thread.index() % 4 == 0 else deltas[i]
        var scale = 1 / sqrt(Float32(self.problem.dim))
        var results, step = thread.fence_registers(Floats[Self.width // 2](0)), UInt32(0)
        comptime for phase in range(2):
            comptime is_last = phase == 1
            while is_last or step < block.last:
                memory.ring().await_full(thread, step)
                begin_matmuls(thread)
                var scores = dots(thread, queries, memory.streamed(0, step))
                var d_weights = dots(thread, d_outputs, memory.streamed(1, step))
                comptime if not is_last:
                    if block.is_producer(thread) and step + stages - 1 <= block.last:
                        memory.load_keys(thread, step + stages - 1, self.key, self.value, block.row, block.key_head)
                var has_padding = Self.has_mask and self.problem.has_padding(thread, block.row, Int(step) * SIDE)
                await_matmuls[but_the_last=True](thread)
                scores = thread.fence_registers(scores)
                var exponents = scores.fma(scale * LOG2_E, by_row[SIDE // 2](maxima))
                if has_padding:
                    exponents = without_padding(
                        thread, self.problem, exponents, block.row, block.top, Int(step) * SIDE, HIDDEN
                    )
                comptime if is_last:
                    exponents = without_future(thread, exponents, block.top, Int(step) * SIDE)
                var weights = exp2(exponents)
                weights = thread.fence_registers(weights)
                await_matmuls(thread)
                d_weights = thread.fence_registers(d_weights)
                comptime if Self.drops:
                    d_weights *= dropout_factors(
                        thread, self.problem, block.row, block.head, block.top, Int(step) * SIDE
                    )
                var d_scores = (weights * (d_weights - by_row[SIDE // 2](deltas))).cast[BF16]()
                begin_matmuls(thread)
                add_weighted_rows(thread, results, d_scores, memory.streamed(0, step))
                end_matmuls(thread)
                await_matmuls(thread)
                results = thread.fence_registers(results)
                comptime if is_last:
                    break
                else:
                    memory.ring().release(thread, step)
                    step += 1
        comptime if Self.casts:
            if self.cast.state:
                outputs.stage(thread, results * scale)
                return cast_staged(thread, self.cast, self.problem, outputs, block.row, block.top, block.head)
        outputs.store(thread, results * scale, self.d_query, coordinates(0, block.head, block.top, block.row))
        await_stores(thread)


@fieldwise_init
struct WarpgroupKeyGradients[width: Int, drops: Bool, has_mask: Bool, casts: Bool, tiling: Tiling](Kernel):
    """Computes the gradients of the keys and values, on scores that are transposed to (keys, queries).

    A block loops over all the query heads that share its keys.
    """

    comptime SharedMemory = BlockMemory[Self.width, Self.tiling, 2]
    comptime shared_bytes = Self.SharedMemory.bytes
    comptime threads = THREADS * Self.tiling.groups
    comptime resident = Self.tiling.resident

    var query: TensorMap
    var key: TensorMap
    var value: TensorMap
    var d_output: TensorMap
    var d_key: TensorMap
    var d_value: TensorMap
    var problem: Attention
    var statistics: Int
    var cast: Cast

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        comptime assert Self.tiling.groups == 1
        comptime stages = UInt32(Self.tiling.stages)
        var memory = Self.SharedMemory(shared)
        var row, key_head, rank = self.problem.task(thread.block(), self.problem.key_heads, SIDE)
        var all_tiles, first_head = divide(self.problem.time + SIDE - 1, SIDE)[0], key_head * self.problem.group()
        var tiles = UInt32(all_tiles - rank)  # the tiles of queries that see these keys
        var steps, top = tiles * UInt32(self.problem.group()), SIDE * rank + thread.index() // 32 * 16

        @always_inline
        def load_queries(step: UInt32) {imm}:
            var head, tile = first_head + Int(step // tiles), rank + Int(step % tiles)
            var full = memory.ring().claim(thread, step, Self.SharedMemory.Stages.stage_bytes + STATISTICS_BYTES)
            memory.streamed(0, step).load(thread, self.query, coordinates(0, head, SIDE * tile, row), full)
            memory.streamed(1, step).load(thread, self.d_output, coordinates(0, head, SIDE * tile, row), full)
            var statistics = self.statistics + ((row * self.problem.heads + head) * all_tiles + tile) * STATISTICS_BYTES
            thread.load_bytes(memory.statistics(step), statistics, STATISTICS_BYTES, full)

        if thread.index() == 0:
            memory.start(thread)
            memory.load_fixed(thread, 0, self.key, row, key_head, top)
            memory.load_fixed(thread, 1, self.value, row, key_head, top)
            for step in range(Int(min(stages - 1, steps))):
                load_queries(UInt32(step))
        thread.barrier()
        thread.await_phase(memory.fixed_mbarrier(), 0)
        var keys = memory.fixed(0, 0)
        var values = memory.fixed(1, 0)
        var scale = 1 / sqrt(Float32(self.problem.dim))
        var d_keys, d_values = thread.fence_registers(Floats[Self.width // 2](0)), thread.fence_registers(
            Floats[Self.width // 2](0)
        )
        var step, tile = UInt32(0), UInt32(0)
        var has_padding = Self.has_mask and self.problem.has_padding(thread, row, SIDE * rank)
        while step < steps:
            memory.ring().await_full(thread, step)
            begin_matmuls(thread)
            var scores = dots(thread, keys, memory.streamed(0, step))
            var d_weights = dots(thread, values, memory.streamed(1, step))
            if thread.index() == 0 and step + stages - 1 < steps:
                load_queries(step + stages - 1)
            await_matmuls[but_the_last=True](thread)
            var exponents = thread.fence_registers(scores).fma(
                scale * LOG2_E, Self.by_query(thread, memory.statistics(step), 0)
            )
            if has_padding:
                exponents = without_padding[True](
                    thread, self.problem, exponents, row, top, SIDE * (rank + Int(tile)), HIDDEN
                )
            if tile == 0:
                exponents = without_future[True](thread, exponents, thread.index() // 32 * 16, 0)
            var weights, factors = thread.fence_registers(exp2(exponents)), Scores(1)
            comptime if Self.drops:
                var head, first = first_head + Int(step // tiles), SIDE * (rank + Int(tile))
                factors = dropout_factors(thread, self.problem, row, head, top, first)
            var rounded = (weights * factors).cast[BF16]()
            await_matmuls(thread)
            var d_scores = (
                weights
                * (thread.fence_registers(d_weights) * factors - Self.by_query(thread, memory.statistics(step), 1))
            ).cast[BF16]()
            begin_matmuls(thread)
            add_weighted_rows(thread, d_values, rounded, memory.streamed(1, step))
            add_weighted_rows(thread, d_keys, d_scores, memory.streamed(0, step))
            end_matmuls(thread)
            await_matmuls(thread)
            d_keys, d_values = thread.fence_registers(d_keys), thread.fence_registers(d_values)
            memory.ring().release(thread, step)
            step += 1
            tile = tile + 1 if tile + 1 < tiles else 0
        comptime if Self.casts:
            if self.cast.state:
                keys.stage(thread, d_keys * scale)
                values.stage(thread, d_values)
                for tensor in range(2):
                    var head = self.problem.heads + tensor * self.problem.key_heads + key_head
                    cast_staged(thread, self.cast, self.problem, memory.fixed(tensor, 0), row, top, head)
                return
        keys.store(thread, d_keys * scale, self.d_key, coordinates(0, key_head, top, row))
        values.store(thread, d_values, self.d_value, coordinates(0, key_head, top, row))
        await_stores(thread)

    @staticmethod
    @always_inline
    def by_query[T: Thread](thread: T, statistics: Bytes, which: Int) -> Scores:
        var pairs = statistics.unsafe_bitcast[Float32]().unsafe_offset(2 * column_of(thread, 0) + 2 * which)
        var values = Scores(0)
        comptime for i in range(0, SIDE // 2, 4):
            var pair = pairs.unsafe_load[width=2, alignment=8](4 * i)
            values = values.insert[offset=i](pair.join(pair))
        return values


@no_inline
def attend_on_hopper[
    L: Launcher, //, width: Int, drops: Bool, has_mask: Bool, backward: Bool, casts: Bool
](mut gpu: L, problem: Attention, cast: Cast) raises:
    """Launch the kernels. The tilings were the fastest on an H100, at 1,024 tokens and at 4,096, without a mask."""

    def map(tensor: Heads, heads: Int, box: Int = SIDE) raises {imm} -> TensorMap:
        var sizes = SIMD[DType.int64, 4](Int64(problem.dim), Int64(heads), Int64(problem.time), Int64(problem.rows))
        var strides = SIMD[DType.int64, 4](
            1, Int64(problem.dim), Int64(tensor.stride), Int64(problem.time * tensor.stride)
        )
        return gpu.tensor_map(tensor.address, sizes, strides, box)

    def blocks(heads: Int, groups: Int) {imm} -> Int:
        return problem.rows * heads * ceildiv(problem.time, SIDE * groups)

    var heads, key_heads = problem.heads, problem.key_heads
    var query, key, value = map(problem.query, heads), map(problem.key, key_heads), map(problem.value, key_heads)
    comptime if backward:
        comptime by_query = Tiling(2, 1, 3) if width > 64 else Tiling(1, 3, 3) if drops else Tiling(2, 2, 3)
        comptime by_key = Tiling(1, 2, 2) if width > 64 else Tiling(1, 2, 4) if drops else Tiling(1, 3, 3)
        var output, d_output, d_query = (
            map(problem.output, heads),
            map(problem.d_output, heads),
            map(problem.d_query, heads, 16),
        )
        var d_key, d_value = map(problem.d_key, key_heads, 16), map(problem.d_value, key_heads, 16)
        var statistics = gpu.reserve(blocks(heads, 1) * STATISTICS_BYTES)
        var first = WarpgroupQueryGradient[width, drops, has_mask, casts, by_query](
            query, key, value, output, d_output, d_query, problem, statistics, cast
        )
        gpu.launch(blocks(heads, by_query.groups), first)
        var second = WarpgroupKeyGradients[width, drops, has_mask, casts, by_key](
            query, key, value, d_output, d_key, d_value, problem, statistics, cast
        )
        gpu.launch(blocks(key_heads, 1), second)
    else:
        comptime tiling = Tiling(2, 2, 4) if width == 64 else Tiling(2, 1, 4) if drops else Tiling(2, 2, 2)
        var kernel = WarpgroupForward[width, drops, has_mask, casts, tiling](
            query, key, value, map(problem.output, heads, 16), problem, cast
        )
        gpu.launch(blocks(heads, tiling.groups), kernel)
