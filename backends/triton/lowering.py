"""The one model with its operations swapped for our kernels. Its own `forward` methods still say what follows what."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from tenfold.backends.triton.kernels.attention import flash_attention
from tenfold.backends.triton.kernels.fp8 import Twin
from tenfold.backends.triton.linear import Fp8Side, Linear
from tenfold.backends.triton.operations import Activation, Branch, Heads, PackedAttention, head_loss, norm_of, normalize
from tenfold.backends.triton.products import Products
from tenfold.model.config import ModelConfig, round_up
from tenfold.model.operations import Attend
from tenfold.model.transformer import Attention, Rotary, Transformer

MakeSide = Callable[[Tensor, bool, bool], Fp8Side]  # for a weight: is its input in FP8, and its gradient?


def head_name(config: ModelConfig) -> str:
    return "embedding.weight" if config.tied_embeddings else "head.weight"


def padded_vocabulary(config: ModelConfig) -> int:
    """BLAS is several times slower on an odd size. The extra rows stay zero, and the loss leaves them out."""
    return round_up(config.vocab_size, 64)


def reads_projection(config: ModelConfig) -> bool:
    return config.reads_projection


def lower(
    model: Any,
    casts: Mapping[str, Tensor],
    head_sums: Tensor | None,
    multiply: Products,
    attend: Attend,
    make_side: MakeSide | None = None,
) -> Transformer:
    """`casts` has each parameter in the products' precision, with the head padded. Gradients go to each `.grad`."""
    config, names = model.config, {parameter: name for name, parameter in model.named_parameters()}

    def linear(module: nn.Linear, fp8_input: bool, fp8_gradient: bool) -> Linear:
        weight = casts[names[module.weight]]
        side = make_side(weight, fp8_input, fp8_gradient) if make_side else None
        return Linear(multiply, weight, module.weight.grad, module.bias, fp8=side)

    for block in model.blocks:
        attention, mlp = block.attention, block.mlp
        # Attention's own kernels write no FP8, so the products that read its output stay 16-bit.
        qkv, out = linear(attention.qkv, True, True), linear(attention.out, False, True)
        up, down = linear(mlp.up, True, True), linear(mlp.down, True, True)
        qkv.cast_bias = None if qkv.bias is None else casts[names[qkv.bias]]
        block.attention_norm.forward = partial(normalize, norm_of(block.attention_norm), qkv)
        block.mlp_norm.forward = partial(normalize, norm_of(block.mlp_norm), up)
        attention.qkv.forward, attention.mix = qkv, partial(_mix, attention, attend, qkv.gradient_twin())
        if attend is flash_attention and config.reads_projection:
            attention.mix = partial(_mix_packed, attention, qkv.gradient_twin())
        mlp.up.forward, mlp.activation = up, partial(_activate, up, config.mlp, down.input_twin)
        attention.out.forward, mlp.down.forward = partial(_branch, out), partial(_branch, down)
    head = Linear(multiply, casts[head_name(config)], head_sums)
    model.final_norm.forward = partial(normalize, norm_of(model.final_norm), head)
    model.logits = lambda hidden: head(model.final_norm(hidden))[..., : config.vocab_size]
    model.summed_loss = lambda hidden, *rest: head_loss(head, config.vocab_size, model.final_norm(hidden), *rest)
    return model


def _mix(
    attention: Attention, attend: Attend, twin: Twin | None, qkv: Tensor, _: Tensor, rotary: Rotary | None, cache: None
) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in Heads.apply(qkv, attention, rotary, twin))
    return attend(query, key, value, None).transpose(1, 2).flatten(2)


def _mix_packed(attention: Attention, twin: Twin | None, qkv: Tensor, *placement: object) -> Tensor:
    return PackedAttention.apply(qkv, attention, twin).flatten(2)


def _activate(up: Linear, kind: str, twin: Callable[[], Twin | None], x: Tensor) -> Tensor:
    return Activation.apply(x, up, kind, twin())


def _branch(layer: Linear, x: Tensor) -> Branch:
    return Branch(layer(x), layer)
