"""FP8 twins: the kernel that makes a tensor also writes it in 8 bits, so that no separate pass reads it again.

The scale is delayed: it comes from earlier steps' largest value, and a value beyond its headroom saturates.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.launch import Value, launch

# A twin's state, each in a 16-byte line of its own, which is how BLAS wants a scale.
SCALE, SEEN, LIMIT, STATE = 0, 4, 8, 12


@dataclass
class Twin:
    """`values` times the scale is the tensor that was written last."""

    dtype: torch.dtype
    state: Tensor  # the scale, the largest value seen in this step, and the format's largest
    values: Tensor | None = None

    @property
    def scale(self) -> Tensor:
        return self.state[SCALE]

    def take(self) -> Tensor:
        values, self.values = self.values, None
        assert values is not None
        return values


def twin_arguments(twin: Twin | None, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if twin is None:
        return None, None
    twin.values = torch.empty_like(like, dtype=twin.dtype)
    return twin.values, twin.state


@triton.jit
def scaled(values: Value, state: Value) -> Value:
    limit = tl.load(state + 8)
    return tl.minimum(tl.maximum(values / tl.load(state), -limit), limit)


@triton.jit
def store_twin(twin: Value, state: Value, offsets: Value, values: Value, mask: Value) -> None:
    if twin is not None:
        tl.store(twin + offsets, scaled(values, state).to(twin.dtype.element_ty), mask=mask)
        largest = tl.max(tl.where(mask, tl.abs(values), 0.0))
        if largest > tl.load(state + 4):  # most tiles are spared the atomic
            tl.atomic_max(state + 4, largest, sem="relaxed")


@triton.jit
def _cast_both_ways(
    source: Value, twin: Value, state: Value, transposed: Value, rows: Value, columns: Value, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    mask = (row < rows) & (column < columns)
    values = tl.load(source + row * columns + column, mask=mask, other=0.0).to(tl.float32)
    store_twin(twin, state, row * columns + column, values, mask)
    tl.store(transposed + column * rows + row, scaled(values, state).to(twin.dtype.element_ty), mask=mask)


def cast_both_ways(weight: Tensor, twin: Twin, transposed: Tensor) -> None:
    """An FP8 product wants its depth innermost, and a weight's two products sum over different sides."""
    grid = triton.cdiv(weight.size(0), 64), triton.cdiv(weight.size(1), 64)
    launch(_cast_both_ways, grid, weight, twin.values, twin.state, transposed, *weight.shape, SIDE=64)
