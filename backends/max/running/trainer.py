"""The optimiser step as a sequence of MAX programs. torch only holds the memory."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState, _load, count_targets
from tenfold.backends.max.running.runtime import Runtime
from tenfold.backends.max.traces import layout
from tenfold.backends.optim.flat import FlatBuffers
from tenfold.backends.optim.plan import plan_updates
from tenfold.backends.optim.step_loop import StepLoop
from tenfold.backends.optim.update import MOMENTS, muon_scale
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import channel_keys
from tenfold.model.operations import IGNORE
from tenfold.model.own.config import AnyConfig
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
        self.plain = "plain_" * config.has_dropout

    def _padded(self, tensor: Tensor, value: int = 0) -> Tensor:
        """To a length that the programs take."""
        return tensor

    def _logits(self, tokens: Buffer) -> Buffer:
        x, *placement = self.run(f"{self.plain}embed", *self.weights.embedding, tokens)
        for weights in self.weights.blocks:
            x = self.run(f"{self.plain}block", *weights, x, *placement)[0]
        return self.run("logits", *self.weights.head, x)[0]

    def evaluate(self, batches: Sequence[Batch]) -> float:
        sent = ((self.run.send(self._padded(x)), self.run.send(self._padded(y, IGNORE))) for x, y in batches)
        losses = [self.run("loss", self._logits(tokens), targets)[0] for tokens, targets in sent]
        return _total(self.run, losses) / max(1, count_targets(batches))

    def logits(self, inputs: Tensor) -> Tensor:
        logits = self.run.read(self._logits(self.run.send(inputs)))
        return logits.to("cpu", torch.float32, copy=True).unflatten(0, inputs.shape)


class FlatState(StepLoop):
    """The step loop on MAX's buffers, around a subclass's model. torch's own would be written on another stream."""

    _padded: Callable[..., Tensor]
    _logits: Callable[[Buffer], Buffer]

    def __init__(
        self, run: Runtime, config: AnyConfig, state: TrainState, spec: TrainerSpec, muon: Runtime | None = None
    ) -> None:
        check_weights(config, state.weights)
        StepLoop.__init__(self, state, spec, torch.device("cpu"), precision="")  # which scales no loss
        self.run, self.muon, plan = run, muon, plan_updates(config, spec.optimizer)
        self.flat = FlatBuffers(plan, run.torch, rows={})
        _load(self.flat.weights, self.flat.moments, state)
        self.adamw = {decay: run.share(group) for decay, group in self.flat.adamw.items()}
        self.flat_gradients = run.share(group[1] for group in self.flat.groups)
        self.matrices: dict[torch.Size, list[Buffers]] = {}
        for name in (name for stack in plan.muon_stacks for name in stack):
            own = (self.flat.padded[kind][name] for kind in ("weight", "gradient", MOMENTS[0]))
            self.matrices.setdefault(plan.slots[name].shape, []).append(run.share(own))
        self.fixed: dict[object, Buffer] = {}
        self.in_flight: Buffers = []  # what is being copied to the device
        self.losses: Buffers = []
        self.squares = self.no_squares = run.send(torch.zeros(1))

    def _fill(self, key: object, values: Tensor) -> None:
        # On a CPU, MAX may start a program before a copy that was queued for it, and there is nothing to capture.
        if key not in self.fixed or self.run.torch.type == "cpu":
            self.fixed[key] = self.run.send(values)
            return
        self.in_flight.append(Buffer.from_dlpack(values.contiguous().clone()))
        self.fixed[key].inplace_copy_from(self.in_flight[-1])

    def _send_controls(self, lr: float, scale: float, loss_weight: float) -> None:
        config, clip = self.spec.optimizer, self.spec.optimizer.clip or math.inf
        self._fill("loss weight", torch.tensor([float(loss_weight)]))
        for decay in self.adamw:
            self._fill(decay, torch.tensor([lr, self.updates + 1, config.beta1, config.beta2, config.eps, decay, clip]))
        for shape in self.matrices:
            self._fill(shape, torch.tensor([lr, config.momentum, muon_scale(shape), config.weight_decay, clip]))

    def _send_batch(self, batch: Batch) -> None:
        self._fill(("tokens", batch.shape), self._padded(batch.inputs))
        self._fill(("targets", batch.shape), self._padded(batch.targets, IGNORE))

    def _clear_loss(self) -> None:
        self.losses = []

    def _read(self) -> list[float]:
        results = [_total(self.run, self.losses), math.sqrt(float(self.run.read(self.squares)))]
        self.in_flight = []
        return results

    def _claim_memory(self) -> None:
        """Reach the peak now, while running out still costs nothing."""
        if self.run.torch.type != "cpu":
            self._rehearse()

    def _rehearse(self) -> None:
        self._send_controls(0.0, 1.0, 0.0)
        self._run([self._empty()], [self.start])
        self._clear()

    def _clear(self) -> None:
        for gradient in self.flat_gradients:
            self.run("clear", gradient)

    def _score(self, shape: Shape) -> None:
        self.losses += self.run("loss", self._logits(self.fixed["tokens", shape]), self.fixed["targets", shape])

    def _update(self) -> None:
        self.squares = self.no_squares
        for gradient in self.flat_gradients:
            (self.squares,) = self.run("add_squares", gradient, self.squares)
        for decay, state in self.adamw.items():
            self.run("update", self.squares, self.fixed[decay], *state)
        for shape, states in self.matrices.items():
            assert self.muon is not None
            for state in states:
                self.muon("tall" if shape[0] > shape[1] else "wide", self.squares, self.fixed[shape], *state)
        self._clear()

    def _tensors(self) -> tuple[Weights, Weights]:
        self.run.hand_over()
        return self.flat.weights, self.flat.moments


