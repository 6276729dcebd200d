"""A matmul for any strides, whose epilogue adds a bias or accumulates into an fp32 tensor.

Accumulating a weight's gradient there saves a 16-bit rounding and a pass over it. The kernel also stands in for a BLAS
that is slow at some size.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.launch import Value, amd_card, launch, tiling_of


class Factors(NamedTuple):
    """The operands of `left @ right`."""

    left: Tensor
    right: Tensor
    scales: tuple[Tensor, Tensor] | None = None  # if they are in FP8
    low_rank: "Factors | None" = None  # an adapter's factors, whose product is added

    @property
    def reduced(self) -> Tensor | None:
        """Return the left operand as the adapter has projected it, to (rows, rank)."""
        return self.low_rank.left if self.low_rank else None


@triton.jit
def _matmul(
    a: Value, b: Value, bias: Value, c: Value, m: Value, n: Value, depth: Value, a_row: Value, a_step: Value,
    b_step: Value, b_column: Value, ADD: tl.constexpr, PRECISION: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    # Blocks go down bands of eight rows of tiles, so that blocks that run together share operands in the cache.
    band, in_band = tl.program_id(0) // (8 * tl.cdiv(n, SIDE)), tl.program_id(0) % (8 * tl.cdiv(n, SIDE))
    height = tl.minimum(tl.cdiv(m, SIDE) - 8 * band, 8)
    row = ((8 * band + in_band % height).to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    column = ((in_band // height).to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    k = tl.arange(0, DEPTH).to(tl.int64)
    accumulator = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, DEPTH):
        across, down = (start + k)[None, :], (start + k)[:, None]
        left = tl.load(a + row * a_row + across * a_step, mask=(row < m) & (across < depth), other=0.0)
        right = tl.load(b + down * b_step + column * b_column, mask=(down < depth) & (column < n), other=0.0)
        accumulator = tl.dot(left, right, accumulator, input_precision=PRECISION)
    mask = (row < m) & (column < n)
    if bias is not None:
        accumulator += tl.load(bias + column, mask=column < n, other=0.0).to(tl.float32)
    if ADD:
        accumulator += tl.load(c + row * n + column, mask=mask, other=0.0)
    tl.store(c + row * n + column, accumulator, mask=mask)


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    add_to: Tensor | None = None,
    tf32: bool = False,
    overwrites: bool = False,
) -> Tensor:
    """Return `a @ b + bias`. With `add_to`, the result is added to that tensor, or stored there if `overwrites`."""
    (m, depth), n = a.shape, b.size(1)
    c, (side, step) = a.new_empty(m, n) if add_to is None else add_to, (128, 64) if a.itemsize == 2 else (64, 32)
    warps = 8
    if amd_card():
        side, step, warps = tiling_of("matmul", ((side, step // 2, 8), (side, 16, 8), (64, step // 2, 4)))
    tiling = {"PRECISION": "tf32" if tf32 else "ieee", "SIDE": side, "DEPTH": step, "num_warps": warps}
    grid = (triton.cdiv(m, side) * triton.cdiv(n, side),)
    adds = add_to is not None and not overwrites
    launch(_matmul, grid, a, b, bias, c, m, n, depth, *a.stride(), *b.stride(), ADD=adds, **tiling)
    return c
