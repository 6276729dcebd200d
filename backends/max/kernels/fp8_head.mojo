"""The output head with its loss and its backward pass, as in loss.mojo, with all three matmuls in FP8.

The logits' gradient is in e5m2, since e4m3 would flush every probability under 2e-6 to zero. No value of it exceeds the
loss's weight, so that gives its scale.
"""

from std.math import align_up

from .device import ON_NVIDIA
from .fp8 import cast_to_fp8, multiply_fp8
from .fp8_epilogue import F32, PADDING, SCALE, STATE_WORDS, Cast, Epilogue, Steps
from .gpu import Bytes, Kernel, Thread, item
from .loss import Head, Loss, tokens_at_once
from .machine import Machine
from .reductions import AddTotal

comptime BF16 = DType.bfloat16
comptime E5M2 = DType.float8_e5m2
comptime GRADIENT_FACTOR = 2**15  # a power of two, so that a target that was given no probability stays exact


@fieldwise_init
struct SetGradientScale(Kernel):
    var state: Int
    var loss_weight: Int

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        if thread.index() == 0:
            item[F32](self.state, SCALE)[] = item[F32](self.loss_weight)[] / Float32(GRADIENT_FACTOR)


def add_fp8_head_loss[
    vocab: Int, padded: Int, cap: Float64, biased: Bool
](mut gpu: Machine, head: Head, transposed_weight: Int, input_state: Int, weight_state: Int) raises:
    """`head.weight` is the weight's FP8 copy."""
    # Except on NVIDIA, the gradient is also widened to bf16, which doubles a chunk's memory.
    var chunk_tokens, width = tokens_at_once(head.tokens, (2 if ON_NVIDIA else 4) * padded), head.width
    var rows = align_up(chunk_tokens, PADDING)
    var logits, losses = gpu.reserve(2 * rows * padded), gpu.reserve(4 * head.tokens)
    var state = gpu.reserve(4 * STATE_WORDS)
    var x, transposed_x = gpu.reserve(rows * width), gpu.reserve(rows * width)
    var gradient, transposed_gradient = gpu.reserve(rows * padded), gpu.reserve(rows * padded)
    gpu.launch(1, SetGradientScale(state, head.loss_weight))
    for first in range(0, head.tokens, chunk_tokens):
        var chunk = type_of(gpu)(gpu.context)  # what this reserves is freed after each chunk
        var count, offset = min(chunk_tokens, head.tokens - first), 2 * first * width
        cast_to_fp8[BF16, 0](chunk, head.x + offset, Cast.of_cast(count, width, input_state, x, transposed_x), 0)
        var to_logits = Epilogue[Steps(biased=biased, stores=True)].of_matmul(
            count, padded, input_state, weight_state, logits, head.bias
        )
        multiply_fp8(chunk, x, head.weight, width, to_logits)
        var loss = Loss[BF16, vocab, padded, cap](
            losses + 4 * first, logits, head.targets + 8 * first, head.loss_weight
        )
        chunk.launch(count, loss)
        var cast = Epilogue[Steps(casts=True, format=E5M2)].of_cast(count, padded, state, gradient, transposed_gradient)
        cast_to_fp8[BF16, padded if biased else 0](chunk, logits, cast, head.d_bias)
        var to_input = Epilogue[Steps(backward=True, stores=True)].of_matmul(
            count, width, state, weight_state, head.d_x + offset
        )
        multiply_fp8[left_format=E5M2](chunk, gradient, transposed_weight, padded, to_input)
        var earlier = 0 if head.overwrites and first == 0 else head.d_weight
        var to_weight = Epilogue[Steps(F32, backward=True, stores=True)].of_matmul(
            padded, width, state, input_state, head.d_weight, added=earlier
        )
        multiply_fp8[left_format=E5M2](
            chunk, transposed_gradient, transposed_x, align_up(count, PADDING), to_weight
        )
    gpu.launch(1, AddTotal(head.loss_sum, losses, head.tokens))
