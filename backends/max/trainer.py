"""The optimiser step as a sequence of MAX programs. torch only holds the memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.flat import FlatGroup, groups_by_decay
from tenfold.backends.interface import Batch, StepResult, TrainerSpec, TrainState, count_targets
from tenfold.backends.max import layout
from tenfold.backends.max.runtime import Runtime
from tenfold.backends.update import MOMENTS, muon_scale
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

    def __init__(
        self, run: Runtime, config: ModelConfig, state: TrainState, spec: TrainerSpec, muon: Runtime | None = None
    ) -> None:
        check_weights(config, state.weights)
        self.run, self.spec, self.updates, self.carried = (
            run,
            spec,
            state.updates,
            (state.loss_scale, state.updates_at_scale),
        )
        self.views: dict[str, dict[str, Tensor]] = {kind: {} for kind in ("weight", "gradient", *MOMENTS)}

        def buffers(group: FlatGroup, kinds: Sequence[str]) -> Buffers:
            tensors = {kind: torch.zeros(group.shape, device=run.torch) for kind in kinds}
            for kind, flat in tensors.items():
                self.views[kind] |= group.views(flat)
            return run.share(tensors.values())

        kinds, groups = list(self.views), groups_by_decay(state.weights, spec.optimizer)
        self.flat = {decay: buffers(group, kinds) for decay, group in groups.items()}
        self.flat_gradients = [gradient for _, gradient, *_moments in self.flat.values()]
        matrices = {name: weight for name, weight in state.weights.items() if spec.optimizer.takes_muon(name, weight)}
        if matrices:
            self.flat_gradients.append(buffers(FlatGroup(matrices), kinds[:3])[1])
        self.muon = muon
        self.matrices: dict[torch.Size, list[Buffers]] = {}
        for name, weight in matrices.items():
            self.matrices.setdefault(weight.shape, []).append(run.share(self.views[kind][name] for kind in kinds[:3]))
        self.moments = {
            key: self.views[key.partition("/")[0]][name]
            for key, name in spec.optimizer.moment_keys(state.weights).items()
        }
        for name, weight in state.weights.items():
            self.views["weight"][name].copy_(weight)
        for key in self.moments if state.moments else ():
            self.moments[key].copy_(state.moments[key])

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
        for gradient in self.flat_gradients:
            self.run("clear", gradient)

    def step(self, batches: Sequence[Batch], lr: float) -> StepResult:
        run, config, targets = self.run, self.spec.optimizer, max(1, count_targets(batches))
        scale = run.send(torch.tensor([1 / targets]))
        losses = [self._accumulate(batch, scale, number) for number, batch in enumerate(batches)]
        squares = run.send(torch.zeros(1))
        for gradient in self.flat_gradients:
            (squares,) = run("add_squares", gradient, squares)
        norm = math.sqrt(float(run.read(squares)))
        if math.isfinite(norm):
            self.updates += 1
            for decay, state in self.flat.items():
                controls = [lr, self.updates, config.beta1, config.beta2, config.eps, decay, config.clip or math.inf]
                run("update", squares, run.send(torch.tensor(controls)), *state)
            self._update_matrices(squares, lr)
        self._clear()
        return StepResult(_total(self.run, losses) / targets, norm)

    def _update_matrices(self, squares: Buffer, lr: float) -> None:
        config = self.spec.optimizer
        for shape, states in self.matrices.items():
            assert self.muon is not None
            controls = [lr, config.momentum, muon_scale(shape), config.weight_decay, config.clip or math.inf]
            sent = self.run.send(torch.tensor(controls))
            for state in states:
                self.muon("tall" if shape[0] > shape[1] else "wide", squares, sent, *state)

    def state(self) -> TrainState:
        self.run.hand_over()
        weights = {name: view.to("cpu", copy=True) for name, view in self.views["weight"].items()}
        moments = {key: view.to("cpu", copy=True) for key, view in self.moments.items()}
        return TrainState(weights, moments, self.updates, *self.carried)


class MaxTrainer(FlatState, MaxEvaluator):
    def __init__(
        self, run: Runtime, config: ModelConfig, state: TrainState, spec: TrainerSpec, muon: Runtime | None = None
    ) -> None:
        FlatState.__init__(self, run, config, state, spec, muon)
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
