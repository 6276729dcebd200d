"""The output head and its loss, on a few thousand tokens at a time, with no fp32 logits and no log-softmax.

The loss kernel overwrites the logits with their gradient, so the head's backward pass follows at once. It
also applies any cap on the logits, and that cap's derivative.
"""

from std.math import align_down, exp, log, recip, tanh
from std.sys import size_of

from .fragments import Matrix
from .gpu import Bytes, Floats, Kernel, Launcher, Thread, Accumulator, item, active_threads
from .matmul import multiply
from .problems import Form, Matmul
from .reductions import REDUCTION_BYTES, AddTotal, add_column_sums, block_reduce, where_inside

comptime LOGIT_BYTES = 2**28


@fieldwise_init
struct Loss[dtype: DType, vocab: Int, padded: Int, cap: Float64 = 0](Kernel):
    """The blocks are large, so that few rows are in flight and the second pass over a row finds it in the cache."""

    comptime shared_bytes = REDUCTION_BYTES
    comptime threads = 512
    var losses: Int
    var logits: Int
    var targets: Int
    var weight: Int  # the loss's weight in the step. If this is 0, no gradient is computed

    @staticmethod
    @always_inline
    def capped[count: SIMDLength, //, T: Thread](logits: SIMD[Self.dtype, count]) -> Floats[count]:
        comptime bound = Float32(Self.cap)
        var values = logits.cast[DType.float32]()
        comptime if Self.cap == 0:
            return values
        elif T.warp > 1:  # a GPU's own tanh has only 11 bits
            return bound - 2 * bound * recip(1 + exp(values * (2 / bound)))
        else:
            return bound * tanh(values / bound)

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        comptime assert Self.padded % 8 == 0
        comptime V, span = Self.vocab, 8 * active_threads[T, Self.threads]
        var row, turn = thread.block(), 0
        var logits = Matrix[Self.dtype](self.logits, row + 1, Self.padded, Self.padded)
        var target = Int(item[DType.int64](self.targets, row)[])

        @always_inline
        def load_four(first: Int) {imm} -> Array[SIMD[Self.dtype, 8], 4]:
            var loaded = Array[SIMD[Self.dtype, 8], 4](fill=0)
            comptime for i in range(4):  # start all the loads before the first one is needed
                loaded[i] = logits.load_eight[True](row, first + i * span)
            return loaded^

        var target_logit, maximum, total = (
            Self.capped[T](logits.at(row, max(target, 0))[]),
            Float32(-1e30),
            Scalar[Accumulator[T]](0),
        )
        for first in range(8 * thread.index(), V, 4 * span):
            var loaded = load_four(first)
            comptime for i in range(4):
                if first + i * span < V:
                    var values = Self.capped[T](loaded[i])
                    if V % 8 and first + i * span + 8 > V:
                        values = where_inside(values, first + i * span, V, -1e30)
                    var new_maximum = max(maximum, values.reduce_max())
                    total = (
                        total * exp(maximum - new_maximum).cast[Accumulator[T]]()
                        + exp(values - new_maximum).reduce_add().cast[Accumulator[T]]()
                    )
                    maximum = new_maximum
        var row_maximum = block_reduce[Self.threads, True](thread, shared, turn, maximum)
        var sum = block_reduce[Self.threads](
            thread, shared, turn, total.cast[DType.float32]() * exp(maximum - row_maximum)
        )
        if thread.index() == 0:
            item[DType.float32](self.losses, row)[] = row_maximum - target_logit + log(sum) if target >= 0 else 0
        if self.weight:
            var weight = item[DType.float32](self.weight)[] if target >= 0 else 0
            var scale = weight / sum
            for first in range(8 * thread.index(), Self.padded, 4 * span):
                var loaded = load_four(first)
                comptime for i in range(4):
                    var column, values = first + i * span, Self.capped[T](loaded[i])
                    var gradient, target_lane = exp(values - row_maximum) * scale, Int32(target - column)
                    comptime for j in range(8):
                        gradient[j] -= weight if target_lane == Int32(j) else 0
                    comptime if Self.cap != 0:
                        gradient *= 1 - values * values * Float32(1 / (Self.cap * Self.cap))
                    if column + 8 > V:
                        gradient = where_inside(gradient, column, V, 0)
                    logits.store_eight[True](row, column, gradient)


@fieldwise_init
struct Head(ImplicitlyCopyable):
    var loss_sum: Int
    var x: Int
    var weight: Int  # (padded, width)
    var bias: Int
    var targets: Int
    var tokens: Int
    var width: Int
    var loss_weight: Int
    var d_x: Int
    var d_weight: Int
    var d_bias: Int
    var overwrites: Bool  # `d_weight` is replaced, and not added to


def tokens_at_once(tokens: Int, row_bytes: Int) -> Int:
    return min(tokens, max(256, align_down(LOGIT_BYTES // row_bytes, 1024)))


def add_head_loss[
    L: Launcher, //, dtype: DType, vocab: Int, padded: Int, cap: Float64, biased: Bool, backward: Bool
](mut gpu: L, head: Head) raises:
    comptime size = size_of[dtype]()
    var chunk_tokens = tokens_at_once(head.tokens, size * padded)
    var logits, losses = gpu.reserve(size * chunk_tokens * padded), gpu.reserve(4 * head.tokens)
    for first in range(0, head.tokens, chunk_tokens):
        var count, x = min(chunk_tokens, head.tokens - first), head.x + size * first * head.width
        multiply[Form(dtype, False, True, biased=biased)](
            gpu, Matmul(logits, x, head.weight, count, padded, head.width, head.bias)
        )
        gpu.launch(
            count,
            Loss[dtype, vocab, padded, cap](losses + 4 * first, logits, head.targets + 8 * first, head.loss_weight),
        )
        comptime if backward:
            multiply[Form(dtype)](gpu, Matmul(head.d_x + x - head.x, logits, head.weight, count, head.width, padded))
            var to_weight = Matmul(head.d_weight, logits, x, padded, head.width, count)
            to_weight = to_weight.into_gradient(head.overwrites and first == 0)
            multiply[Form(dtype, True, adds=True, fp32_result=True)](gpu, to_weight)
            comptime if biased:
                add_column_sums[dtype, padded](gpu, head.d_bias, logits, count)
    gpu.launch(1, AddTotal(head.loss_sum, losses, head.tokens))
