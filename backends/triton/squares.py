"""Sums the squares of the gradients, for their norm."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tenfold.backends.triton.kernels.optimizer import count_square_sums, split_around, sum_squares
from tenfold.model.config import round_up

# The partial sums are added in rows of this length, since PyTorch reduces one long vector in a single thread block.
_ROW = 256


def stretches_besides(flats: Iterable[Tensor], views: Sequence[Tensor]) -> list[Tensor]:
    """Return the parts of the flat buffers that none of these contiguous views of them covers."""
    stretches = []
    for flat in flats:
        inside = [view for view in views if view.untyped_storage().data_ptr() == flat.data_ptr()]
        stretches += [flat.view(-1)[piece] for piece, index in split_around(flat.numel(), inside) if index is None]
    return stretches


class GradientSquares:
    """The `early` gradients are summed as soon as they are written, while they are in the cache. `total` sums the rest.

    Every micro-batch replays the same graph, so a flag on the device says whether the gradients are complete.
    """

    def __init__(self, flats: Sequence[Tensor], early: Sequence[Tensor] = ()) -> None:
        pieces = [*early, *stretches_besides(flats, early)]
        counts = list(map(count_square_sums, pieces))
        self._sums = torch.zeros(round_up(sum(counts), _ROW), device=flats[0].device)
        pairs = list(zip(pieces, self._sums[: sum(counts)].split(counts), strict=True))
        self._early = {gradient.data_ptr(): sums for gradient, sums in pairs[: len(early)]}
        self._late = pairs[len(early) :]
        self._is_last = torch.ones((), dtype=torch.int32, device=self._sums.device)

    def begin_micro_batch(self, is_last: bool) -> None:
        if self._early:
            self._is_last.fill_(is_last)

    def after_writing(self, gradient: Tensor) -> None:
        if (sums := self._early.get(gradient.data_ptr())) is not None:
            sum_squares(gradient, sums, only_if=self._is_last)

    def total(self) -> Tensor:
        for gradient, sums in self._late:
            sum_squares(gradient, sums)
        return self._sums.view(-1, _ROW).sum(dim=1).sum()
