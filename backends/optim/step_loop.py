"""The optimiser step that every trainer runs: accumulate the gradients of each micro-batch, then update."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tenfold.backends.hardware.capture import Program, queued_read
from tenfold.backends.hardware.ranks import Ranks
from tenfold.backends.interface import Batch, Rounding, Shape, StepResult, TrainerSpec, TrainState, count_targets
from tenfold.backends.optim.batches import checked, padded
from tenfold.backends.optim.loss_scale import LossScale
from tenfold.backends.optim.programs import StepPrograms
from tenfold.model.dropout import token_keys
from tenfold.model.lazy_weights import overlaid
from tenfold.model.lora import is_adapter
from tenfold.model.operations import IGNORE


def step_seed(seed: int, updates: int) -> int:
    """Return the seed for one step. It has 32 bits, since the CPU's generator reads no more."""
    return (seed * 2_654_435_761 + updates) % 2**32


class QueuedStep(NamedTuple):
    batches: Sequence[Batch]
    targets: int  # the number of targets on all ranks
    lr: float


class StepLoop(ABC):
    """A subclass supplies a few programs over fixed buffers, which the loop runs as often as a step needs.

    Everything that changes between steps enters through a buffer, and no program reads a value back to the host. So
    each can be a CUDA graph, and the update itself must skip a step whose gradient norm is not finite.
    """

    uses_rng = False  # whether the model uses torch's random generator, which each step then seeds
    repeated_steps = 0
    queued: QueuedStep
    _queued_read: Callable[[], list[float]] | None = None

    def __init__(
        self,
        state: TrainState,
        spec: TrainerSpec,
        device: torch.device,
        precision: str,
        vocab_size: int,
        ranks: Ranks | None = None,
        with_keys: bool = False,
    ) -> None:
        self.spec, self.precision, self.vocab_size, self.ranks = spec, precision, vocab_size, ranks or Ranks()
        self._count_from(state)
        # LoRA's base never changes, so `state` returns it as it was given.
        self._base = state.weights if any(map(is_adapter, state.weights)) else None
        self.lr, self.loss_scale, self.loss_weight = self.controls = torch.ones(3, device=device)
        self.loss_sum, self.grad_norm = self.results = torch.zeros(2, device=device)
        shapes = sorted(set(spec.shapes), key=math.prod, reverse=True)
        # Each buffer is (2, rows, length), so that inputs and targets are copied to the device together.
        self.buffers = {shape: torch.zeros(2, *shape, dtype=torch.long, device=device) for shape in shapes}
        # These are the tokens' dropout keys, if the built-in transformer has dropout.
        self.keys = {shape: torch.ones(shape, dtype=torch.int32, device=device) for shape in shapes if with_keys}
        self.largest = shapes[0]
        # These describe the current micro-batch, for programs that are not captured.
        self.number, self.is_last = 0, True
        self.programs = self._make_programs()

    @abstractmethod
    def _accumulate(self, shape: Shape) -> None:
        """Add this shape's buffer's loss to `loss_sum`, and its gradients, times `loss_weight`, to the gradients."""

    @abstractmethod
    def _score(self, shape: Shape) -> None:
        """Add the loss of this shape's buffer to `loss_sum`."""

    @abstractmethod
    def _update(self) -> None:
        """Set `grad_norm` and, if that is finite, apply the gradients divided by `loss_scale`."""

    @abstractmethod
    def _tensors(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        """Return the weights that train, and the moments."""

    def _start(self) -> None:
        """Run a step's first micro-batch, which has the largest shape."""
        self._accumulate(self.largest)

    def _clear_gradients(self) -> None:  # noqa: B027
        """Clear the gradients before a first micro-batch that has no start program, unless the update does it."""

    def _make_programs(self) -> StepPrograms:
        return StepPrograms(
            start=self._start,
            accumulate={shape: partial(self._accumulate, shape) for shape in self.buffers},
            score={shape: partial(self._score, shape) for shape in self.buffers},
            update=self._update,
        )

    def _run_update(self) -> None:
        """If the update is two programs, read the results after the first, so that the next step can be queued."""
        self.programs.update()
        if self.programs.finish_update:
            self._queued_read = queued_read(self._results_on_device())
            self.programs.finish_update()

    def _count_from(self, state: TrainState) -> None:
        self.updates, self.scale = state.updates, LossScale(state.loss_scale, state.updates_at_scale)

    def _send(self, source: Tensor, buffer: Tensor) -> None:
        buffer.copy_(source.pin_memory() if buffer.is_cuda else source, non_blocking=True)

    def _send_controls(self, lr: float, scale: float, loss_weight: float) -> None:
        self._send(torch.tensor([lr, scale, loss_weight]), self.controls)

    def _send_batch(self, batch: Batch) -> None:
        self._send(torch.stack(batch), self.buffers[batch.shape])
        if self.keys:
            self._send(self._token_keys(batch), self.keys[batch.shape])

    def _token_keys(self, batch: Batch) -> Tensor:
        return token_keys(batch.inputs, self.spec.seed, self.updates)

    def _clear_loss(self) -> None:
        self.loss_sum.zero_()

    def _results_on_device(self) -> Tensor:
        return self.results

    def _read(self) -> list[float]:
        """Return `results` as numbers. This is the only time that the host waits for the device."""
        read, self._queued_read = self._queued_read or self._results_on_device().tolist, None
        return read()

    def _prepare_batches(self, batches: Sequence[Batch]) -> tuple[list[Batch], int]:
        """Return as many padded micro-batches as the busiest rank has, and the number of targets on all ranks."""
        batches = [padded(checked(batch, self.vocab_size), self.buffers) for batch in batches]
        missing = int(max(self.ranks.gather(len(batches)))) - len(batches)
        padding = [self._empty_batch() for _ in range(missing)]
        return [*batches, *padding], max(1, int(sum(self.ranks.gather(count_targets(batches)))))

    def _empty_batch(self) -> Batch:
        return Batch(torch.zeros(self.largest, dtype=torch.long), torch.full(self.largest, IGNORE))

    def _run(self, batches: Sequence[Batch], programs: Sequence[Program]) -> None:
        self._clear_loss()
        for self.number, (batch, program) in enumerate(zip(batches, programs, strict=True)):
            self.is_last = self.number == len(batches) - 1
            self._send_batch(batch)
            program()

    def _launch(self, scale: float) -> None:
        batches, targets, lr = self.queued
        self._send_controls(lr, scale, scale * self.ranks.size / targets)  # gradients are averaged over the ranks
        programs = [self.programs.accumulate[batch.shape] for batch in batches]
        if batches[0].shape == self.largest:
            programs[0] = self.programs.start
        elif batches[0].shape in self.programs.smaller_starts:
            programs[0] = self.programs.smaller_starts[batches[0].shape]
        else:
            self._clear_gradients()
        self._run(batches, programs)
        self._run_update()

    def _result(self) -> StepResult:
        loss_sum, grad_norm = self._read()
        return StepResult(sum(self.ranks.gather(loss_sum)) / self.queued.targets, grad_norm)

    def _attempt(self, scale: float) -> StepResult:
        self._launch(scale)
        return self._result()

    def queue_step(self, batches: Sequence[Batch], lr: float) -> None:
        self.queued = QueuedStep(*self._prepare_batches(batches), lr)
        if self.uses_rng:
            torch.manual_seed(step_seed(self.spec.seed, self.updates * self.ranks.size + self.ranks.rank))
        self._launch(self.scale.value if self.precision == "fp16" else 1.0)

    def finish_step(self) -> StepResult:
        result = self._result()
        if self.precision == "fp16":
            result = self.scale.adjust(result, self._attempt)
        self.updates += math.isfinite(result.grad_norm)
        return result

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        self.queue_step(batches, lr)
        return self.finish_step()

    def rounding(self) -> dict[str, Rounding]:
        return {}

    def evaluate(self, batches: Sequence[Batch]) -> float:
        batches, targets = self._prepare_batches(batches)
        self._run(batches, [self.programs.score[batch.shape] for batch in batches])
        return sum(self.ranks.gather(self._read()[0])) / targets

    def state(self) -> TrainState:
        weights, moments = (
            {
                key: self._whole(key, tensor.detach()).to("cpu", torch.float32, copy=True)
                for key, tensor in tensors.items()
            }
            for tensors in self._tensors()
        )
        whole = weights if self._base is None else overlaid(self._base, weights)
        return TrainState(whole, moments, self.updates, self.scale.value, self.scale.updates_at_value)

    def _whole(self, key: str, part: Tensor) -> Tensor:
        """Return a whole weight or moment, from the part of it that this rank holds."""
        return part
