"""The training step, traced as a few programs that every layer reuses.

A program takes its inputs in the order of the groups here. Those that it updates in place come last.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.head import padded_vocabulary
from tenfold.backends.max.traces import layout
from tenfold.backends.max.traces.fp8 import (
    Fp8Operations,
    cast_weight_program,
    fp8_head_inputs,
    fp8_head_loss,
    fp8_inputs,
)
from tenfold.backends.max.traces.fused import FusedAttention, FusedOperations
from tenfold.backends.max.traces.parts import (
    TOKENS,
    Part,
    Tensors,
    as_lookups,
    hidden_states,
    last_queries,
    placement,
    previous_tokens,
)
from tenfold.backends.max.traces.schemas import KERNEL_OPERATIONS, ours
from tenfold.backends.max.traces.tracing import Input, Program, ancestors, aten, trace
from tenfold.backends.max.traces.update import fused_update_programs, update_programs
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Keys, block_channels
from tenfold.model.masks import KeyMask
from tenfold.model.operations import CappedHead

# The forward pass saves these and our kernels' results. The backward pass recomputes the rest, which MAX fuses.
_WORTH_SAVING = (aten.mm, aten.bmm, aten._softmax, aten.gelu)
_ONE = Input((1,))


def _differentiable(*tensors: Tensor) -> Tensors:
    return [tensor.requires_grad_() for tensor in tensors]


def _accumulated(gradients: Tensors, addends: Sequence[Tensor | None]) -> Tensors:
    """Add to each gradient. An addend is None where a kernel has already added it in place."""
    return [old if addend is None else old + addend for old, addend in zip(gradients, addends, strict=True)]


def _stores(gradients: Sequence[Node], new_gradients: Sequence[Node]) -> dict[Node, Node]:
    return {old: new for old, new in zip(gradients, new_gradients, strict=True) if new is not old}


def _dropout_key_inputs(config: ModelConfig, channels: int) -> list[Input]:
    return [Input(TOKENS.shape, torch.int32), Input((channels,), torch.int32)] if config.has_dropout else []


def _skip_gradient(config: ModelConfig) -> list[Input]:
    """Return the gradient of the embedding skip, if there is one. It starts at zero, and every block adds to it."""
    return [hidden_states(config)] if config.embedding_skip else []


def _weight_inputs(inputs: list[Input], ops: Any) -> list[Input]:
    """Return the weights as the programs take them. Our kernels read a copy of each matrix that is cast already."""
    takes_casts = isinstance(ops, FusedOperations)
    return [item._replace(dtype=ops.dtype) if takes_casts and len(item.shape) == 2 else item for item in inputs]


def _accumulating_into(ops: Any, weights: Tensors, gradients: Tensors) -> Any:
    return replace(ops, gradients=dict(zip(weights, gradients, strict=True)))


def _embedding_programs(part: Part, config: ModelConfig) -> list[Program]:
    names = layout.embedding_names(config)

    def forward_and_backward(weights: Tensors, inputs: Tensors, dx: Tensors, gradients: Tensors) -> list[Tensors]:
        (tokens, *keys), positions = inputs, torch.arange(inputs[0].size(1))[None]
        arguments = tokens, positions, Keys(*keys) if keys else None, previous_tokens(tokens)
        x, rotary = part.run(names, _differentiable(*weights), part.model.embed, *arguments)
        mask = [] if config.masked_token is None else [last_queries(config, tokens)]
        addends = torch.autograd.grad(x, weights, sum(dx[1:], dx[0]))
        return [[x, positions, *(rotary or ()), *mask], _accumulated(gradients, addends), [torch.zeros_like(dx[0])]]

    groups = [
        part.inputs(names),
        [TOKENS, *_dropout_key_inputs(config, config.width)],
        [hidden_states(config), *_skip_gradient(config)],
        part.inputs(names),
    ]
    (weights, tokens, dx, gradients), (outputs, new_gradients, zeros) = trace(forward_and_backward, groups, part.sizes)
    return [
        Program("embed", part.sizes, [*weights, *tokens], outputs),
        Program(
            "embed_backward", part.sizes, [*weights, *tokens, *dx, *gradients], [], _stores(gradients, new_gradients)
        ),
        *([Program("zeros", part.sizes, dx[:1], zeros)] if config.embedding_skip else []),
    ]


def _block_programs(part: Part, config: ModelConfig, in_fp8: bool = False) -> list[Program]:
    names = layout.block_names(config, 0)

    def forward_and_backward(
        weights: Tensors, inputs: Tensors, looked_up: Tensors, fp8: Tensors, dy: Tensors, gradients: Tensors
    ) -> list[Tensors]:
        (x, positions, *rotary), keys = (inputs[:-2], Keys(*inputs[-2:])) if config.has_dropout else (inputs, None)
        mask = None if config.masked_token is None else KeyMask(rotary.pop())
        lookups = as_lookups(config, weights, looked_up)
        sources = weights if lookups.embedded is None else [*weights, lookups.embedded]
        leaves, ops = _differentiable(x, *sources), _accumulating_into(part.model.ops, sources, gradients)
        ops = Fp8Operations.of(ops, part.model.blocks[0], fp8) if in_fp8 else ops
        arguments = x, positions, tuple(rotary) or None, None, keys, mask, ops, lookups
        y = part.run(names, weights, part.model.blocks[0], *arguments)
        dx, *addends = torch.autograd.grad(y, leaves, dy, allow_unused=True)
        return [[y], [dx], _accumulated(gradients, addends)]

    groups = [
        _weight_inputs(part.inputs(names), part.model.ops),
        [hidden_states(config), *placement(config), *_dropout_key_inputs(config, block_channels(config))],
        layout.lookups(config, hidden_states(config), TOKENS),
        fp8_inputs(config) if in_fp8 else [],
        [hidden_states(config)],
        [*part.inputs(names), *_skip_gradient(config)],
    ]
    (weights, *others, dy, gradients), (y, dx, new_gradients) = trace(forward_and_backward, groups, part.sizes)
    inputs, forward = [node for group in others for node in group], ancestors(y)
    effects = [node for node in y[0].graph.nodes if node.target in KERNEL_OPERATIONS and node not in forward]
    forward |= {result for node in forward if node.target in KERNEL_OPERATIONS for result in node.users}
    costly = set(filter(_worth_saving, forward))
    needed = costly & ancestors([*dx, *new_gradients, *effects], stop_at=costly)
    saved = [node for node in y[0].graph.nodes if node in needed]
    return [
        Program("block", part.sizes, [*weights, *inputs], [*y, *saved]),
        Program(
            "block_backward",
            part.sizes,
            [*weights, *inputs, *saved, *dy, *gradients],
            dx,
            _stores(gradients, new_gradients),
            effects,
        ),
    ]


def _worth_saving(node: Node) -> bool:
    if node.target is operator.getitem:
        source = node.all_input_nodes[0].target
        return source in KERNEL_OPERATIONS or (source is aten.native_layer_norm.default and node.args[1:] == (0,))
    return getattr(node.target, "overloadpacket", None) in _WORTH_SAVING


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return CappedHead(lambda x: x, cap)(logits) if cap else logits


def _cap_program(part: Part, cap: float, vocab: int) -> Program:
    """Trace the cap alone, since the unfused loss and its backward pass start from the logits before it."""
    logits = Input(("tokens", vocab), DTYPES[part.precision])
    (inputs,), (outputs,) = trace(lambda tensors: [[_capped(tensors[0], cap)]], [[logits]], part.sizes)
    return Program("cap", part.sizes, inputs, outputs)


def _head_programs(part: Part, config: ModelConfig) -> list[Program]:
    names = layout.head_names(config, config.tied_embeddings)

    def forward_and_backward(weights: Tensors, inputs: Tensors, scale: Tensors, gradients: Tensors) -> list[Tensors]:
        x, targets, total = inputs
        leaves = _differentiable(x, *weights)
        loss = part.run(names, weights, part.model.summed_loss, x, targets)
        dx, *addends = torch.autograd.grad(loss, leaves, scale[0].reshape(()))
        return [[total + loss], [dx], _accumulated(gradients, addends)]

    groups = [part.inputs(names), [hidden_states(config), TOKENS, _ONE], [_ONE], part.inputs(names)]
    (weights, (x, targets, total), scale, gradients), (loss, dx, new_gradients) = trace(
        forward_and_backward, groups, part.sizes
    )
    (matmul,) = (node for node in ancestors(loss) if node.target is aten.mm.default)
    if config.head_bias:
        (matmul,) = ancestors(loss) & set(matmul.users)
    stores = _stores(gradients, new_gradients)
    return [
        *([_cap_program(part, config.logit_cap, config.vocab_size)] if config.logit_cap else []),
        Program("logits", part.sizes, [*weights, x], [matmul]),
        Program("loss", part.sizes, [matmul, targets, total], [], {total: loss[0]}),
        Program("head_backward", part.sizes, [*weights, x, targets, matmul, *scale, *gradients], dx, stores),
    ]


def _fused_head_programs(part: Part, config: ModelConfig, in_fp8: bool) -> list[Program]:
    """Trace the head on our kernels. `head` computes the loss and its backward pass at once, so no logits are saved."""
    names, padded = layout.head_names(config, config.tied_embeddings), padded_vocabulary(config)
    first = len(names) - (2 if config.head_bias else 1)  # the index of the head's weight, which follows the norm's
    shapes = part.inputs(names)
    shapes[first:] = [Input((padded, *item.shape[1:])) for item in shapes[first:]]

    def logits_loss_and_backward(weights: Tensors, inputs: Tensors, fp8: Tensors, gradients: Tensors) -> list[Tensors]:
        (x, targets, total, scale), ops = inputs, _accumulating_into(part.model.ops, weights, gradients)
        weight, bias, *_ = *weights[first:], None
        arguments = x.requires_grad_(), part.model.final_norm, ops.dtype
        _, normed = part.run(names[:first], weights[:first], ops.normed, *arguments)
        head = normed.detach(), weight, bias
        sizes, head_gradients = (
            (config.vocab_size, padded, config.logit_cap or 0.0),
            (ops.gradients[weight], ops.gradients.get(bias)),
        )
        loss_only = ours.head_loss(total, None, None, *head, targets, None, *sizes)
        head_loss = partial(fp8_head_loss, fp8) if in_fp8 else ours.head_loss
        d_normed = head_loss(total, *head_gradients, *head, targets, scale, *sizes)
        logits = _capped(ours.linear(*head)[0], config.logit_cap)
        return [[logits], loss_only, list(torch.autograd.grad(normed, x, d_normed))]

    groups = [
        _weight_inputs(shapes, part.model.ops),
        [hidden_states(config), TOKENS, _ONE, _ONE],
        fp8_head_inputs(config) if in_fp8 else [],
        shapes,
    ]
    (weights, inputs, fp8, gradients), (logits, loss_only, dx) = trace(logits_loss_and_backward, groups, part.sizes)
    return [
        Program("logits", part.sizes, [*weights, inputs[0]], logits),
        Program("score", part.sizes, [*weights, *inputs[:3]], [], effects=loss_only),
        Program("head", part.sizes, [*weights, *inputs, *fp8, *gradients], dx),
    ]


def training_programs(
    config: ModelConfig, precision: str, mojo_attention: bool, mojo_kernels: bool, rows: int | None
) -> list[Program]:
    """Trace the programs of training. With `rows`, they take only that many rows of the whole context."""
    in_fp8, precision = precision == "fp8", "bf16" if precision == "fp8" else precision
    part, dtype = Part(config, precision, rows), DTYPES[precision]
    operations = FusedOperations if mojo_kernels else FusedAttention
    part.model.ops = operations(part.model.ops.attend, fuses_attention=mojo_attention, dtype=dtype)
    with torch.enable_grad():
        model = [
            *_embedding_programs(part, config),
            *_block_programs(part, config, in_fp8),
            *(_fused_head_programs(part, config, in_fp8) if mojo_kernels else _head_programs(part, config)),
        ]
        if in_fp8:
            model.append(cast_weight_program())
        if config.has_dropout or in_fp8:  # evaluation needs a forward pass with neither
            plain = config.without_dropout()
            forward = _embedding_programs(part, plain)[0], _block_programs(part, plain)[0]
            model += [
                replace(forward[0], name="plain_embed"),
                replace(forward[1], name="plain_block", outputs=forward[1].outputs[:1]),
            ]
    return [*model, *(fused_update_programs(dtype) if mojo_kernels else update_programs())]
