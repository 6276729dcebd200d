"""Training and decoding on a user's module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.appending import AppendingDecoder
from tenfold.backends.interface import Batch, Shape, StepResult, TrainerSpec, TrainState
from tenfold.backends.torch_trainer import TorchTrainer

_SHORTEST = 32


class OwnTrainer(TorchTrainer):
    """Dropout is on for steps alone, and its draws follow from the seed and the step."""

    model: Any

    def __init__(self, model: Any, state: TrainState, spec: TrainerSpec, *rest: Any) -> None:
        self.seed = spec.seed
        super().__init__(model, state, spec, *rest)

    def _score(self, shape: Shape) -> None:
        with self.model.without_dropout():
            super()._score(shape)

    def logits(self, inputs: Tensor) -> Tensor:
        with self.model.without_dropout():
            return super().logits(inputs)

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        torch.manual_seed(step_seed(self.seed, self.updates))
        return super().step(batches, lr)


def step_seed(seed: int, updates: int) -> int:
    """The CPU's generator reads only 32 bits."""
    return (seed * 2_654_435_761 + updates) % 2**32


class RecomputingDecoder(AppendingDecoder):
    """Each token runs the whole sequence again, padded to one of a few lengths so that few are compiled."""

    def __init__(self, logits: Callable[[Tensor], Tensor], context: int, batch: int, device: torch.device) -> None:
        super().__init__(context)
        self.logits = logits
        self.tokens = torch.zeros(batch, context, dtype=torch.long, device=device)

    def _append(self, tokens: Tensor) -> Tensor:
        start, stop = self._advance(tokens.size(1)), self.length
        self.tokens[:, start:stop] = tokens
        padded = min(self.context, max(_SHORTEST, 1 << (stop - 1).bit_length()))
        return self.logits(self.tokens[:, :padded].contiguous())[:, stop - 1].float()
