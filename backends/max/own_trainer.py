"""Training and decoding a user's model on its whole-model programs, which take only the full context."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.interface import Batch, TrainerSpec, TrainState
from tenfold.backends.max.runtime import Runtime
from tenfold.backends.max.trainer import FlatState, MaxEvaluator
from tenfold.backends.own.running import step_seed
from tenfold.model.operations import IGNORE
from tenfold.model.own.config import OwnConfig
from tenfold.model.weights import Weights


class OwnEvaluator(MaxEvaluator):
    def __init__(self, run: Runtime, config: OwnConfig, weights: Weights) -> None:
        self.run, self.config = run, config
        self.shared = run.share([weights[name].to(run.torch).contiguous() for name in config.facts.shapes])

    def _padded(self, tensor: Tensor, value: int = 0) -> Tensor:
        return F.pad(tensor, (0, self.config.context - tensor.size(1)), value=value)

    def _logits(self, inputs: Tensor) -> Buffer:
        return self.run("logits", *self.shared, self.run.send(self._padded(inputs)))[0]

    def evaluate(self, batches: Sequence[Batch]) -> float:
        return super().evaluate([Batch(inputs, self._padded(targets, IGNORE)) for inputs, targets in batches])

    def on_device(self, inputs: Tensor) -> Tensor:
        return self.run.read(self._logits(inputs))[:, : inputs.size(1)]

    def logits(self, inputs: Tensor) -> Tensor:
        return self.on_device(inputs).to("cpu", torch.float32, copy=True)


class OwnTrainer(FlatState, OwnEvaluator):
    def __init__(self, run: Runtime, config: OwnConfig, state: TrainState, spec: TrainerSpec) -> None:
        FlatState.__init__(self, run, config, state, spec)
        OwnEvaluator.__init__(self, run, config, self.views["weight"])
        self.sums = run.share([self.views["gradient"][name] for name in config.facts.shapes])
        self._claim_memory()

    def _accumulate(self, batch: Batch, scale: Buffer, number: int = 0) -> Buffer:
        run, seed = self.run, step_seed(self.spec.seed, self.updates) << 30 | number << 14
        tokens, targets = run.send(self._padded(batch.inputs)), run.send(self._padded(batch.targets, IGNORE))
        dropping, seeds = run.send(torch.tensor([float(self.config.dropout)])), run.send(torch.tensor([seed]))
        return run("step", *self.shared, tokens, targets, scale, dropping, seeds, *self.sums)[0]
