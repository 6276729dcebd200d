"""The model's operations, implemented on our training kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tenfold.backends.head import head_bias_name, head_parameter_names, head_weight_name, padded_vocabulary
from tenfold.backends.residual import DeferredAdd, Norm, norm_of
from tenfold.backends.triton.adapter import Adapter
from tenfold.backends.triton.gradients import WeightGradients
from tenfold.backends.triton.head import head_loss
from tenfold.backends.triton.kernels.activation import activate
from tenfold.backends.triton.kernels.attention import flash_attention
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, with_fp8_copy
from tenfold.backends.triton.kernels.norm import Mix, add_norm
from tenfold.backends.triton.linear import Fp8Layer, Linear, Recompute
from tenfold.backends.triton.matmuls import Matmuls
from tenfold.backends.triton.mlp import Mlp, PendingMlp
from tenfold.backends.triton.operations import (
    Activation,
    Heads,
    Lookup,
    PackedAttention,
    SkipGradient,
    add_and_norm,
    mix_and_norm,
)
from tenfold.backends.triton.optimizer import FlatOptimizer
from tenfold.backends.triton.shortcuts import ShortcutOperations, defer_value_lookups, split_mix, split_values
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Dropout
from tenfold.model.lora import AdaptedLinear
from tenfold.model.masks import KeyMask
from tenfold.model.operations import Attend, CappedHead, Layer, Stream
from tenfold.model.transformer import Transformer
from tenfold.model.weights import Weights, build_model, skeleton

MakeFp8Layer = Callable[[Tensor, bool, bool], Fp8Layer]  # takes a weight, and whether its input and gradient are FP8


def _normed(total: Tensor, norm: Norm, dtype: torch.dtype, mix: Mix | None, fp8_copy: Fp8Copy | None) -> Tensor:
    return add_norm(total, None, None, norm, dtype, fp8_copy, mix=mix)[1]


@dataclass(frozen=True, eq=False, kw_only=True)
class TritonOperations(ShortcutOperations):
    """A layer's bias is added by the kernel after its matmul, and its FP8 input is written by the kernel before."""

    config: ModelConfig
    layers: Mapping[object, Linear]  # for each of the model's linear layers
    next_layers: Mapping[object, Linear]  # for each up projection, the layer that reads its activation
    head: Linear
    skip_gradient: SkipGradient
    stream_dtype: torch.dtype = torch.float32
    recomputes_inputs: bool = False  # the backward pass recomputes the outputs of norms and activations
    fused_mlp: str = "never"  # as backend.fused_mlp
    # How to recompute an activation, until the next layer takes it.
    _pending_recomputes: dict[object, Recompute] = field(default_factory=dict)

    def embed(self, table: Any, tokens: Tensor) -> Tensor:
        return table(tokens) if table.weight.grad is None else Lookup.apply(table.weight, table, tokens)

    def norm_linear(
        self,
        stream: Stream,
        norm: Layer | None,
        layer: Layer,
        activation: Layer | None = None,
        dropout: Dropout | None = None,
    ) -> tuple[Stream, Any]:
        linear, (stream, mix) = self.layers[layer], split_mix(stream)
        stream = stream.to(self.stream_dtype) if isinstance(stream, Tensor) else stream
        if mix:
            total, stream, normed = mix_and_norm(stream, mix, norm_of(norm), linear, self.skip_gradient)
        else:
            total, normed = add_and_norm(stream, norm_of(norm), linear)
            stream = total
        recomputes_inputs = self.recomputes_inputs and torch.is_grad_enabled()
        recompute = partial(_normed, total.detach(), norm_of(norm), normed.dtype, mix) if recomputes_inputs else None
        if activation is None:
            return stream, linear(normed, recompute)
        kind, next_layer = activation.__name__, self.next_layers[layer]
        if self.fused_mlp != "never":
            mlp = Mlp(linear, next_layer, kind, dropout, always_fuses=self.fused_mlp == "always")
            return stream, PendingMlp(normed, mlp, recompute)
        output = linear(normed, recompute)
        if recomputes_inputs:
            self._pending_recomputes[id(next_layer)] = partial(
                activate, output.detach(), linear.bias, kind, dropout=dropout
            )
        return stream, Activation.apply(output, linear, kind, next_layer.input_copy(), dropout)

    def add_linear(self, stream: Stream, x: Any, layer: Layer, dropout: Dropout | None = None) -> Stream:
        linear = self.layers[layer]
        branch = x.run() if isinstance(x, PendingMlp) else linear(x, self._pending_recomputes.pop(id(linear), None))
        return DeferredAdd(stream, branch, linear, dropout)

    def norm_stream(self, stream: Stream, norm: Layer) -> Stream:
        return add_and_norm(stream, norm_of(norm), None)[1]

    def attention(
        self,
        qkv: Tensor,
        layer: Any,
        positions: Tensor,
        rotary: Any,
        cache: Any,
        dropout: Dropout | None,
        mask: KeyMask | None,
    ) -> Tensor:
        assert cache is None, "decoding has its own operations"
        fp8_copy, (qkv, added) = self.layers[layer.qkv].gradient_copy(), split_values(qkv)
        if self.attend is flash_attention and self.config.reads_projection and added is None:
            heads = PackedAttention.apply(qkv, layer, fp8_copy, dropout, mask).flatten(2)
        else:
            query, key, value = (part.transpose(1, 2) for part in Heads.apply(qkv, layer, rotary, fp8_copy, added))
            query = query if layer.query_scale == 1 else query * layer.query_scale
            heads = self.attend(query, key, value, mask, dropout).transpose(1, 2).flatten(2)
        out = self.layers[layer.out]
        if (out_copy := out.input_copy()) and self.recomputes_inputs:  # attention keeps its output anyway
            self._pending_recomputes[id(out)] = partial(with_fp8_copy, heads.detach())
        return with_fp8_copy(heads, out_copy)

    def logits(self, stream: Stream, norm: Layer | None, head: Layer) -> Tensor:
        layer = CappedHead(self.head, head.cap) if isinstance(head, CappedHead) else self.head
        return layer(add_and_norm(stream, norm_of(norm), self.head)[1])[..., : self.config.vocab_size]

    def summed_loss(self, stream: Stream, norm: Layer | None, head: Layer, targets: Tensor) -> Tensor:
        return self.loss_and_gradients(stream, norm, targets, None)

    def loss_and_gradients(self, stream: Stream, norm: Layer | None, targets: Tensor, weight: Tensor | None) -> Tensor:
        """Return the summed loss. With its `weight` in the step, also run the backward pass, so no logits are kept."""
        normed = add_and_norm(stream, norm_of(norm), self.head)[1]
        return head_loss(self.head, self.config, normed, targets, weight)


