"""The programs of the update, on MAX's own operations or on our kernels. Each reads its settings from one tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.max.traces.parts import Tensors
from tenfold.backends.max.traces.schemas import ours
from tenfold.backends.max.traces.tracing import Input, Program, Sizes, kernel_program, trace
from tenfold.backends.optim.flat import CHUNK
from tenfold.backends.optim.update import OptimizerConfig, adamw, clip_divisor, muon_direction

# kernels/optimizer.mojo reads them in this order. The host computes each 1 - beta, which is inexact from an fp32 beta.
CONTROLS = (
    *("lr", "decay", "clip", "beta1", "beta2", "eps", "update", "mean_correction", "square_correction"),
    *("one_minus_beta1", "one_minus_beta2"),
)
MUON_CONTROLS = ("lr", "decay", "clip", "momentum", "scale", "one_minus_momentum")
_FLAT, _ONE = Input(("chunks", *CHUNK)), Input((1,))


class _TracedRule:
    """Stands in for an `OptimizerConfig` in a trace. Each of its settings is one value of the controls."""

    def __init__(self, names: Sequence[str], controls: Tensor) -> None:
        self.controls = dict(zip(names, controls.split(1), strict=True))

    def __getattr__(self, name: str) -> Tensor:
        return self.controls[name]

    def complement(self, name: str) -> Tensor:
        return self.controls[f"one_minus_{name}"]

    def bias_correction(self, name: str, update: Tensor) -> Tensor:
        return 1 / self.controls["mean_correction" if name == "beta1" else "square_correction"]

    def decay_for(self, parameter: Tensor) -> Tensor:
        return self.decay


def _clipped(gradient: Tensor, squares: Tensor, limit: Tensor) -> Tensor:
    return gradient / clip_divisor(squares.sqrt() / limit, OptimizerConfig(clip=1.0))


def _unless_skipped(squares: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensors]:
    """Keep the old values if the gradient is not finite. This is decided on the device, so the host need not wait."""
    is_finite = squares <= torch.finfo(torch.float32).max
    return [[torch.where(is_finite, updated, unchanged) for updated, unchanged in zip(new, old, strict=True)]]


def update_programs() -> list[Program]:
    sizes = Sizes(CHUNK)

    def add_squares(inputs: Tensors) -> list[Tensors]:
        total, gradient = inputs
        return [[total + gradient.square().sum(dim=2).sum(dim=1).sum(dim=0, keepdim=True)]]

    def update(state: Tensors, inputs: Tensors) -> list[Tensors]:
        (weight, gradient, mean, square), (controls, squares) = state, inputs
        rule: Any = _TracedRule(CONTROLS, controls)
        gradient = _clipped(gradient, squares, rule.clip)
        updated, moments = adamw(weight, gradient, (mean, square), rule.lr, rule.update, rule)
        return _unless_skipped(squares, [updated, *moments], [weight, mean, square])

    ((total, gradient),), ((squares,),) = trace(add_squares, [[_ONE, _FLAT]], sizes)
    (state, inputs), (updated,) = trace(update, [[_FLAT] * 4, [Input((len(CONTROLS),)), _ONE]], sizes)
    return [
        Program("add_squares", sizes, [total, gradient], [], {total: squares}),
        Program("update", sizes, [*state, *inputs], [], dict(zip([state[0], *state[2:]], updated, strict=True))),
    ]


def muon_programs(dtype: torch.dtype) -> list[Program]:
    """Trace Muon for a single matrix of any size, so that one build serves every model."""
    sizes = Sizes([])
    assert sizes.traced("short") < sizes.traced("long")

    def update(state: Tensors, inputs: Tensors) -> list[Tensors]:
        (weight, gradient, mean), (controls, squares) = state, inputs
        rule: Any = _TracedRule(MUON_CONTROLS, controls)
        direction, mean = muon_direction(_clipped(gradient, squares, rule.clip), mean, rule, dtype)
        updated = weight - rule.lr * (rule.scale * direction + rule.decay * weight)
        return _unless_skipped(squares, [updated, mean], state[::2])

    programs = []
    for name, shape in (("wide", ("short", "long")), ("tall", ("long", "short"))):
        groups = [[Input(shape)] * 3, [Input((len(MUON_CONTROLS),)), _ONE]]
        (state, inputs), (updated,) = trace(update, groups, sizes)
        programs.append(Program(name, sizes, [*state, *inputs], [], dict(zip(state[::2], updated, strict=True))))
    return programs


def _with_and_without_cast(
    name: str, kernel: Callable[..., Any], state: list[Input], controls: Sequence[str], dtype: torch.dtype
) -> list[Program]:
    """Trace an update, and for 16 bits also one that writes the cast copy of the weights, which the matmuls read."""
    inputs, count = [Input((len(controls),)), _ONE], len(state)
    programs = [
        kernel_program(name, lambda *tensors: kernel(*tensors[:count], None, *tensors[count:]), [*state, *inputs])
    ]
    if dtype != torch.float32:
        programs.append(kernel_program(f"{name}_cast", kernel, [*state, state[0]._replace(dtype=dtype), *inputs]))
    return programs


def fused_update_programs(dtype: torch.dtype) -> list[Program]:
    """Trace the gradient's norm and AdamW on our kernels."""
    squares = kernel_program("add_squares", ours.add_squares, [_ONE, _FLAT])
    return [squares, *_with_and_without_cast("update", ours.adamw, [_FLAT] * 4, CONTROLS, dtype)]


def fused_muon_programs(dtype: torch.dtype) -> list[Program]:
    """Trace Muon on our kernels, which take all the matrices of one shape at once."""
    stacks = [Input(("count", "rows", "columns"))] * 3
    return _with_and_without_cast("muon", lambda *tensors: ours.muon(*tensors, dtype), stacks, MUON_CONTROLS, dtype)
