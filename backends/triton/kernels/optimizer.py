"""Unscaling, clipping, AdamW, the weights' 16-bit copy and clearing the gradient, in one pass over flat buffers.

With the pass for the gradient norm, each parameter moves 38 bytes. That is 8 fewer with 16-bit moments, and 4 fewer
where the next step overwrites the gradient. The forward pass then needs no cast. Muon has one such pass before its
matmuls, and one after. The gate checks these kernels against `backends/optim/update.py`.

The `_casting` kernels update one matrix, and also write its FP8 copy both ways, which saves reading the 16-bit copy
again. They write the copies even if the update is skipped, since the scale may have changed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.optim.flat import FlatGroup
from tenfold.backends.optim.update import OptimizerConfig, muon_scale, orthogonalized
from tenfold.backends.triton.kernels.fp8 import Fp8Copy, launch_casting, square_tile, store_both_ways
from tenfold.backends.triton.kernels.launch import Tiling, Value, launch, tile_rows, tiling_of
from tenfold.backends.triton.kernels.symmetric import orthogonalize

_TILINGS = Tiling(1024), Tiling(2048, 8), Tiling(512, 4)
_CASTING_WARPS = 8
_VALUES_PER_SUM = 4096


class Fp8Matrix(NamedTuple):
    """A matrix in a flat buffer, with the FP8 copies that its update writes."""

    cast: Tensor  # its view of the buffer of casts
    fp8_copy: Fp8Copy
    transposed: Tensor


@triton.jit
def _adamw_squares(gradient: Value, partial_sums: Value, count: Value, only_if: Value, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if only_if is not None:
        count *= tl.load(only_if)
    values = tl.load(gradient + index, mask=index < count, other=0.0)
    tl.store(partial_sums + tl.program_id(0), tl.sum(values * values))


@triton.jit
def _load_moment(moment: Value, index: Value, mask: Value) -> Value:
    """Load a moment as fp32. A bf16 moment is passed as its int16 bits."""
    values = tl.load(moment + index, mask=mask, other=0)
    if values.dtype == tl.int16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _store_moment(moment: Value, index: Value, mask: Value, values: Value, controls: Value, HALF: tl.constexpr) -> None:
    """Store a moment. A bf16 one is rounded stochastically, by a hash of its index and the update's number.

    Rounded to nearest, a slow moving average would stop moving.
    """
    if moment.dtype.element_ty == tl.int16:
        noise = index.to(tl.uint32) * 0x2C1B3C6D + tl.load(controls + 4).to(tl.uint32) * 0x632BE5AB
        noise = (noise ^ noise >> 15) * 0x297A2D39
        noise = (noise ^ noise >> 13) * 0x5BD1E995
        noise = (noise ^ noise >> 16) >> 16 * HALF & 0xFFFF
        values = (values.to(tl.uint32, bitcast=True) + noise >> 16).to(tl.int16)
    tl.store(moment + index, values, mask=mask)


@triton.jit
def _clear(gradient: Value, mask: Value) -> None:
    tl.debug_barrier()  # the threads that clear a value need not be those that read it
    tl.store(gradient, 0.0, mask=mask)


@triton.jit
def _apply_adamw(
    weight: Value, gradient: Value, mean: Value, square: Value, controls: Value, index: Value, mask: Value,
    divisor: Value, decay: Value, eps: Value, mean_rate: Value, square_rate: Value,
) -> Value:  # fmt: skip
    """Update some weights and their moments, and return the new weights."""
    clipped = tl.load(gradient + index, mask=mask, other=0.0) / divisor
    means, squares = _load_moment(mean, index, mask), _load_moment(square, index, mask)
    weights = tl.load(weight + index, mask=mask, other=0.0)
    means += mean_rate * (clipped - means)
    squares += square_rate * (clipped * clipped - squares)
    direction = means / tl.load(controls + 2) / (tl.sqrt(squares / tl.load(controls + 3)) + eps)
    weights -= tl.load(controls) * (direction + decay * weights)
    _store_moment(mean, index, mask, means, controls, 0)
    _store_moment(square, index, mask, squares, controls, 1)
    tl.store(weight + index, weights, mask=mask)
    return weights


@triton.jit
def _adamw(
    weight: Value, gradient: Value, mean: Value, square: Value, copy: Value, controls: Value, count: Value,
    decay: Value, eps: Value, mean_rate: Value, square_rate: Value, BLOCK: tl.constexpr, CLEARS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    divisor = tl.load(controls + 1)
    if divisor > 0:
        weights = _apply_adamw(
            weight, gradient, mean, square, controls, index, mask, divisor, decay, eps, mean_rate, square_rate
        )
        if copy is not None:
            tl.store(copy + index, weights, mask=mask)
    if CLEARS:
        _clear(gradient + index, mask)


@triton.jit
def _adamw_casting(
    copy: Value, fp8_out: Value, state: Value, transposed: Value, rows: Value, columns: Value, weight: Value,
    gradient: Value, mean: Value, square: Value, controls: Value, decay: Value, eps: Value, mean_rate: Value,
    square_rate: Value, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = square_tile(rows, columns, SIDE)
    index, divisor = row * columns + column, tl.load(controls + 1)
    if divisor > 0:
        cast = _apply_adamw(
            weight, gradient, mean, square, controls, index, mask, divisor, decay, eps, mean_rate, square_rate
        ).to(copy.dtype.element_ty)
        tl.store(copy + index, cast, mask=mask)
    else:
        cast = tl.load(copy + index, mask=mask, other=0.0)
    store_both_ways(cast, fp8_out, state, transposed, rows, columns)


@triton.jit
def _muon_momentum(
    gradient: Value, mean: Value, nesterov: Value, controls: Value, count: Value, momentum: Value, BLOCK: tl.constexpr,
    CLEARS: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    divisor = tl.load(controls + 1)
    if divisor > 0:
        clipped = tl.load(gradient + index, mask=mask, other=0.0) / divisor
        means = clipped + momentum * (_load_moment(mean, index, mask) - clipped)
        _store_moment(mean, index, mask, means, controls, 0)
        tl.store(nesterov + index, clipped + momentum * (means - clipped), mask=mask)
    if CLEARS:
        _clear(gradient + index, mask)


@triton.jit
def _apply_muon(
    weight: Value, direction: Value, controls: Value, index: Value, mask: Value, scale: Value, decay: Value
) -> Value:  # fmt: skip
    """Update some weights, and return them."""
    weights = tl.load(weight + index, mask=mask, other=0.0)
    directions = tl.load(direction + index, mask=mask, other=0.0).to(tl.float32)
    weights -= tl.load(controls) * (scale * directions + decay * weights)
    tl.store(weight + index, weights, mask=mask)
    return weights


@triton.jit
def _muon_weights(
    weight: Value, direction: Value, copy: Value, controls: Value, count: Value, scale: Value, decay: Value,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    if tl.load(controls + 1) > 0:
        weights = _apply_muon(weight, direction, controls, index, mask, scale, decay)
        if copy is not None:
            tl.store(copy + index, weights, mask=mask)


@triton.jit
def _muon_casting(
    copy: Value, fp8_out: Value, state: Value, transposed: Value, rows: Value, columns: Value, weight: Value,
    direction: Value, controls: Value, scale: Value, decay: Value, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, column, mask = square_tile(rows, columns, SIDE)
    index = row * columns + column
    if tl.load(controls + 1) > 0:
        cast = _apply_muon(weight, direction, controls, index, mask, scale, decay).to(copy.dtype.element_ty)
        tl.store(copy + index, cast, mask=mask)
    else:
        cast = tl.load(copy + index, mask=mask, other=0.0)
    store_both_ways(cast, fp8_out, state, transposed, rows, columns)


def _as_bits(state: list[Tensor]) -> list[Tensor]:
    return [tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor for tensor in state]


def count_square_sums(gradient: Tensor) -> int:
    return int(triton.cdiv(gradient.numel(), tile_rows(gradient, 1, _VALUES_PER_SUM)))


def sum_squares(gradient: Tensor, partial_sums: Tensor, only_if: Tensor | None = None) -> None:
    """Write each block's sum of squares. `only_if` is an integer flag, and 0 skips reading the gradient."""
    arguments = gradient, partial_sums, gradient.numel(), only_if
    launch(_adamw_squares, (len(partial_sums),), *arguments, BLOCK=tile_rows(gradient, 1, _VALUES_PER_SUM))