def lower(
    model: Any,
    casts: Mapping[str, Tensor],
    head_grad: Tensor | None,
    multiply: Matmuls,
    attend: Attend,
    make_fp8: MakeFp8Layer | None = None,
    all_fp8: bool = False,
) -> Transformer:
    """Make the model run on the Triton kernels, in place, and return it. Gradients are added to each `.grad`.

    `casts` has each parameter in the matmuls' precision, with the head padded. `head_grad` is the padded head's
    gradient. Without `all_fp8`, the head and the matmuls that read attention's output stay in 16 bits.
    """
    config, names = model.config, {parameter: name for name, parameter in model.named_parameters()}

    gradients = WeightGradients()

    def linear(module: nn.Linear, fp8_input: bool, fp8_gradient: bool) -> Linear:
        weight = casts[names[module.weight]]
        fp8 = make_fp8(weight, fp8_input, fp8_gradient) if make_fp8 else None
        layer = Linear(multiply, weight, module.weight.grad, module.bias, fp8=fp8, gradients=gradients)
        if isinstance(module, AdaptedLinear):  # its matmuls are many and small, so each is timed at one length only
            a, b, timed_once = module.lora_a, module.lora_b, replace(multiply, for_any_length=True)
            layer.adapter = Adapter(timed_once, casts[names[a]], casts[names[b]], a.grad, b.grad)
        return layer

    layers: dict[object, Linear] = {}
    for block in model.blocks:
        for module in (block.attention.qkv, block.attention.out, block.mlp.up, block.mlp.down):
            layers[module] = linear(module, all_fp8 or module is not block.attention.out, True)
        # Attention may run on PyTorch's kernel, so the matmul adds this bias.
        if (bias := block.attention.qkv.bias) is not None:
            layers[block.attention.qkv].cast_bias = casts[names[bias]]
    next_layers = {block.mlp.up: layers[block.mlp.down] for block in model.blocks}
    head = Linear(multiply, casts[head_weight_name(config.tied_embeddings)], head_grad, gradients=gradients)
    if make_fp8 and all_fp8:  # its gradient has a fixed scale, and so needs no copy that tracks one
        head.fp8 = make_fp8(head.weight, True, False)
    if config.head_bias:
        bias_name = head_bias_name(config.tied_embeddings)
        head.bias, head.cast_bias = model.get_parameter(bias_name), casts[bias_name]
    defer_value_lookups(model, casts)
    skip_gradient = SkipGradient(model.blocks[0].skip_scale.weight if config.embedding_skip else None)
    model.ops = TritonOperations(
        attend, config=config, layers=layers, next_layers=next_layers, head=head, skip_gradient=skip_gradient
    )
    return model


