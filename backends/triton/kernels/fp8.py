"""FP8 twins: the kernel that makes a tensor also writes it in 8 bits, so that no separate pass reads it again.

The scale is delayed: it comes from earlier steps' largest value, and a value beyond its headroom saturates.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.launch import Tiling, Value, amd_card, launch

# A twin's state, each in a 16-byte line of its own, which is how BLAS wants a scale.
SCALE, SEEN, LIMIT, STATE = 0, 4, 8, 12
_TRANSPOSE = Tiling(128, 8)


@dataclass
class Twin:
    """`values` times the scale is the tensor that was written last."""

    dtype: torch.dtype
    state: Tensor  # the scale, the largest value seen in this step, and the format's largest
    values: Tensor | None = None
    serves_all: bool = False  # its layer has twins on both sides, and so all three products in FP8

    @property
    def scale(self) -> Tensor:
        return self.state[SCALE]

    def take(self) -> Tensor:
        values, self.values = self.values, None
        assert values is not None
        return values


def replaces(twin: Twin | None, tensor: Tensor) -> bool:
    """If so, the 16-bit tensor is never written. A weight's gradient sums over tokens, which FP8 takes in sixteens."""
    return twin is not None and twin.serves_all and tensor.numel() // tensor.size(-1) % 16 == 0


def outputs(tensor: Tensor | None, twin: Twin | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """A kernel's arguments for writing `tensor`, its twin, or both."""
    if twin is None or tensor is None:
        return tensor, None, None
    twin.values = torch.empty_like(tensor, dtype=twin.dtype)
    return None if replaces(twin, tensor) else tensor, twin.values, twin.state


@triton.jit
def twin_factor(state: Value) -> tuple[Value, Value]:
    """What a twin's values are multiplied by, and their limit. Loaded once, before a kernel's loop."""
    if state is None:
        return 1.0, 1.0
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return 1 / tl.load(state), tl.load(state + 8)


@triton.jit
def store(out: Value, twin: Value, factor: Value, offsets: Value, values: Value, mask: Value) -> Value:
    """Gives the magnitudes, for `note_largest`."""
    if out is not None:
        tl.store(out + offsets, values, mask=mask)
    if twin is not None:
        scaled = tl.clamp(values * factor[0], -factor[1], factor[1])
        tl.store(twin + offsets, scaled.to(twin.dtype.element_ty), mask=mask)
    return tl.where(mask, tl.abs(values), 0.0)


@triton.jit
def note_largest(state: Value, magnitudes: Value) -> None:
    if state is not None:
        largest = tl.max(magnitudes)
        if largest > tl.load(state + 4):  # most blocks are spared the atomic
            tl.atomic_max(state + 4, largest, sem="relaxed")


@triton.jit
def _cast_both_ways(
    source: Value, twin: Value, state: Value, transposed: Value, rows: Value, columns: Value, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    mask = (row < rows) & (column < columns)
    values = tl.load(source + row * columns + column, mask=mask, other=0.0).to(tl.float32)
    factor = twin_factor(state)
    store(None, transposed, factor, column * rows + row, values, mask)
    note_largest(state, store(None, twin, factor, row * columns + column, values, mask))


def cast_both_ways(weight: Tensor, twin: Twin, transposed: Tensor) -> None:
    """An FP8 product wants its depth innermost, and a weight's two products sum over different sides."""
    grid = triton.cdiv(weight.size(0), 64), triton.cdiv(weight.size(1), 64)
    launch(_cast_both_ways, grid, weight, twin.values, twin.state, transposed, *weight.shape, SIDE=64)


@triton.jit
def _transpose(source: Value, out: Value, rows: Value, columns: Value, SIDE: tl.constexpr) -> None:
    row = (tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = (tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    mask = (row < rows) & (column < columns)
    tl.store(out + column * rows + row, tl.load(source + row * columns + column, mask=mask), mask=mask)


def transposed(values: Tensor) -> Tensor:
    out, side = values.new_empty(values.shape[::-1]), 64 if amd_card() else _TRANSPOSE.values
    grid, sides = (
        tuple(triton.cdiv(size, side) for size in values.shape),
        (values.view(torch.uint8), out.view(torch.uint8)),
    )
    launch(_transpose, grid, *sides, *values.shape, SIDE=side, num_warps=_TRANSPOSE.warps)
    return out