def split_around(count: int, views: Sequence[Tensor]) -> Iterator[tuple[slice, int | None]]:
    """Split a flat buffer into slices. Each comes with the index of its view, or with None if it lies between views."""
    end = 0
    for start, index in sorted((int(view.storage_offset()), index) for index, view in enumerate(views)):
        if end < start:
            yield slice(end, start), None
        end = start + views[index].numel()
        yield slice(start, end), index
    if end < count:
        yield slice(end, count), None


def _launch_update(
    kernels: tuple[object, object],
    state: list[Tensor],
    copy: Tensor | None,
    controls: Tensor,
    settings: tuple[float, ...],
    matrices: Sequence[Fp8Matrix],
    **constants: bool,
) -> None:
    """Launch the second kernel on each of the `matrices`, and the first on the rest of the flat `state`."""
    tuned = tiling_of("update", _TILINGS)
    tiling = {"BLOCK": tile_rows(state[0], 1, tuned.values), "num_warps": tuned.warps}
    for piece, index in split_around(min(tensor.numel() for tensor in state), [matrix.cast for matrix in matrices]):
        tensors, count = [tensor.view(-1)[piece] for tensor in state], piece.stop - piece.start
        if index is not None:
            launch_casting(kernels[1], *matrices[index], *tensors, controls, *settings, num_warps=_CASTING_WARPS)
        else:
            arguments = *tensors, None if copy is None else copy.view(-1)[piece], controls, count, *settings
            launch(kernels[0], (triton.cdiv(count, tiling["BLOCK"]),), *arguments, **tiling | constants)


