"""The training step around MAX's programs: the flat buffers, the inputs that the host sends, and the update."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.hardware.capture import Program
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState, load_state
from tenfold.backends.max.running.replay import Replay
from tenfold.backends.max.running.runtime import Runtime
from tenfold.backends.optim.flat import FlatBuffers
from tenfold.backends.optim.plan import plan_updates
from tenfold.backends.optim.programs import StepPrograms
from tenfold.backends.optim.step_loop import StepLoop
from tenfold.backends.optim.update import muon_scale
from tenfold.model.operations import IGNORE
from tenfold.model.user.config import AnyConfig
from tenfold.model.weights import Weights, check_weights

_WARM_UP_LENGTH = 64


def _zeros(shape: Shape) -> Batch:
    return Batch(*torch.zeros(2, *shape, dtype=torch.long))


class FlatState(StepLoop):
    """The optimiser's state and step. A subclass adds the model.

    Every tensor that outlives a program is in torch's memory, and the host writes to it on torch's stream. The update
    is two programs. The loss and the norm are read after the first, so the host queues the next step during the second.
    """

    _pieces: Callable[..., Sequence[Tensor]]
    _add_loss: Callable[[Buffer, Buffer, Buffer], None]

    def __init__(
        self,
        run: Runtime,
        config: AnyConfig,
        state: TrainState,
        spec: TrainerSpec,
        muon: Runtime | None = None,
        rows: dict[str, int] | None = None,
        cast: torch.dtype | None = None,
        capture: bool = False,
    ) -> None:
        """`rows` and `cast` are passed on to `FlatBuffers`."""
        check_weights(config, state.weights)
        self.run, self.muon, self.captures, self.suffix = run, muon, capture, "_cast" if cast else ""
        StepLoop.__init__(self, state, spec, torch.device("cpu"), "", config.vocab_size)  # no loss scaling
        plan = plan_updates(config, spec.optimizer)
        self.flat = FlatBuffers(plan, run.torch, rows or {}, cast)
        self.frozen_gradients = [self.flat.gradients[name] for name in plan.frozen]
        load_state(self.flat.weights, self.flat.moments, state)
        for group in self.flat.groups if cast else ():
            group[-1].copy_(group[0])
        self.adamw = {decay: run.share(group) for decay, group in self.flat.adamw.items()}
        self.flat_gradients = run.share(group[1] for group in self.flat.groups)
        self.muon_calls = list(self._muon_calls(muon)) if muon else []
        # The inputs that keep their addresses from step to step, as torch and as MAX see them.
        self.fixed_tensors: dict[object, Tensor] = {}
        self.fixed_inputs: dict[object, Buffer] = {}
        self.piece_counts: dict[Shape, int] = {}  # how many pieces a micro-batch of each shape is cut into
        for name in ("loss", "squares"):
            self._fill(name, torch.zeros(1))

    def _muon_calls(self, muon: Runtime) -> Iterator[tuple[str, torch.Size, list[Buffer]]]:
        """Yield each call of Muon: its program, the shape of its matrices, and its buffers."""
        for group, buffers in self.flat.muon.items():
            shape = group.stacked(buffers[0]).shape
            if "muon" in muon.programs:  # the fused kernel knows of the gaps between the matrices
                stacks = (flat.view(-1)[: shape.numel()].view(shape) for flat in buffers)
                yield f"muon{self.suffix}", shape[1:], muon.share(stacks)
            else:
                for matrix in zip(*map(group.stacked, buffers), strict=True):
                    yield "tall" if shape[1] > shape[2] else "wide", shape[1:], muon.share(matrix)

    def _make_programs(self) -> StepPrograms:
        def prepare(program: Program) -> Program:
            return Replay(self.run, program) if self.captures else partial(self.run.joined, program)

        starts = {shape: partial(self._start_with, shape) for shape in self.buffers if shape != self.largest}
        return replace(super()._make_programs(), finish_update=self._apply_gradients, smaller_starts=starts).map(
            prepare
        )

    def _start(self) -> None:
        self._start_with(self.largest)

    def _start_with(self, shape: Shape) -> None:
        if gradients := self._gradients_to_clear():
            torch._foreach_zero_(gradients)
        self.run.joined(partial(self._accumulate_first, shape))  # which makes MAX's stream wait for those zeros

    def _gradients_to_clear(self) -> list[Tensor]:
        """Return the gradients that `_accumulate_first` adds to."""
        return [group[1] for group in self.flat.groups]

    def _accumulate_first(self, shape: Shape) -> None:
        self._accumulate(shape)

    def _fill(self, key: object, values: Tensor) -> None:
        if key not in self.fixed_tensors:
            self.fixed_tensors[key] = torch.empty_like(
                values, device=self.run.torch, memory_format=torch.contiguous_format
            )
            (self.fixed_inputs[key],) = self.run.share([self.fixed_tensors[key]])
        self._send(values, self.fixed_tensors[key])

    def _send_controls(self, lr: float, scale: float, loss_weight: float) -> None:
        config, clip, update = self.spec.optimizer, self.spec.optimizer.clip or math.inf, self.updates + 1
        betas = config.beta1, config.beta2
        corrections = [1 / (1 - beta**update) for beta in betas]
        complements = [1 - beta for beta in betas]
        self._fill("loss weight", torch.tensor([float(loss_weight)]))
        for decay in self.adamw:
            self._fill(decay, torch.tensor([lr, decay, clip, *betas, config.eps, update, *corrections, *complements]))
        for shape in {shape for _, shape, _ in self.muon_calls}:
            controls = [lr, config.weight_decay, clip, config.momentum, muon_scale(shape), 1 - config.momentum]
            self._fill(shape, torch.tensor(controls))
        self.fixed_tensors["squares"].zero_()

    def _send_pieces(self, name: str, tensor: Tensor, padding: int = 0) -> None:
        shape, pieces = Shape(*tensor.shape), self._pieces(tensor, padding)
        self.piece_counts[shape] = len(pieces)
        for number, piece in enumerate(pieces):
            self._fill((name, shape, number), piece)

    def _send_batch(self, batch: Batch) -> None:
        self._send_pieces("tokens", batch.inputs)
        self._send_pieces("targets", batch.targets, IGNORE)

    def _batch(self, shape: Shape, *more: str) -> list[list[Buffer]]:
        names = "tokens", "targets", *more
        return [
            [self.fixed_inputs[name, shape, number] for name in names] for number in range(self.piece_counts[shape])
        ]

    def _clear_loss(self) -> None:
        self.fixed_tensors["loss"].zero_()

    def _results_on_device(self) -> Tensor:
        return torch.cat([self.fixed_tensors["loss"], self.fixed_tensors["squares"]])

    def _read(self) -> list[float]:
        loss, squares = super()._read()
        return [loss, math.sqrt(squares)]

    def _reserve_memory(self) -> None:
        """Reach the peak of memory now, while running out still costs nothing."""
        if self.run.torch.type != "cpu" or self.captures:
            self._warm_up()

    def _warm_up(self) -> None:
        """Take a step that changes nothing, because its gradient is not finite."""
        self._send_controls(0.0, 1.0, math.nan)
        if self.captures:  # one short row, launched directly, sets up BLAS before the first capture
            short = Shape(1, min(self.largest.length, _WARM_UP_LENGTH))
            self._run([_zeros(short)], [partial(self.run.joined, partial(self._accumulate, short))])
        self._run([_zeros(self.largest)], [self.programs.start])
        self._run_update()
        self._read()

    def _score(self, shape: Shape) -> None:
        for tokens, targets in self._batch(shape):
            self._add_loss(tokens, targets, self.fixed_inputs["loss"])

    def _update(self) -> None:
        if self.frozen_gradients:
            torch._foreach_zero_(self.frozen_gradients)
        self.run.joined(self._add_squares)  # which makes MAX's stream wait for those zeros

    def _add_squares(self) -> None:
        for gradient in self.flat_gradients:
            self.run("add_squares", self.fixed_inputs["squares"], gradient)

    def _apply_gradients(self) -> None:
        squares = self.fixed_inputs["squares"]
        for decay, state in self.adamw.items():
            self.run(f"update{self.suffix}", *state, self.fixed_inputs[decay], squares)
        for name, shape, state in self.muon_calls:
            assert self.muon is not None
            self.muon(name, *state, self.fixed_inputs[shape], squares)

    def _tensors(self) -> tuple[Weights, Weights]:
        return self.flat.weights, self.flat.moments
