"""Unscaling, clipping, AdamW, the weights' 16-bit copy and clearing the gradient, in one pass over flat buffers.

With the pass for the norm, a parameter moves 38 bytes, and the forward pass needs no cast. The rule that this fuses is
`backends/optim/update.py`, and the gate holds it to that. Muon has one such pass before its matmuls, and one after.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.optim.flat import FlatGroup
from tenfold.backends.optim.update import OptimizerConfig, muon_scale, orthogonalized
from tenfold.backends.triton.kernels.launch import Tiling, Value, launch, tile_rows

_TILING = Tiling(1024)


@triton.jit
def _adamw_squares(gradient: Value, sums: Value, count: Value, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(gradient + index, mask=index < count, other=0.0)
    tl.store(sums + tl.program_id(0), tl.sum(values * values))


@triton.jit
def _adamw(
    weight: Value, gradient: Value, mean: Value, square: Value, copy: Value, controls: Value, count: Value,
    decay: Value, eps: Value, new_mean: Value, new_square: Value, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    divisor = tl.load(controls + 1)
    if divisor > 0:
        clipped = tl.load(gradient + index, mask=mask, other=0.0) / divisor
        means = tl.load(mean + index, mask=mask, other=0.0)
        squares = tl.load(square + index, mask=mask, other=0.0)
        weights = tl.load(weight + index, mask=mask, other=0.0)
        means += new_mean * (clipped - means)
        squares += new_square * (clipped * clipped - squares)
        direction = means / tl.load(controls + 2) / (tl.sqrt(squares / tl.load(controls + 3)) + eps)
        weights -= tl.load(controls) * (direction + decay * weights)
        tl.store(mean + index, means, mask=mask)
        tl.store(square + index, squares, mask=mask)
        tl.store(weight + index, weights, mask=mask)
        if copy is not None:
            tl.store(copy + index, weights, mask=mask)
    tl.debug_barrier()  # the threads that clear a value need not be those that read it
    tl.store(gradient + index, 0.0, mask=mask)


@triton.jit
def _muon_momentum(
    gradient: Value, mean: Value, ahead: Value, controls: Value, count: Value, momentum: Value, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    divisor = tl.load(controls + 1)
    if divisor > 0:
        clipped = tl.load(gradient + index, mask=mask, other=0.0) / divisor
        means = clipped + momentum * (tl.load(mean + index, mask=mask, other=0.0) - clipped)
        tl.store(mean + index, means, mask=mask)
        tl.store(ahead + index, clipped + momentum * (means - clipped), mask=mask)
    tl.debug_barrier()
    tl.store(gradient + index, 0.0, mask=mask)


@triton.jit
def _muon_weights(
    weight: Value, direction: Value, copy: Value, controls: Value, count: Value, scale: Value, decay: Value,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    if tl.load(controls + 1) > 0:
        weights = tl.load(weight + index, mask=mask, other=0.0)
        directions = tl.load(direction + index, mask=mask, other=0.0).to(tl.float32)
        weights -= tl.load(controls) * (scale * directions + decay * weights)
        tl.store(weight + index, weights, mask=mask)
        if copy is not None:
            tl.store(copy + index, weights, mask=mask)


def summed_squares(gradient: Tensor) -> Tensor:
    block = tile_rows(gradient, 1, 4096)
    sums = torch.empty(triton.cdiv(gradient.numel(), block), device=gradient.device)
    launch(_adamw_squares, (sums.numel(),), gradient, sums, gradient.numel(), BLOCK=block)
    return sums.sum()


def adamw_step(
    state: list[Tensor], copy: Tensor | None, controls: Tensor, decay: float, config: OptimizerConfig
) -> None:
    """`state` is weights, gradient and both moments, flat.

    `controls` is the learning rate, the gradient's divisor (0 only clears it), and both moments' corrections.
    """
    count, block = state[0].numel(), tile_rows(state[0], 1, _TILING.values)
    settings = decay, config.eps, 1 - config.beta1, 1 - config.beta2
    launch(
        _adamw,
        (triton.cdiv(count, block),),
        *state,
        copy,
        controls,
        count,
        *settings,
        BLOCK=block,
        num_warps=_TILING.warps,
    )


def muon_step(
    state: list[Tensor], copy: Tensor | None, controls: Tensor, group: FlatGroup, config: OptimizerConfig
) -> None:
    """`state` is weights, gradient and momentum, flat, for matrices of one shape. BLAS does the matmuls between."""
    (weight, gradient, mean), dtype = state, (state[0] if copy is None else copy).dtype
    count, block = weight.numel(), tile_rows(weight, 1, _TILING.values)
    grid, tiling = (triton.cdiv(count, block),), {"BLOCK": block, "num_warps": _TILING.warps}
    # Until it is normalised, a gradient is too small for fp16.
    ahead = torch.empty_like(weight, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    launch(_muon_momentum, grid, gradient, mean, ahead, controls, count, config.momentum, **tiling)
    matrices = group.stacked(ahead)
    matrices.copy_(orthogonalized(matrices, dtype))
    launch(
        _muon_weights,
        grid,
        weight,
        ahead,
        copy,
        controls,
        count,
        muon_scale(matrices.shape),
        config.weight_decay,
        **tiling,
    )