def adamw_step(
    state: list[Tensor],
    copy: Tensor | None,
    controls: Tensor,
    decay: float,
    config: OptimizerConfig,
    clears: bool = True,
    in_fp8: Sequence[Fp8Matrix] = (),
) -> None:
    """Apply AdamW in place. `state` is the flat weights, gradient and two moments, and `copy` gets the new weights.

    `controls` holds the learning rate, the gradient's divisor, the two bias corrections and, for moments in bf16, the
    update's number. A divisor of 0 skips the update, and only clears the gradient.
    """
    assert not (clears and in_fp8), "the casting kernel clears no gradient"
    settings = decay, config.eps, 1 - config.beta1, 1 - config.beta2
    _launch_update((_adamw, _adamw_casting), _as_bits(state), copy, controls, settings, in_fp8, CLEARS=clears)


def muon_step(
    state: list[Tensor],
    copy: Tensor | None,
    controls: Tensor,
    group: FlatGroup,
    config: OptimizerConfig,
    by_symmetry: bool,
    clears: bool,
    in_fp8: Sequence[Fp8Matrix] = (),
) -> None:
    """Apply Muon in place to matrices of one shape. `state` is their flat weights, gradient and momentum."""
    (weight, gradient, mean), dtype = _as_bits(state), (state[0] if copy is None else copy).dtype
    tuned = tiling_of("update", _TILINGS)
    count, block = weight.numel(), tile_rows(weight, 1, tuned.values)
    grid, tiling = (triton.cdiv(count, block),), {"BLOCK": block, "num_warps": tuned.warps}
    # Until it is normalised, a gradient is too small for fp16.
    nesterov = torch.empty_like(weight, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    launch(_muon_momentum, grid, gradient, mean, nesterov, controls, count, config.momentum, CLEARS=clears, **tiling)
    matrices = group.stacked(nesterov)
    directions = orthogonalize(matrices) if by_symmetry and dtype.itemsize == 2 else orthogonalized(matrices, dtype)
    if directions.stride() != matrices.stride():  # the matrices have gaps between them
        matrices.copy_(directions)
        directions = nesterov
    settings = muon_scale(matrices.shape), config.weight_decay
    _launch_update((_muon_weights, _muon_casting), [weight, directions], copy, controls, settings, in_fp8)
