"""An opaque model on PyTorch's kernels. It names no operations, and has no cache."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.hardware.device import DTYPES, is_out_of_memory
from tenfold.backends.interface import Backend as Backend
from tenfold.backends.interface import Decoder, Evaluator, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.opaque.compiling import _any_weights, lowered, measured_token_bytes, survey, waits_for_host
from tenfold.backends.opaque.running import OpaqueTrainer, RecomputingDecoder
from tenfold.backends.pytorch.evaluator import TorchEvaluator
from tenfold.backends.pytorch.trainer import StepStyle
from tenfold.backends.registry import backend_info
from tenfold.errors import UnsupportedError, UserError, require
from tenfold.model.own.config import OpaqueConfig as OpaqueConfig
from tenfold.model.weights import Weights, build_model


def opaque_activation_bytes(config: Any, precision: str, checkpointing: bool) -> int:
    facts = config.facts
    kept = facts.token_bytes * (0.75 if DTYPES.get(precision, torch.bfloat16).itemsize == 2 else 1)
    block = kept / facts.layers
    return int((4 * facts.width * facts.layers + block if checkpointing else kept) + max(16 * config.vocab_size, block))


class OpaqueBackend:
    """`naive` runs the model as it is written, `eager` adds 16 bits and fused AdamW, and `compile` adds Inductor."""

    quantized = False
    loss_bytes_per_logit = 12  # beside the logits: their fp32 log-softmax, and the gradients of both

    def __init__(self, base: Any, fuse: bool | None) -> None:
        """With `fuse` unset, it swaps the attention that it can, until a gate refuses that."""
        is_baseline = backend_info(base.name).is_baseline
        if getattr(base, "attention", "auto") != "auto" and not is_baseline:
            raise UnsupportedError("backend.attention is for our model. Unset it; own.fuse_attention=true swaps yours.")
        self.base, self.name, self.device, self.precision = base, base.name, base.device, base.precision
        self.fuse = False if is_baseline else fuse
        self.style: StepStyle = getattr(base, "style", StepStyle())
        self.autocast = self.precision
        self._waits: bool | None = None
        self._has_fused = False
        self._token_bytes: dict[object, int] = {}

    def _fuses(self, config: Any) -> bool:
        if self.fuse is None:
            try:
                self._has_fused = bool(config.unfused_at) and survey(config).fusable > 0
            except UserError:  # Dynamo cannot trace it, and the provider says that it runs as it is written
                self.fuse = False
        return self._has_fused if self.fuse is None else self.fuse

    def give_up_fusing(self) -> bool:
        """Whether that was its own choice, so that another try may pass."""
        was_open, self.fuse = self.fuse is None and self._has_fused, self.fuse or False
        return was_open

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
        if not self._fuses(config):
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
            self._waits = waits_for_host(_any_weights(config, self.device.torch), self.device.torch)
        return self.style.captured and not self._waits

    def activation_bytes(self, config: Any, checkpointing: bool) -> int:
        """Measured on a GPU, before Inductor, which only keeps less."""
        estimate = opaque_activation_bytes(config, self.precision, checkpointing)
        if not self.device.is_gpu or checkpointing:
            return estimate
        if (key := (config, self._fuses(config))) not in self._token_bytes:
            try:
                kept = measured_token_bytes(
                    self._lowered(_any_weights(config, self.device.torch), False), self.device, self.autocast
                )
                self._token_bytes[key] = (
                    int(kept * (1 + 1 / config.layers)) + self.loss_bytes_per_logit * config.vocab_size
                )
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._token_bytes[key] = estimate  # two rows are too many
            self.device.release()
        return self._token_bytes[key]

    def _lowered(self, model: Any, inductor: bool) -> Any:
        if not (fuse := self._fuses(model.config)) and not inductor:
            return model
        return model.lowered(partial(lowered, inductor=inductor, fuse=fuse, on_gpu=self.device.is_gpu))

    def _model(self, config: Any, weights: Weights) -> Any:
        return self._lowered(build_model(config, weights, self.device.torch), self.style.compiled)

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
