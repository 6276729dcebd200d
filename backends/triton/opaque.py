"""An opaque model on backend=triton. It gets the fused loss, the fused update and CUDA graphs.

Inductor compiles the rest. The fused norms and activations, FP8 and the decoding kernels need the structure of the
built-in transformer.
"""

from dataclasses import replace
from typing import Any

import torch

from tenfold.backends.interface import Backend, Parallelism, Shape, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.opaque import OpaqueBackend
from tenfold.backends.opaque.trainer import OpaqueTorchTrainer
from tenfold.backends.pytorch.trainer import StepStyle
from tenfold.errors import UnsupportedError


class _Trainer(OpaqueTorchTrainer):
    """The gradients have fixed addresses, and the update clears them as it reads them."""

    def _start(self) -> None:
        self._accumulate(self.largest)

    def _accumulate(self, shape: Shape) -> None:
        from tenfold.backends.triton.kernels.loss import cross_entropy

        inputs, targets = self.buffers[shape]
        with torch.enable_grad(), self.device.autocast(self.precision):
            logits = self.model(inputs)
        gradient = logits.detach().clone(memory_format=torch.contiguous_format)  # the model may have kept its output
        self.loss_sum.add_(
            cross_entropy(gradient.flatten(0, 1), targets.flatten(), logits.size(-1), self.loss_weight).sum()
        )
        logits.backward(gradient)

    def _drop_gradients(self) -> None:
        """Do nothing, since the update has cleared the gradients."""

    _clear_gradients = _drop_gradients


class TritonOpaqueBackend(OpaqueBackend):
    loss_bytes_per_logit = 4

    base: Any

    def __init__(self, base: Any, fuse_attention: bool | None) -> None:
        style = StepStyle(captured=base.captured, compiled=base.device.is_gpu)
        super().__init__(base, style, fuse_attention, base.options.attention)
        self.interpreted, self.autocast = base.interpreted, base.base

    def on_ranks(self, parallelism: Parallelism) -> Backend:
        raise UnsupportedError("backend=triton trains an opaque model in one process. Use backend=compile.")

    def check(self, work: Work) -> None:
        if self.precision == "fp8" or self.base.quantized:
            raise UnsupportedError(
                "FP8 and int8 need the built-in transformer. For an opaque model, unset precision and backend.int8."
            )
        if 16 in (self.base.options.stream_bits, self.base.options.moment_bits) or self.base.options.recompute:
            raise UnsupportedError("For an opaque model, unset backend.stream_bits, moment_bits and recompute.")
        if self.base.options.fused_mlp == "always":
            raise UnsupportedError("For an opaque model, unset backend.fused_mlp.")
        super().check(work)

    def _describe_update(self) -> str:
        return "loss and AdamW in Triton's interpreter" if self.interpreted else "loss and AdamW in Triton"

    def trainer(self, config: Any, state: TrainState, spec: TrainerSpec) -> Trainer:
        from tenfold.backends.triton.optimizer import FlatOptimizer

        model = self.training_model(config, state, spec, self.device.torch)
        style = replace(self.style, captured=self._captures(config))
        optimizer = FlatOptimizer(config, state, spec.optimizer, torch.float32, self.device.torch, None)
        for name, parameter in model.named_parameters():
            parameter.data, parameter.grad = optimizer.weights[name], optimizer.gradients[name]
        return _Trainer(model, state, spec, self.device, self.autocast, style, optimizer)