class MaxTrainer(FlatState, MaxEvaluator):
    def __init__(
        self, run: Runtime, config: ModelConfig, state: TrainState, spec: TrainerSpec, muon: Runtime | None = None
    ) -> None:
        FlatState.__init__(self, run, config, state, spec, muon)
        MaxEvaluator.__init__(self, run, config, self.flat.weights)
        self.gradients = split_by_program(config, run, self.flat.gradients, config.tied_embeddings)
        self.layers = config.layers
        self.channels = run.share(channel_keys(config, run.torch)) if config.has_dropout else []
        self._claim_memory()

    def _send_batch(self, batch: Batch) -> None:
        super()._send_batch(batch)
        if self.channels:
            self._fill(("keys", batch.shape), self._token_keys(batch))

    def _accumulate(self, shape: Shape) -> None:
        run, weights, sums = self.run, self.weights, self.gradients
        tokens, targets, scale = self.fixed["tokens", shape], self.fixed["targets", shape], self.fixed["loss weight"]
        first, *keys = [[self.fixed["keys", shape], own] for own in self.channels] or [[]] * (1 + self.layers)
        x, *placement = run("embed", *weights.embedding, tokens, *first)
        waiting = []
        for block, block_keys in zip(weights.blocks, keys, strict=True):
            given = [x, *placement, *block_keys]
            x, *kept = run("block", *block, *given)
            waiting.append((given, [] if self.spec.activation_checkpointing else kept))
        (logits,) = run("logits", *weights.head, x)
        self.losses += run("loss", logits, targets)
        (dx,) = run("head_backward", *weights.head, x, targets, logits, scale, *sums.head)
        del logits
        for block, block_sums in zip(reversed(weights.blocks), reversed(sums.blocks), strict=True):
            given, kept = waiting.pop()
            kept = kept or run("block", *block, *given)[1:]
            (dx,) = run("block_backward", *block, *given, *kept, dx, *block_sums)
        run("embed_backward", tokens, *first, dx, *sums.embedding)
