"""Training and decoding on a user's module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.decoding.positions import AppendingDecoder
from tenfold.backends.interface import Shape
from tenfold.backends.pytorch.trainer import TorchTrainer

_SHORTEST = 32


class OpaqueTrainer(TorchTrainer):
    """Dropout is on for steps alone, and its draws follow from the seed and the step."""

    model: Any
    draws = True

    def _score(self, shape: Shape) -> None:
        with self.model.without_dropout():
            super()._score(shape)

    def logits(self, inputs: Tensor) -> Tensor:
        with self.model.without_dropout():
            return super().logits(inputs)


class RecomputingDecoder(AppendingDecoder):
    """Each token runs the whole sequence again, padded to one of a few lengths so that few are compiled."""

    def __init__(self, logits: Callable[[Tensor], Tensor], context: int, batch: int, device: torch.device) -> None:
        super().__init__(context)
        self.logits, self.lengths = logits, [0] * batch
        self.tokens = torch.zeros(batch, context, dtype=torch.long, device=device)

    def _append(self, tokens: Tensor, last: Tensor | None) -> Tensor:
        place, positions = self.tokens.device, self._positions(tokens.size(1), self.tokens.device)
        self.tokens.scatter_(1, positions, tokens.to(place))
        padded = min(self.context, max(_SHORTEST, 1 << (self.length - 1).bit_length()))
        logits = self.logits(self.tokens[:, :padded].contiguous())
        return logits[torch.arange(len(tokens)), (positions[:, -1] if last is None else last).to(logits.device)].float()
