"""Inductor, with the step captured as device graphs on a GPU.

One block is compiled and every layer reuses it, so compile time does not grow with depth.
"""

import copy
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tenfold.backends.attention import check_attention_option
from tenfold.backends.device import Device
from tenfold.backends.eager import EagerBackend, set_attention
from tenfold.backends.interface import Backend, Decoder, Work
from tenfold.backends.probes import captures
from tenfold.backends.torch_decoder import FixedShapeDecoder
from tenfold.backends.torch_trainer import StepStyle
from tenfold.errors import UnavailableError, UnsupportedError
from tenfold.model.config import ModelConfig
from tenfold.model.operations import written_out_attention
from tenfold.model.transformer import Transformer
from tenfold.model.weights import Weights

# Every model and shape in a process counts against one function's limit, and Dynamo's default is 8.
_RECOMPILE_LIMIT = 256


@dataclass(frozen=True)
class Options:
    attention: str = "auto"
    capture: bool | None = None  # unset: on a GPU whose device graphs pass their probe

    def __post_init__(self) -> None:
        check_attention_option(self.attention)


def training_options(on_gpu: bool) -> dict[str, Any]:
    """Inductor's options for a model that trains."""
    from tenfold.backends.exact_sums import ExactSums  # importing Inductor takes seconds

    return {} if on_gpu else {"post_grad_custom_post_pass": ExactSums()}


@contextmanager
def compiler_settings() -> Iterator[None]:
    """Around each call of compiled code.

    torch 2.9 leaves autocast's type out of its disk cache's key, and would run a graph made for bf16 as fp16's.
    """
    types = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    settings: Any = torch.compiler.config
    tag = f"{settings.cache_key_tag}{types or ''}"
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT), settings.patch(cache_key_tag=tag):
        yield


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`fullgraph` turns anything that would quietly run eagerly into an error."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options or None)

    def call(*arguments: Any) -> Any:
        with compiler_settings():
            return compiled(*arguments)

    return call


class CompileBackend(EagerBackend):
    loss_bytes_per_logit = 8  # the fused loss keeps no fp32 copy

    def check(self, work: Work) -> None:
        if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            raise UnavailableError(
                "torch.compile is switched off. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
            )
        if self.attention == "mojo" and self.style.captured:
            raise UnsupportedError("A device graph cannot hold the Mojo attention. Set backend.capture=false.")
        if self.device.is_gpu and importlib.util.find_spec("triton") is None:
            raise UnavailableError("backend=compile needs Triton on a GPU. Install the one made for your torch build.")
        variable, usual = ("CC", ("gcc", "clang")) if self.device.is_gpu else ("CXX", ("g++",))
        wanted = (os.environ[variable],) if os.environ.get(variable) else usual
        has_headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()
        if not (has_headers and any(map(shutil.which, wanted))):
            missing = wanted[0] if has_headers else "Python.h"
            raise UnavailableError(
                f"backend=compile builds C++ for Python, and {missing} was not found. Install it "
                f"(sudo apt install build-essential python3-dev), set {variable}, or use backend=eager."
            )

    def provider(self, config: ModelConfig, work: Work) -> str:
        engine = "Inductor, captured" if self.style.captured else "Inductor"
        if work == "decode":
            return f"{engine}, after an eager prefill"
        if work == "evaluate":
            return f"Inductor, {self.training_attention(config)} attention"
        return f"{engine}, {self.training_attention(config)} attention, fused AdamW"

    def lower_for_training(self, model: Transformer) -> Transformer:
        model = super().lower_for_training(model)
        options = training_options(self.device.is_gpu)
        for block in model.blocks:
            block.forward = _compiled(block.forward, **options)
        model.summed_loss = _compiled(model.summed_loss, **options)  # type: ignore[method-assign]
        return model

    def _lower_for_decoding(self, model: Transformer) -> Transformer:
        twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        # For one query, Inductor's own reductions beat both the attention kernels and, once tuned, BLAS.
        set_attention(twin, written_out_attention)
        for block in twin.blocks:
            block.forward = _compiled(block.forward, coordinate_descent_tuning=self.device.is_gpu)
        twin.logits = _compiled(twin.logits, coordinate_descent_tuning=self.device.is_gpu)  # type: ignore[method-assign]
        return twin

    def decoder(self, config: ModelConfig, weights: Weights, batch: int = 1) -> Decoder:
        model = self.decoding_model(config, weights)
        return FixedShapeDecoder(
            model, batch, self.device, self.precision, self._lower_for_decoding, self.style.captured
        )


def create(options: Options, device: Device, precision: str) -> Backend:
    style = StepStyle(captured=captures(options.capture, device), compiled=True)
    return CompileBackend("compile", device, precision, options.attention, style)
