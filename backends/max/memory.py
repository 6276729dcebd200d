"""An estimate of the memory that a token needs when the built-in transformer trains on MAX."""

from tenfold.model.config import ModelConfig

_FP32 = 4  # bytes


def activation_bytes(
    config: ModelConfig, size: int, mojo_attention: bool, mojo_kernels: bool, checkpointing: bool, in_fp8: bool
) -> int:
    """Return the peak bytes for each token. `size` is the bytes of a value in the precision of the matmuls."""
    scores = 0 if mojo_attention else config.heads * config.context

    # A block saves these for its backward pass. First come the fp32 residual stream at each of its two norms,
    block = 2 * _FP32 * config.width
    # the outputs of both norms and of attention, and those of the QKV and up projections and of the activation,
    block += size * (3 * config.width + config.qkv_width + config.up_width + config.hidden_width)
    # and the softmax of an unfused attention.
    block += size * scores
    if in_fp8:  # the outputs of the norms and of the activation are saved in one byte, and attention's in one more
        block += config.attention_width - (size - 1) * (2 * config.width + config.hidden_width)
    if not mojo_kernels:  # MAX's own norm saves its output in fp32
        block += (_FP32 - size) * config.width
    if config.embedding_skip:  # the stream is saved before the mix and after it
        block += _FP32 * config.width
    if config.value_embeddings:
        block += size * config.value_width
    if config.post_norm:  # each norm's output is then the residual stream, so it is in fp32 too
        block += 2 * _FP32 * config.width

    # With activation checkpointing, only each block's input is saved, and one block at a time is recomputed.
    saved = config.layers * _FP32 * config.width + block if checkpointing else config.layers * block
    if config.embedding_skip:  # its gradient, which every block adds to
        saved += _FP32 * config.width
    # The peak comes either at the loss or in a block's backward pass. That pass needs about as much again as the block
    # saved, and four fp32 temporaries for unfused scores.
    block_backward = block + 4 * _FP32 * scores
    if in_fp8:  # the vendor's matmul leaves its sums in memory, and their cast has two layouts
        block_backward += (size + 2) * config.up_width
    if not mojo_kernels:  # the logits, their log-softmax and two gradients are in fp32, and a cap adds two more
        return saved + max((6 if config.logit_cap else 4) * _FP32 * config.vocab_size, block_backward)

    if not config.reads_projection:  # the queries and keys after QK-norm, RoPE or scaling are saved as well
        saved += size * config.qkv_width * (1 if checkpointing else config.layers)
    # The fused loss overwrites the logits with their gradient, whose FP8 copy has two layouts. It takes 256 MiB of
    # logits at a time, which is about half of a micro-batch on a 16 GB card.
    return saved + max((size + (2 if in_fp8 else 0)) * config.vocab_size // 2, block_backward)
