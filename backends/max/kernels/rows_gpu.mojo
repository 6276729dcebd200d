"""Norms and the loss on a GPU, a block to a row, in one kernel each way where MAX's own operations take up to ten.

The norm also rounds its result for the next matmul. Its backward pass adds the residual stream's gradient, and sums
those of the norm's weight and the bias. The loss makes no fp32 logits and no log-softmax.
"""

from std.math import exp, log, sqrt

from .decoding_gpu import warp_reduce
from .fragments import Matrix
from .gpu import THREADS, Arguments, Global, Kernel, Shared, Sums, Thread

comptime CHUNK = 8 * THREADS  # columns that a block covers at once
comptime REDUCTION_BYTES = 2 * 8 * 4
comptime Pair = SIMD[DType.float32, 2]
comptime Floats = Matrix[DType.float32]


@always_inline
def block_reduce[
    T: Thread, //, largest: Bool = False
](thread: T, shared: Shared[DType.uint8], mut turn: Int, values: Pair) -> Pair:
    """Calls take turns at two places, which spares a second barrier."""
    turn ^= 1
    var slots = shared.unsafe_bitcast[Float32]().unsafe_offset(8 * turn)
    comptime for i in range(2):
        slots[unsafe_offset=4 * i + thread.index() // 32] = warp_reduce[largest](thread, values[i])
    thread.barrier()
    var first, second = slots.unsafe_load[width=4, alignment=16](0), slots.unsafe_load[width=4, alignment=16](4)
    return Pair(first.reduce_max(), second.reduce_max()) if largest else Pair(first.reduce_add(), second.reduce_add())


@always_inline
def where_inside(values: Sums, column: Int, width: Int, other: Float32) -> Sums:
    var kept = values
    comptime for i in range(8):
        kept[i] = values[i] if column + i < width else other
    return kept


struct Norm[dtype: DType, width: Int, centred: Bool](Kernel):
    comptime shared_bytes = REDUCTION_BYTES
    comptime chunks = (Self.width + CHUNK - 1) // CHUNK

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        """Arguments: output, each row's mean and 1 / deviation, x, gain, bias, rows, and eps's address."""
        comptime W, aligned = Self.width, Self.width % 8 == 0
        var rows, row, own, turn = Int(given[5]), thread.block(), 8 * thread.index(), 0
        var values = Array[Sums, Self.chunks](fill=0)
        var sums = Sums(0)
        comptime for c in range(Self.chunks):
            values[c] = Floats(Int(given[2]), rows, W, W).eight[aligned](row, c * CHUNK + own)
            sums += values[c]
        var mean, squares = Float32(0), Sums(0)
        comptime if Self.centred:
            mean = block_reduce(thread, shared, turn, sums.reduce_add())[0] / Float32(W)
        comptime for c in range(Self.chunks):
            values[c] = where_inside(values[c] - mean, c * CHUNK + own, W, 0)
            squares += values[c] * values[c]
        var variance = block_reduce(thread, shared, turn, squares.reduce_add())[0] / Float32(W)
        var inverse = 1 / sqrt(variance + Floats(Int(given[6]), 1, 1, 1).at(0, 0)[])
        if own == 0:
            Floats(Int(given[1]), rows, 2, 2).at(row, 0).unsafe_store(Pair(mean, inverse))
        comptime for c in range(Self.chunks):
            var gain = Floats(Int(given[3]), 1, W, W).eight[aligned](0, c * CHUNK + own)
            var result = (values[c] * inverse).fma(
                gain, Floats(Int(given[4]), 1, W, W).eight[aligned](0, c * CHUNK + own)
            )
            Matrix[Self.dtype](Int(given[0]), rows, W, W).set_eight[aligned](row, c * CHUNK + own, result)


struct NormGradients[dtype: DType, width: Int, centred: Bool, adds: Bool](Kernel):
    """A block takes every `parts`-th row, and leaves its sums for the weight and the bias side by side in a row."""

    comptime shared_bytes = REDUCTION_BYTES
    comptime chunks = (Self.width + CHUNK - 1) // CHUNK

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        """Arguments: x's gradient, the sums, the output's gradient, x, its figures, gain, what to add, rows, parts."""
        comptime W, aligned = Self.width, Self.width % 8 == 0
        var rows, parts, own, turn = Int(given[7]), Int(given[8]), 8 * thread.index(), 0
        var gains = Array[Sums, Self.chunks](fill=0)
        var gain_sums = Array[Sums, Self.chunks](fill=0)
        var bias_sums = Array[Sums, Self.chunks](fill=0)
        comptime for c in range(Self.chunks):
            gains[c] = Floats(Int(given[5]), 1, W, W).eight[aligned](0, c * CHUNK + own)
        for row in range(thread.block(), rows, parts):
            var units = Array[Sums, Self.chunks](fill=0)
            var gradients = Array[Sums, Self.chunks](fill=0)
            var added = Array[Sums, Self.chunks](fill=0)
            var figures, along, plain = (
                Floats(Int(given[4]), rows, 2, 2).at(row, 0).unsafe_load[width=2](),
                Sums(0),
                Sums(0),
            )
            comptime for c in range(Self.chunks):
                var column = c * CHUNK + own
                var rounded = Matrix[Self.dtype](Int(given[2]), rows, W, W).eight[aligned](row, column)
                units[c] = Floats(Int(given[3]), rows, W, W).eight[aligned](row, column)
                comptime if Self.adds:
                    added[c] = Floats(Int(given[6]), rows, W, W).eight[aligned](row, column)
                var gradient = rounded.cast[DType.float32]()
                units[c] = (units[c] - figures[0]) * figures[1]
                gain_sums[c] += gradient * units[c]
                bias_sums[c] += gradient
                gradients[c] = gradient * gains[c]
                along += gradients[c] * units[c]
                plain += gradients[c]
            var means = block_reduce(thread, shared, turn, Pair(along.reduce_add(), plain.reduce_add())) / Float32(W)
            comptime for c in range(Self.chunks):
                var result = (gradients[c] - units[c] * means[0] - (means[1] if Self.centred else 0)) * figures[1]
                Floats(Int(given[0]), rows, W, W).set_eight[aligned](row, c * CHUNK + own, result + added[c])
        var sums = Floats(Int(given[1]), 2 * parts, W, W)
        comptime for c in range(Self.chunks):
            sums.set_eight[aligned](2 * thread.block(), c * CHUNK + own, gain_sums[c])
            sums.set_eight[aligned](2 * thread.block() + 1, c * CHUNK + own, bias_sums[c])


struct Loss[dtype: DType, vocab: Int, backward: Bool](Kernel):
    comptime shared_bytes = REDUCTION_BYTES

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        """Arguments: each row's loss or the logits' gradient, logits, targets, rows, and the loss's weight's address."""
        comptime V, aligned = Self.vocab, Self.vocab % 8 == 0
        var rows, row, turn = Int(given[3]), thread.block(), 0
        var logits = Matrix[Self.dtype](Int(given[1]), rows, V, V)
        var target = Int(Global[DType.int64](unsafe_from_address=Int(given[2]))[unsafe_offset=row])

        @always_inline
        def four(first: Int) {imm} -> Array[SIMD[Self.dtype, 8], 4]:
            var loaded = Array[SIMD[Self.dtype, 8], 4](fill=0)
            comptime for i in range(4):  # all the loads start before the first is needed
                loaded[i] = logits.eight[aligned](row, first + i * CHUNK)
            return loaded^

        var top, total = Float32(-1e30), Float32(0)
        for first in range(8 * thread.index(), V, 4 * CHUNK):
            var loaded = four(first)
            comptime for i in range(4):
                if first + i * CHUNK < V:
                    var values = loaded[i].cast[DType.float32]()
                    values = values if aligned else where_inside(values, first + i * CHUNK, V, -1e30)
                    var new_top = max(top, values.reduce_max())
                    total, top = total * exp(top - new_top) + exp(values - new_top).reduce_add(), new_top
        var row_top = block_reduce[True](thread, shared, turn, top)[0]
        var log_sum = row_top + log(block_reduce(thread, shared, turn, total * exp(top - row_top))[0])
        comptime if Self.backward:
            var weight = Floats(Int(given[4]), 1, 1, 1).at(0, 0)[] if target >= 0 else 0
            for first in range(8 * thread.index(), V, 4 * CHUNK):
                var loaded = four(first)
                comptime for i in range(4):
                    var shares, place = exp(loaded[i].cast[DType.float32]() - log_sum), Int32(
                        target - first - i * CHUNK
                    )
                    comptime for j in range(8):
                        shares[j] -= Float32(1 if place == Int32(j) else 0)
                    Matrix[Self.dtype](Int(given[0]), rows, V, V).set_eight[aligned](
                        row, first + i * CHUNK, shares * weight
                    )
        else:
            if thread.index() == 0:
                var loss = log_sum - logits.at(row, max(target, 0))[].cast[DType.float32]()
                Floats(Int(given[0]), rows, 1, 1).at(row, 0)[] = loss if target >= 0 else 0