def lower_for_training(
    config: ModelConfig, optimizer: FlatOptimizer, multiply: Matmuls, attend: Attend, all_fp8: bool
) -> Transformer:
    """Return a lowered model whose parameters and gradients are views of the optimiser's flat buffers."""
    model = skeleton(config)
    model.load_state_dict(optimizer.weights, assign=True)
    for name, parameter in model.named_parameters():
        parameter.grad = optimizer.gradients[name]
    head_grad = optimizer.padded["gradient"][head_weight_name(config.tied_embeddings)]
    make_fp8 = optimizer.scales.add_layer if optimizer.scales else None
    return lower(model, optimizer.padded["cast"], head_grad, multiply, attend, make_fp8, all_fp8)


def lower_for_lora(
    config: ModelConfig, weights: Weights, optimizer: FlatOptimizer, multiply: Matmuls, attend: Attend
) -> Transformer:
    """Return a lowered model whose adapters are the optimiser's. Its base exists only in the matmuls' precision."""
    adapter_casts = optimizer.padded["cast"]
    like = next(iter(adapter_casts.values()))
    model = build_model(config, weights, like.device, matrix_dtype=like.dtype)
    for name, weight in optimizer.weights.items():
        parameter = model.get_parameter(name)
        parameter.data, parameter.grad = weight, optimizer.gradients[name]
    return lower(model, _fixed_casts(model, like.dtype) | adapter_casts, None, multiply, attend)


def lower_for_evaluation(model: Transformer, dtype: torch.dtype, multiply: Matmuls, attend: Attend) -> None:
    """Lower a model that does not train, in place."""
    lower(model, _fixed_casts(model, dtype), None, multiply, attend)


def _fixed_casts(model: Transformer, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the parameters in `dtype`, with the head padded. One that has that type already is not held twice."""
    config, casts = model.config, {name: parameter.detach().to(dtype) for name, parameter in model.named_parameters()}
    extra_rows = padded_vocabulary(config) - config.vocab_size
    for name in head_parameter_names(config, config.tied_embeddings) if extra_rows else ():
        casts[name] = torch.cat([casts[name], casts[name].new_zeros(extra_rows, *casts[name].shape[1:])])
        if (parameter := model.get_parameter(name)).dtype == dtype:
            parameter.data = casts[name][: config.vocab_size]
    return casts
