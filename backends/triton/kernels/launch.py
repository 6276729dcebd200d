"""Launches a kernel, compiled on a GPU and interpreted on a CPU, and sizes its tiles."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.hardware.device import forces_portable_kernels

Value = tl.tensor  # inside a kernel: a pointer, a number or a tile; or None for a tensor that is left out
Choice = TypeVar("Choice")
WARP_VALUES = 1024  # 32 for each thread, which leaves registers for a few tiles at once


class Tiling(NamedTuple):
    """A kernel's first tiling was tuned on an H200, at the 314M model's shapes. An AMD card also times the others."""

    values: int  # the number of values in a tile
    warps: int = 4
    tiles: int = 1  # how many tiles a block loops over
    stages: int = 1  # how many of those are loading at once


chosen_tilings: dict[str, int] = {}  # the index of each kernel's fastest tiling on this card, set by `tuning.py`


def tiling_of(kernel: str, candidates: Sequence[Choice]) -> Choice:
    """Return the candidate that was timed fastest on this card, or the first if none was timed."""
    return candidates[chosen_tilings.get(kernel, 0) % len(candidates)]


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if arguments[0].is_cuda:
        kernel[grid](*arguments, **constants)
    else:
        from tenfold.backends.triton.kernels.interpreter import interpret

        interpret(kernel, grid, *arguments, **constants)


def is_interpreted(tensor: Tensor) -> bool:
    return not tensor.is_cuda


@functools.cache
def amd_card() -> str:
    """Return the architecture of an AMD card, such as gfx1201, or an empty string for any other device.

    AMD's cards have fewer registers and less shared memory, so their tiles are smaller.
    """
    if forces_portable_kernels() and not torch.version.hip:
        return "gfx1201"
    return torch.cuda.get_device_properties().gcnArchName if torch.version.hip and torch.cuda.is_available() else ""


@functools.cache
def overlaps_launches() -> bool:
    """Return whether a kernel can start while the one before it still runs, as on NVIDIA from Hopper on."""
    return torch.cuda.is_available() and not amd_card() and torch.cuda.get_device_capability() >= (9, 0)


def tile_rows(like: Tensor, columns: int, values: int) -> int:
    """Return the rows in a tile of about `values`. The interpreter's cost is per operation, so its tiles are large."""
    return max(1, (2**14 if is_interpreted(like) else values) // triton.next_power_of_2(columns))


_typical_tokens: list[int] = []


@contextmanager
def tiled_for(tokens: int) -> Iterator[None]:
    """Tile every tensor as if it had this many tokens, so that a batch of another size compiles no further kernel."""
    _typical_tokens.append(tokens)
    try:
        yield
    finally:
        _typical_tokens.pop()


def tokens_to_tile_for(like: Tensor) -> int:
    return _typical_tokens[-1] if _typical_tokens else like.numel() // like.size(-1)


def tiles_per_block(like: Tensor, tiling: Tiling, tiles: int) -> int:
    """Return how many tiles a block loops over: fewer for a small tensor, so that its blocks still fill the card."""
    tiles = tiles * tokens_to_tile_for(like) // (like.numel() // like.size(-1))
    return 2 if is_interpreted(like) else min(tiling.tiles, triton.next_power_of_2(max(4, tiles // 256)))


def stages_for(tiling: Tiling, width: int) -> int:
    """Return the number of pipeline stages. Each takes shared memory, so AMD cards and wide rows get one."""
    return 1 if amd_card() or width > tiling.values else tiling.stages


def warps_for(values: int) -> int:
    return min(16, max(4, values // WARP_VALUES))
