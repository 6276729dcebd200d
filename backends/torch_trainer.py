"""The whole optimiser step on a PyTorch model, eager or compiled, launched directly or from device graphs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from tenfold.backends.capture import Program, capture
from tenfold.backends.device import DTYPES, Device
from tenfold.backends.interface import Batch, Shape, StepResult, TrainerSpec, TrainState, count_targets
from tenfold.backends.loss_scale import LossScale
from tenfold.backends.replay import _require_same, _sampled, _without_zero_matrices
from tenfold.backends.torch_optimizer import TorchAdamW
from tenfold.model.transformer import Transformer

UPDATE_SCOPE = "update"  # its name in a profile
_TRIAL_LR = 1e-4


@dataclass(frozen=True)
class StepStyle:
    fused_optimizer: bool = True
    captured: bool = False
    compiled: bool = False


class Optimizer(Protocol):
    moments: dict[str, Tensor]

    def update(self, lr: Tensor, loss_scale: Tensor) -> Tensor: ...

    def load(self, state: TrainState) -> None: ...


class TorchTrainer:
    """A step is a few programs over fixed buffers: start the gradient, add a micro-batch to it, and update.

    One graph for each, replayed as often as the step needs, serves any amount of accumulation. Everything that
    changes between steps enters through a buffer, so a graph bakes nothing in.
    """

    def __init__(
        self,
        model: Transformer,
        state: TrainState,
        spec: TrainerSpec,
        device: Device,
        precision: str,
        style: StepStyle,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.model, self.device, self.precision, self.style = model, device, precision, style
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.optimizer = optimizer or TorchAdamW(
            self.parameters, state, spec.optimizer, style.fused_optimizer, DTYPES[precision]
        )
        self.updates = state.updates
        self.scale = LossScale(state.loss_scale, state.updates_at_scale)
        self.lr, self.loss_scale, self.loss_weight = self.controls = torch.ones(3, device=device.torch)
        self.loss_sum, self.grad_norm = self.results = torch.zeros(2, device=device.torch)
        shapes = sorted(set(spec.shapes), key=lambda shape: shape.rows * shape.length, reverse=True)
        # (2, rows, length): inputs and targets, which travel to the device together.
        self.buffers = {shape: torch.zeros(2, *shape, dtype=torch.long, device=device.torch) for shape in shapes}
        self.largest = shapes[0]
        # `_start` comes first: its graph allocates the gradients that the others then use.
        by_shape = [partial(program, shape) for program in (self._accumulate, self._score) for shape in shapes]
        programs: list[Program] = [self._start, *by_shape, self._update]
        self._use(programs)
        self.loss_scale.fill_(math.nan)  # the update skips a norm that is not finite, so the weights stay as they are
        # Compile everything and reach the peak of memory now, while running out still costs nothing.
        if style.captured:
            self._capture(programs, state, spec.check_replay)
        elif device.is_gpu or style.compiled:
            for program in programs:
                program()
            self._forget_rehearsal()

    def _use(self, programs: list[Program]) -> None:
        self.start, *ready, self.update = programs
        self.accumulate = dict(zip(self.buffers, ready[: len(self.buffers)], strict=True))
        self.score = dict(zip(self.buffers, ready[len(self.buffers) :], strict=True))

    def _capture(self, programs: list[Program], state: TrainState, check: bool) -> None:
        """The direct step comes before the capture, since there is no room for both their activations."""
        trial, direct = _without_zero_matrices(state) if check else None, {}

        def after_rehearsal() -> None:
            self._forget_rehearsal()
            direct.update(self._trial_step(trial) if trial else {})
            self._drop_gradients()

        self._use(capture(programs, after_rehearsal))
        if trial:
            _require_same(self._trial_step(trial), direct, self.device)
            self._restore(state)

    def _trial_step(self, state: TrainState) -> dict[str, Tensor]:
        """Samples of all that a step with every graph in it gives."""
        self._restore(state)
        generator, vocab = torch.Generator().manual_seed(0), self.model.config.vocab_size
        shapes = [self.largest, *self.buffers]
        batches = [Batch(*torch.randint(vocab, (2, *shape), generator=generator)) for shape in shapes]
        found = dict(zip(("loss", "gradient's norm"), torch.tensor(self.step(batches, _TRIAL_LR)), strict=True))
        found["evaluation"] = torch.tensor(self.evaluate(batches[1:]))
        found |= {key: _sampled(moment) for key, moment in self.optimizer.moments.items()}
        return found | {f"update/{n}": _sampled(p) - _sampled(state.weights[n]) for n, p in self.parameters.items()}

    def _restore(self, state: TrainState) -> None:
        self.optimizer.load(state)
        self.updates, self.scale = state.updates, LossScale(state.loss_scale, state.updates_at_scale)

    def _forget_rehearsal(self) -> None:
        """For a trainer that learns from the values that it sees."""

    def _loss(self, shape: Shape) -> Tensor:
        inputs, targets = self.buffers[shape]
        with self.device.autocast(self.precision):
            loss = self.model.summed_loss(self.model.hidden(inputs), targets)
        self.loss_sum.add_(loss.detach())
        return loss

    def _start(self) -> None:
        """Writing the gradient spares clearing it and reading it back, which is 2% of a step at 314M parameters."""
        self.model.zero_grad()
        self._accumulate(self.largest)

    def _accumulate(self, shape: Shape) -> None:
        with torch.enable_grad():
            self._loss(shape).backward(self.loss_weight)

    def _score(self, shape: Shape) -> None:
        # With gradients on, evaluation reuses training's compiled code instead of compiling its own.
        with torch.set_grad_enabled(self.style.compiled):
            self._loss(shape)

    def _update(self) -> None:
        with torch.profiler.record_function(UPDATE_SCOPE):
            self.grad_norm.copy_(self.optimizer.update(self.lr, self.loss_scale))

    def _drop_gradients(self) -> None:
        self.model.zero_grad()

    def _clear_gradients(self) -> None:
        if self.style.captured:  # graphs add into fixed addresses
            torch._foreach_zero_([p.grad for p in self.parameters.values() if p.grad is not None])
        else:
            self.model.zero_grad()

    def _send(self, source: Tensor, buffer: Tensor) -> None:
        buffer.copy_(source.pin_memory() if self.device.is_gpu else source, non_blocking=True)

    def _run(self, batches: Sequence[Batch], programs: Sequence[Program]) -> None:
        self.loss_sum.zero_()
        for batch, program in zip(batches, programs, strict=True):
            self._send(torch.stack(batch), self.buffers[batch.shape])
            program()

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        targets = max(1, count_targets(batches))

        def attempt(scale: float) -> StepResult:
            self._send(torch.tensor([lr, scale, scale / targets]), self.controls)
            programs = [self.accumulate[batch.shape] for batch in batches]
            if batches[0].shape == self.largest:
                programs[0] = self.start
            else:
                self._clear_gradients()
            self._run(batches, programs)
            self.update()
            loss_sum, grad_norm = self.results.tolist()
            return StepResult(loss_sum / targets, grad_norm)

        result = self.scale.run(attempt) if self.precision == "fp16" else attempt(1.0)
        self.updates += math.isfinite(result.grad_norm)
        return result

    def evaluate(self, batches: Sequence[Batch]) -> float:
        self._run(batches, [self.score[batch.shape] for batch in batches])
        return float(self.loss_sum) / max(1, count_targets(batches))

    def logits(self, inputs: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.style.compiled), self.device.autocast(self.precision):
            return self.model(inputs.to(self.device.torch)).detach().cpu().float()

    def state(self) -> TrainState:
        weights, moments = (
            {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            for tensors in (self.parameters, self.optimizer.moments)
        )
        return TrainState(weights, moments, self.updates, self.scale.value, self.scale.updates_at_value)
