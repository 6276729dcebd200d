"""An opaque model on PyTorch's kernels. It names no operations, and offers no blocks to reuse and no cache."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.interface import Backend as Backend
from tenfold.backends.interface import Decoder, Evaluator, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.opaque.compiling import lowered, survey, waits_for_host
from tenfold.backends.opaque.running import OpaqueTrainer, RecomputingDecoder
from tenfold.backends.pytorch.evaluator import TorchEvaluator
from tenfold.backends.pytorch.trainer import StepStyle
from tenfold.backends.registry import backend_info
from tenfold.errors import UnsupportedError, require
from tenfold.model.own.config import OpaqueConfig as OpaqueConfig
from tenfold.model.weights import Weights, build_model, initial_weights


def opaque_activation_bytes(config: Any, precision: str, checkpointing: bool) -> int:
    facts = config.facts
    kept = facts.token_bytes * (0.75 if DTYPES.get(precision, torch.bfloat16).itemsize == 2 else 1)
    block = kept / facts.layers
    return int((4 * facts.width * facts.layers + block if checkpointing else kept) + max(16 * config.vocab_size, block))


class OpaqueBackend:
    """`naive` runs the model as it is written, `eager` adds 16 bits and fused AdamW, and `compile` adds Inductor."""

    quantized = False

    def __init__(self, base: Any, fuse: bool) -> None:
        is_baseline = backend_info(base.name).is_baseline
        if getattr(base, "attention", "auto") != "auto" and not is_baseline:
            raise UnsupportedError("backend.attention is for our model. Unset it; own.fuse_attention=true swaps yours.")
        self.base, self.name, self.device, self.precision = base, base.name, base.device, base.precision
        self.fuse = fuse and not is_baseline
        self.style: StepStyle = getattr(base, "style", StepStyle())
        self.autocast = self.precision
        self._waits: bool | None = None

    def check(self, work: Work) -> None:
        self.base.check(work)

    def _engine(self, config: Any) -> str:
        breaks = len(survey(config).breaks) if self.style.compiled else 0
        engine = (
            "eager PyTorch"
            if not self.style.compiled
            else f"Inductor, with {breaks} graph breaks"
            if breaks
            else "Inductor"
        )
        if not self.fuse:
            return f"{engine}, attention as it is written"
        require(
            (layers := survey(config).fusable) > 0,
            f"{config.file} has no unfused attention in a form that can be swapped. Unset own.fuse_attention.",
        )
        return f"{engine}, {layers} attention layers swapped for fused ones"

    def provider(self, config: Any, work: Work) -> str:
        if work != "train":
            return self._engine(config) + ", recomputing for each token" * (work == "decode")
        return f"{self._engine(config)}, {self._update()}" + ", captured" * self._captures(config)

    def _update(self) -> str:
        return f"{'fused' if self.style.fused_optimizer else 'default'} AdamW"

    def _captures(self, config: Any) -> bool:
        if self.style.captured and self._waits is None:
            self._waits = waits_for_host(
                build_model(config, initial_weights(config, 0), self.device.torch), self.device.torch
            )
        return self.style.captured and not self._waits

    def activation_bytes(self, config: Any, checkpointing: bool) -> int:
        return opaque_activation_bytes(config, self.precision, checkpointing)

    def _model(self, config: Any, weights: Weights) -> Any:
        model: Any = build_model(config, weights, self.device.torch)
        return model.lowered(partial(lowered, inductor=self.style.compiled, fuse=self.fuse, on_gpu=self.device.is_gpu))

    def training_model(self, config: Any, state: TrainState, spec: TrainerSpec) -> tuple[Any, StepStyle]:
        model = self._model(config, state.weights)
        if spec.activation_checkpointing:
            require(
                bool(model.blocks),
                "Your model has no list of like layers to recompute. Unset train.activation_checkpointing.",
            )
            model = model.recomputing()
        return model, replace(self.style, captured=self._captures(config))

    def trainer(self, config: Any, state: TrainState, spec: TrainerSpec) -> Trainer:
        model, style = self.training_model(config, state, spec)
        return OpaqueTrainer(model, state, spec, self.device, self.autocast, style)

    def evaluator(self, config: Any, weights: Weights) -> Evaluator:
        return TorchEvaluator(self._model(config.for_checking(), weights), self.device, self.autocast)

    def decoder(self, config: Any, weights: Weights, batch: int = 1) -> Decoder:
        model = self._model(config.for_checking(), weights)

        def logits(tokens: Tensor) -> Tensor:
            with torch.no_grad(), self.device.autocast(self.autocast):
                return model(tokens)

        return RecomputingDecoder(logits, config.context, batch, self.device.torch)
