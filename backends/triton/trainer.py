"""The optimiser step on our kernels, in the same captured programs as `compile`'s."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from tenfold.backends.interface import Batch, Shape, StepResult, count_targets
from tenfold.backends.torch_trainer import TorchTrainer
from tenfold.backends.triton.optimizer import FlatAdamW


class TritonTrainer(TorchTrainer):
    """Gradients have fixed places, and the update clears them as it reads them."""

    optimizer: FlatAdamW

    def _start(self) -> None:
        scales = self.optimizer.scales
        with scales.first_micro_batch() if scales else nullcontext():
            self._accumulate(self.largest)

    def _accumulate(self, shape: Shape) -> None:
        inputs, targets = self.buffers[shape]
        with torch.enable_grad():
            self.loss_sum.add_(self.model.summed_loss(self.model.hidden(inputs), targets, self.loss_weight))  # type: ignore[call-arg]

    def _drop_gradients(self) -> None:
        """The update has cleared them."""

    _clear_gradients = _drop_gradients

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        scales = self.optimizer.scales
        if scales and not scales.settled:
            # Scales are not saved: two passes that change no weight find them, since some depend on others.
            for _ in range(2):
                self._send(torch.tensor([0, math.nan, 1 / max(1, count_targets(batches))]), self.controls)
                self._run(batches[:1], [self.accumulate[batches[0].shape]])
                self.update()
            scales.settle()
        return super().step(batches, lr)
