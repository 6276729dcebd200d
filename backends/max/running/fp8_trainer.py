"""Training with FP8 matmuls: the scales around the update, and repeating a step whose scales did not fit."""

import math
from functools import partial
from itertools import chain

import torch
from max.driver import Buffer

from tenfold.backends.head import head_weight_name
from tenfold.backends.interface import Rounding, StepResult, TrainerSpec, TrainState
from tenfold.backends.max.running.evaluator import Buffers
from tenfold.backends.max.running.runtime import Runtime
from tenfold.backends.max.running.scales import Scales
from tenfold.backends.max.running.trainer import MaxTrainer
from tenfold.backends.max.traces.fp8 import ALIGNMENT, LAYERS, ROLES
from tenfold.backends.optim.fp8_rules import MOST_REPEATS
from tenfold.model.config import ModelConfig, round_up


class Fp8Trainer(MaxTrainer):
    def __init__(
        self,
        run: Runtime,
        config: ModelConfig,
        state: TrainState,
        spec: TrainerSpec,
        muon: Runtime | None,
        capture: bool,
    ) -> None:
        self.scales, self.head_name = Scales(config, run.torch), head_weight_name(config.tied_embeddings)
        super().__init__(run, config, state, spec, muon, capture)
        self.scales.forget()  # what the warm-up saw
        for _ in range(2):  # the first cast only finds each weight's amax
            self._rescale()
        self.scales.counts.zero_()

    def _reserve_memory(self) -> None:
        """First share the FP8 tensors with MAX, since the warm-up step needs them."""
        run, scales, casts = self.run, self.scales, self.flat.padded["cast"]
        parts = [slice(first, first + len(LAYERS)) for first in range(0, len(scales.layers), len(LAYERS))]
        *self.block_inputs, self.head_inputs = (
            run.share([*chain(*scales.weights[part]), scales.states[part].flatten(0, 1)]) for part in parts
        )
        sources = [*(casts[f"{layer}.weight"] for layer in scales.layers[:-1]), casts[self.head_name]]
        self.weight_casts = [
            run.share([*copies, states[ROLES.index("weight")], source])
            for copies, states, source in zip(scales.weights, scales.states, sources, strict=True)
        ]
        rows, length = (fixed or 0 for fixed in self.token_shape)
        most = max(rows * length, *map(math.prod, self.spec.shapes))
        (self.placeholder,) = run.share([torch.empty(round_up(most, ALIGNMENT), dtype=torch.uint8, device=run.torch)])
        super()._reserve_memory()

    def _further_inputs(self, layer: int, tokens: Buffer) -> Buffers:
        return [*self.block_inputs[layer], self.placeholder[: round_up(math.prod(tokens.shape), ALIGNMENT)]]

    def _update(self) -> None:
        self.fixed_tensors["squares"].masked_fill_(self.scales.check_fit(), math.nan)  # which skips the update
        super()._update()

    def _apply_gradients(self) -> None:
        super()._apply_gradients()
        self._rescale()

    def _rescale(self) -> None:
        self.scales.rescale()
        self.run.joined(partial(_cast_weights, self.run, self.weight_casts))

    def finish_step(self) -> StepResult:
        result, scales, repeats = super().finish_step(), self.scales, 0
        # Scales are not saved, so a run's first step finds them by repeating too. Some depend on others, which takes a
        # few tries.
        while math.isnan(result.grad_norm) and scales.refused:
            repeats += 1
            scales.requires_fit.fill_(repeats < MOST_REPEATS)
            self.queue_step(self.queued.batches, self.queued.lr)
            result = super().finish_step()
            scales.requires_fit.fill_(True)
        if scales.is_settled:
            self.repeated_steps += repeats > 0
        else:
            scales.settle()
        return result

    def rounding(self) -> dict[str, Rounding]:
        return self.scales.take_rounding()


def _cast_weights(run: Runtime, calls: list[Buffers]) -> None:
    for buffers in calls:
        run("cast_weight", *buffers)
