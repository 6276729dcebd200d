"""The optimiser step across ranks, and its form for DDP, where each rank holds the whole state."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tenfold.backends.device import DTYPES, Device
from tenfold.backends.interface import Batch, StepResult, TrainerSpec, TrainState, count_targets
from tenfold.backends.loss_scale import LossScale
from tenfold.backends.own.running import step_seed
from tenfold.backends.ranks import Ranks, losses_explained
from tenfold.backends.torch_optimizer import TorchAdamW
from tenfold.model.operations import IGNORE


class Setting(NamedTuple):
    spec: TrainerSpec
    device: Device
    precision: str
    fused_optimizer: bool
    ranks: Ranks


class Whole(nn.Module):
    """The engines hook `forward`, so all work must enter through it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        return self.model(inputs) if targets is None else self.model.summed_loss(self.model.hidden(inputs), targets)


class ParallelTrainer:
    """Every rank must make the same calls. A subclass sets `engine` and `optimizer`."""

    engine: Any
    optimizer: TorchAdamW

    def __init__(self, model: Any, state: TrainState, setting: Setting) -> None:
        self.spec, self.device, self.precision, _, self.ranks = setting
        self.model, self.updates = model, state.updates
        self.scale = LossScale(state.loss_scale, state.updates_at_scale)
        largest = max(self.spec.shapes, key=math.prod)
        self.empty = Batch(torch.zeros(largest, dtype=torch.long), torch.full(largest, IGNORE))

    def _claim_memory(self) -> None:
        """The update skips a norm that is not finite, so the weights stay as they are."""
        with losses_explained():
            self._attempt([self.empty] * 2, 0.0, math.nan, 1)

    def _before_last(self) -> AbstractContextManager[object]:
        """Around each micro-batch but the step's last."""
        return nullcontext()

    def _update(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        return self.optimizer.update(lr, loss_scale)

    def _whole(self, name: str, part: Tensor) -> Tensor:
        """A parameter's weight or moment, from what this rank holds of it."""
        return part

    def _evened(self, batches: Sequence[Batch]) -> tuple[list[Batch], int]:
        """As many micro-batches as the busiest rank has, and all the ranks' targets."""
        missing = int(max(self.ranks.gather(len(batches)))) - len(batches)
        return [*batches, *[self.empty] * missing], max(1, int(sum(self.ranks.gather(count_targets(batches)))))

    def _run(self, *tensors: Tensor) -> Tensor:
        with self.device.autocast(self.precision):
            return self.engine(*(tensor.to(self.device.torch) for tensor in tensors))

    def _total(self, losses: list[Tensor]) -> float:
        return math.fsum(self.ranks.gather(float(sum(losses))))

    def _attempt(self, batches: Sequence[Batch], lr: float, scale: float, targets: int) -> StepResult:
        self.engine.zero_grad()
        losses = []
        for number, batch in enumerate(batches, start=1):
            with torch.enable_grad(), self._before_last() if number < len(batches) else nullcontext():
                loss = self._run(*batch)
                (loss * (scale * self.ranks.size / targets)).backward()  # both engines average over the ranks
            losses.append(loss.detach())
        place = next(iter(self.optimizer.parameters.values())).device
        norm = self._update(*torch.tensor([lr, scale], device=place))
        return StepResult(self._total(losses) / targets, float(norm))

    @losses_explained()
    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        evened, targets = self._evened(batches)
        torch.manual_seed(step_seed(self.spec.seed, self.updates * self.ranks.size + self.ranks.rank))

        def attempt(scale: float) -> StepResult:
            return self._attempt(evened, lr, scale, targets)

        result = self.scale.run(attempt) if self.precision == "fp16" else attempt(1.0)
        self.updates += math.isfinite(result.grad_norm)
        return result

    @losses_explained()
    def _score(self, *tensors: Tensor) -> Tensor:
        with torch.no_grad(), getattr(self.model, "without_dropout", nullcontext)():
            return self._run(*tensors)

    def evaluate(self, batches: Sequence[Batch]) -> float:
        evened, targets = self._evened(batches)
        return self._total([self._score(*batch) for batch in evened]) / targets

    def logits(self, inputs: Tensor) -> Tensor:
        return self._score(inputs).cpu().float()

    @losses_explained()
    def state(self) -> TrainState:
        weights, moments = (
            {
                key: self._whole(key.rpartition("/")[2], part.detach()).to("cpu", copy=True)
                for key, part in parts.items()
            }
            for parts in (self.optimizer.parameters, self.optimizer.moments)
        )
        return TrainState(weights, moments, self.updates, self.scale.value, self.scale.updates_at_value)


class ReplicatedTrainer(ParallelTrainer):
    def __init__(self, model: Any, state: TrainState, setting: Setting) -> None:
        super().__init__(model, state, setting)
        with losses_explained():
            self.engine = DistributedDataParallel(Whole(model), broadcast_buffers=False, gradient_as_bucket_view=True)
        parameters = dict(model.named_parameters())
        self.optimizer = TorchAdamW(
            parameters, state, self.spec.optimizer, setting.fused_optimizer, DTYPES[self.precision]
        )
        self._claim_memory()

    def _before_last(self) -> AbstractContextManager[object]:
        return self.engine.no_sync()
