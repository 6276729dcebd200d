"""The training step, traced as a few programs that every layer reuses.

A program's inputs come in the order of its groups here, with the ones that it updates in place last.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tenfold.backends.max.traces import layout
from tenfold.backends.max.traces.gpu_operations import fold_residual_gradients, ours, swap_operations
from tenfold.backends.max.traces.operations import traced_attention
from tenfold.backends.max.traces.parts import TOKENS, Part, Tensors, hidden_states, placement
from tenfold.backends.max.traces.tracing import Input, Program, Sizes, ancestors, aten, trace
from tenfold.backends.optim.flat import CHUNK
from tenfold.backends.optim.update import OptimizerConfig, clip_divisor, muon_direction
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Keys, block_channels
from tenfold.model.operations import Operations

CONTROLS = ("lr", "update", "beta1", "beta2", "eps", "decay", "clip")  # what the update program reads from one tensor
MUON_CONTROLS = ("lr", "momentum", "scale", "decay", "clip")

# The forward pass keeps these. The backward pass recomputes the rest, which fuses into its own kernels.
_WORTH_KEEPING = (aten.mm, aten.bmm, aten._softmax, aten.gelu)
# Of these it keeps the inputs too, which MAX cannot fuse into the backward kernel.
_OWN_KERNELS = (ours.attention.default, ours.packed_attention.default, ours.norm.default)


def _added(sums: Tensors, gradients: Sequence[Tensor]) -> Tensors:
    return [total + gradient for total, gradient in zip(sums, gradients, strict=True)]


def _differentiable(*tensors: Tensor) -> Tensors:
    return [tensor.requires_grad_() for tensor in tensors]


def _keys(config: ModelConfig, channels: int) -> list[Input]:
    return [Input(TOKENS.shape, torch.int32), Input((channels,), torch.int32)] * config.has_dropout


def _embedding_programs(part: Part, config: ModelConfig) -> list[Program]:
    names = layout.embedding_names(config)

    def both_ways(weights: Tensors, given: Tensors, dx: Tensors, sums: Tensors) -> list[Tensors]:
        (tokens, *keys), positions = given, torch.arange(given[0].size(1))[None]
        x, rotary = part.run(
            names, _differentiable(*weights), part.model.embed, tokens, positions, Keys(*keys) if keys else None
        )
        return [[x, positions, *(rotary or ())], _added(sums, torch.autograd.grad(x, weights, dx))]

    groups = [part.inputs(names), [TOKENS, *_keys(config, config.width)], [hidden_states(config)], part.inputs(names)]
    (weights, tokens, dx, sums), (outputs, new_sums) = trace(both_ways, groups, part.sizes)
    return [
        Program("embed", part.sizes, [*weights, *tokens], outputs),
        Program("embed_backward", part.sizes, [*tokens, *dx, *sums], [], dict(zip(sums, new_sums, strict=True))),
    ]


def _block_programs(part: Part, config: ModelConfig) -> list[Program]:
    names = layout.block_names(config, 0)

    def both_ways(weights: Tensors, given: Tensors, dy: Tensors, sums: Tensors) -> list[Tensors]:
        (x, positions, *rotary), keys = (given[:-2], Keys(*given[-2:])) if config.has_dropout else (given, None)
        wanted, block = _differentiable(x, *weights), part.model.blocks[0]
        y = part.run(names, weights, block, x, positions, tuple(rotary) or None, None, part.model.ops, keys)
        dx, *gradients = torch.autograd.grad(y, wanted, dy)
        return [[y], [dx], _added(sums, gradients)]

    groups = [
        part.inputs(names),
        [hidden_states(config), *placement(config), *_keys(config, block_channels(config))],
        [hidden_states(config)],
        part.inputs(names),
    ]
    (weights, given, dy, sums), (y, dx, new_sums) = trace(both_ways, groups, part.sizes, fold_residual_gradients)
    forward = ancestors(y)
    costly = {node for node in forward if _worth_keeping(node)}
    for kernel in (node for node in forward if node.target in _OWN_KERNELS):
        costly |= {*kernel.users, *kernel.all_input_nodes} - {*weights, *given}
    needed = costly & ancestors([*dx, *new_sums], stop_at=costly)
    kept = [node for node in y[0].graph.nodes if node in needed]
    stores = dict(zip(sums, new_sums, strict=True))
    return [
        Program("block", part.sizes, [*weights, *given], [*y, *kept]),
        Program("block_backward", part.sizes, [*weights, *given, *kept, *dy, *sums], dx, stores),
    ]


def _worth_keeping(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is aten.native_layer_norm.default and node.args[1:] == (0,)
    return getattr(node.target, "overloadpacket", None) in _WORTH_KEEPING


def _head_programs(part: Part, config: ModelConfig) -> list[Program]:
    names = layout.head_names(config, config.tied_embeddings)

    def both_ways(weights: Tensors, given: Tensors, scale: Tensors, sums: Tensors) -> list[Tensors]:
        x, targets = given
        wanted = _differentiable(x, *weights)
        loss = part.run(names, weights, part.model.summed_loss, x, targets)
        dx, *gradients = torch.autograd.grad(loss, wanted, scale[0].reshape(()))
        return [[loss.reshape(1)], [dx], _added(sums, gradients)]

    groups = [part.inputs(names), [hidden_states(config), TOKENS], [Input((1,))], part.inputs(names)]
    (weights, given, scale, sums), (loss, dx, new_sums) = trace(both_ways, groups, part.sizes)
    (matmul,) = (node for node in ancestors(loss) if node.target is aten.mm.default)
    if config.head_bias:
        (matmul,) = ancestors(loss) & set(matmul.users)
    stores = dict(zip(sums, new_sums, strict=True))
    return [
        Program("logits", part.sizes, [*weights, given[0]], [matmul]),
        Program("loss", part.sizes, [matmul, given[1]], loss),
        Program("head_backward", part.sizes, [*weights, *given, matmul, *scale, *sums], dx, stores),
    ]


def _rule(names: Sequence[str], controls: Tensor) -> Any:
    """Every setting comes as a tensor, so that changing one compiles nothing."""
    return SimpleNamespace(**dict(zip(names, controls.split(1), strict=True)))


def _clipped(gradient: Tensor, squares: Tensor, limit: Tensor) -> Tensor:
    return gradient / clip_divisor(squares.sqrt() / limit, OptimizerConfig(clip=1.0))


def _is_finite(squares: Tensor) -> Tensor:
    return squares <= torch.finfo(torch.float32).max


def _unless_skipped(squares: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensors]:
    """A step whose gradient is not finite changes nothing, and the host need not look."""
    is_finite = _is_finite(squares)
    return [[torch.where(is_finite, updated, kept) for updated, kept in zip(new, old, strict=True)]]


def update_programs() -> list[Program]:
    flat, sizes = Input(("chunks", *CHUNK)), Sizes(CHUNK)

    def add_squares(gradient: Tensors, total: Tensors) -> list[Tensors]:
        return [[total[0] + gradient[0].square().sum(dim=2).sum(dim=1).sum(dim=0, keepdim=True)]]

    def update(given: Tensors, state: Tensors) -> list[Tensors]:
        """`adamw`, where a skipped step changes only numbers. Selecting each result would be three more passes."""
        (squares, controls), (weight, gradient, mean, square) = given, state
        rule, is_finite = _rule(CONTROLS, controls), _is_finite(squares)
        gradient = torch.where(is_finite, _clipped(gradient, squares, rule.clip), 0)
        lr, first, second = (torch.where(is_finite, rate, 0) for rate in (rule.lr, 1 - rule.beta1, 1 - rule.beta2))
        mean, square = (1 - first) * mean + first * gradient, (1 - second) * square + second * gradient * gradient
        spread = (square / (1 - rule.beta2**rule.update)).sqrt() + rule.eps
        return [[weight * (1 - lr * rule.decay) - lr * (mean / (1 - rule.beta1**rule.update) / spread), mean, square]]

    (gradient, total), (squares,) = trace(add_squares, [[flat], [Input((1,))]], sizes)
    (given, state), (updated,) = trace(update, [[Input((1,)), Input((len(CONTROLS),))], [flat] * 4], sizes)
    ((dirty,),), ((zeros,),) = trace(lambda gradient: [[torch.zeros_like(gradient[0])]], [[flat]], sizes)
    stores = dict(zip([state[0], *state[2:]], updated, strict=True))
    return [
        Program("add_squares", sizes, [*gradient, *total], squares),
        Program("update", sizes, [*given, *state], [], stores),
        Program("clear", sizes, [dirty], [], {dirty: zeros}),
    ]


def muon_programs(dtype: torch.dtype) -> list[Program]:
    """For one matrix of any size, so that one build serves every model."""
    sizes = Sizes([])
    assert sizes.traced("short") < sizes.traced("long")

    def update(given: Tensors, state: Tensors) -> list[Tensors]:
        (squares, controls), (weight, gradient, mean) = given, state
        rule = _rule(MUON_CONTROLS, controls)
        direction, mean = muon_direction(_clipped(gradient, squares, rule.clip), mean, rule, dtype)
        updated = weight - rule.lr * (rule.scale * direction + rule.decay * weight)
        return _unless_skipped(squares, [updated, mean], state[::2])

    programs = []
    for name, shape in (("wide", ("short", "long")), ("tall", ("long", "short"))):
        groups = [[Input((1,)), Input((len(MUON_CONTROLS),))], [Input(shape)] * 3]
        (given, state), (updated,) = trace(update, groups, sizes)
        programs.append(Program(name, sizes, [*given, *state], [], dict(zip(state[::2], updated, strict=True))))
    return programs


def training_programs(config: ModelConfig, precision: str, fused: bool, gpu_kernels: bool = False) -> list[Program]:
    part = Part(config, precision)
    if fused:
        part.model.ops = Operations(traced_attention)
    if gpu_kernels and precision == "bf16":
        swap_operations(part.model, fused)
    with torch.enable_grad():
        model = [
            *_embedding_programs(part, config),
            *_block_programs(part, config),
            *_head_programs(part, config),
        ]
        if config.has_dropout:  # which evaluation must go without
            plain = config.without_dropout()
            forward = _embedding_programs(part, plain)[0], _block_programs(part, plain)[0]
            model += [
                replace(forward[0], name="plain_embed"),
                replace(forward[1], name="plain_block", outputs=forward[1].outputs[:1]),
            ]
    return [*model, *update_programs()]
