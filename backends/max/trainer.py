"""The optimiser step as a sequence of MAX programs. torch only holds the memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.flat import groups_by_decay
from tenfold.backends.interface import Batch, StepResult, TrainerSpec, TrainState, count_targets
from tenfold.backends.max import layout
from tenfold.backends.max.runtime import Runtime
from tenfold.backends.update import MOMENTS
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, check_weights

Buffers = list[Buffer]


class _Parts(NamedTuple):
    """One buffer for each parameter, as the programs take them."""

    embedding: Buffers
    blocks: list[Buffers]
    head: Buffers


def split_by_program(config: ModelConfig, runtime: Runtime, tensors: Weights, tied: bool) -> _Parts:
    def shared(names: list[str]) -> Buffers:
        return runtime.share(tensors[name] for name in names)

    blocks = [shared(layout.block_names(config, layer)) for layer in range(config.layers)]
    return _Parts(shared(layout.embedding_names(config)), blocks, shared(layout.head_names(config, tied)))


def _total(run: Runtime, losses: Buffers) -> float:
    return math.fsum(float(run.read(loss)) for loss in losses)


class MaxEvaluator:
    def __init__(self, run: Runtime, config: ModelConfig, weights: Weights) -> None:
        """`weights` are on the device already, and are shared."""
        self.run, self.weights = run, split_by_program(config, run, weights, config.tied_embeddings)

    def _logits(self, inputs: Tensor) -> Buffer:
        x, *placement = self.run("embed", *self.weights.embedding, self.run.send(inputs))
        for weights in self.weights.blocks:
            x = self.run("block", *weights, x, *placement)[0]
        return self.run("logits", *self.weights.head, x)[0]

    def evaluate(self, batches: Sequence[Batch]) -> float:
        losses = [self.run("loss", self._logits(inputs), self.run.send(targets))[0] for inputs, targets in batches]
        return _total(self.run, losses) / max(1, count_targets(batches))

    def logits(self, inputs: Tensor) -> Tensor:
        return self.run.read(self._logits(inputs)).to("cpu", torch.float32, copy=True).unflatten(0, inputs.shape)


class FlatState:
    """Weights, gradients and moments in flat buffers, and the step around a subclass's `_accumulate`."""

    def __init__(self, run: Runtime, config: ModelConfig, state: TrainState, spec: TrainerSpec) -> None:
        check_weights(config, state.weights)
        self.run, self.spec, self.updates, self.carried = (
            run,
            spec,
            state.updates,
            (state.loss_scale, state.updates_at_scale),
        )
        self.flat: dict[float, Buffers] = {}  # weights, gradients and both moments
        self.views: dict[str, dict[str, Tensor]] = {kind: {} for kind in ("weight", "gradient", *MOMENTS)}
        for decay, group in groups_by_decay(state.weights, spec.optimizer).items():
            tensors = [torch.zeros(group.shape, device=run.torch) for _ in self.views]
            for views, flat in zip(self.views.values(), tensors, strict=True):
                views |= group.views(flat)
            self.flat[decay] = run.share(tensors)
        for name, weight in state.weights.items():
            self.views["weight"][name].copy_(weight)
            for moment in MOMENTS if state.moments else ():
                self.views[moment][name].copy_(state.moments[f"{moment}/{name}"])

    def _accumulate(self, batch: Batch, scale: Buffer, number: int = 0) -> Buffer:
        """Adds the gradient of the step's micro-batch with this number, and gives its summed loss."""
        raise NotImplementedError

    def _claim_memory(self) -> None:
        """Reach the peak now, while running out still costs nothing."""
        if self.run.torch.type != "cpu":
            tokens = torch.zeros(max(self.spec.shapes, key=math.prod), dtype=torch.long)
            self._accumulate(Batch(tokens, tokens), self.run.send(torch.zeros(1)))
            self._clear()

    def _clear(self) -> None:
        for _, gradient, *_moments in self.flat.values():
            self.run("clear", gradient)

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        run, config, targets = self.run, self.spec.optimizer, max(1, count_targets(batches))
        scale = run.send(torch.tensor([1 / targets]))
        losses = [self._accumulate(batch, scale, number) for number, batch in enumerate(batches)]
        squares = run.send(torch.zeros(1))
        for _, gradient, *_moments in self.flat.values():
            (squares,) = run("add_squares", gradient, squares)
        norm = math.sqrt(float(run.read(squares)))
        if math.isfinite(norm):
            self.updates += 1
            for decay, state in self.flat.items():
                controls = [lr, self.updates, config.beta1, config.beta2, config.eps, decay, config.clip or math.inf]
                run("update", squares, run.send(torch.tensor(controls)), *state)
        self._clear()
        return StepResult(_total(self.run, losses) / targets, norm)

    def state(self) -> TrainState:
        self.run.hand_over()
        weights = {name: view.to("cpu", copy=True) for name, view in self.views["weight"].items()}
        moments = {f"{m}/{name}": view.to("cpu", copy=True) for m in MOMENTS for name, view in self.views[m].items()}
        return TrainState(weights, moments, self.updates, *self.carried)


class MaxTrainer(FlatState, MaxEvaluator):
    def __init__(self, run: Runtime, config: ModelConfig, state: TrainState, spec: TrainerSpec) -> None:
        FlatState.__init__(self, run, config, state, spec)
        MaxEvaluator.__init__(self, run, config, self.views["weight"])
        self.gradients = split_by_program(config, run, self.views["gradient"], config.tied_embeddings)
        self._claim_memory()

    def _accumulate(self, batch: Batch, scale: Buffer, number: int = 0) -> Buffer:
        run, weights, sums = self.run, self.weights, self.gradients
        tokens, targets = map(run.send, batch)
        x, *placement = run("embed", *weights.embedding, tokens)
        waiting = []
        for block in weights.blocks:
            y, *kept = run("block", *block, x, *placement)
            waiting.append((x, [] if self.spec.activation_checkpointing else kept))
            x = y
        (logits,) = run("logits", *weights.head, x)
        (loss,) = run("loss", logits, targets)
        (dx,) = run("head_backward", *weights.head, x, targets, logits, scale, *sums.head)
        del logits
        for block, block_sums in zip(reversed(weights.blocks), reversed(sums.blocks), strict=True):
            x, kept = waiting.pop()
            kept = kept or run("block", *block, x, *placement)[1:]
            (dx,) = run("block_backward", *block, x, *placement, *kept, dx, *block_sums)
        run("embed_backward", tokens, dx, *sums.embedding)
        return loss
