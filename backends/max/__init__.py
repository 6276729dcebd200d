"""The model traced by PyTorch, lowered to MAX graphs, and run by MAX alone: forward, backward and update."""

import importlib.util
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tenfold.backends.device import DTYPES, Device
from tenfold.backends.interface import Backend, Decoder, Evaluator, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.max.compiled import Build, compiled_file, cpu_target, quiet_environment
from tenfold.errors import UnavailableError, UnsupportedError, require, require_choice
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, build_model

if TYPE_CHECKING:
    from tenfold.backends.max.runtime import Runtime


@dataclass(frozen=True)
class Options:
    # `graph` is MAX's own operations, and `mojo` our kernels. `auto` is `mojo` on a CPU and `graph` on a GPU.
    attention: str = "auto"
    matmul: str = "auto"
    compiled_dir: str | None = None  # unset: in the user's cache folder
    target: str | None = None  # the GPU that stage=precompile compiles for

    def __post_init__(self) -> None:
        for name in ("attention", "matmul"):
            require_choice(f"backend.{name}", getattr(self, name), ("auto", "graph", "mojo"))
        require(
            self.target is None or bool(re.fullmatch(r"sm_\d+a?|gfx[0-9a-f]+", self.target)),
            f"backend.target={self.target} is not a GPU's architecture. Name one such as sm_90a or gfx1201.",
        )


def require_installed() -> None:
    if importlib.util.find_spec("max") is None or importlib.util.find_spec("max.engine") is None:
        raise UnavailableError("backend=max needs MAX, which is not installed. Run: pip install 'max>=26.7,<26.8'")
    quiet_environment()


class MaxBackend:
    name, quantized = "max", False

    def __init__(self, options: Options, device: Device, precision: str) -> None:
        self.options, self.target = options, options.target or _target_of(device)
        self.for_gpu = device.is_gpu or options.target is not None
        self.precision = device.choose_precision("bf16" if precision == "auto" and options.target else precision)
        self.device = replace(device, outside_torch=device.is_gpu)
        mojo = ("mojo",) if self.for_gpu else ("mojo", "auto")
        self.mojo_attention, self.mojo_matmul = options.attention in mojo, options.matmul in mojo

    def _check_build(self) -> None:
        if self.precision == "fp16":
            raise UnsupportedError("backend=max has no loss scaling, and so no fp16. Use precision=bf16 or fp32.")
        if self.precision == "fp32" and self.target.startswith("sm_"):
            raise UnsupportedError("On NVIDIA, MAX's fp32 products have only TF32's precision. Use precision=bf16.")
        if self.for_gpu and (self.mojo_attention or self.mojo_matmul):
            raise UnsupportedError("The Mojo kernels run only on a CPU. Unset backend.attention and backend.matmul.")
        require_installed()

    def check(self, work: Work) -> None:
        self._check_build()
        require(
            self.target == _target_of(self.device),
            f"backend.target={self.target} is not this device. It is for stage=precompile; unset it to run here.",
        )

    def precompile(self, config: ModelConfig, work: Work) -> Path:
        self._check_build()
        folder = Path(self.options.compiled_dir).expanduser() if self.options.compiled_dir else None
        build = Build(config, work, self.precision, self.target, self.mojo_attention, self.mojo_matmul)
        return compiled_file(build, folder)

    def provider(self, config: ModelConfig, work: Work) -> str:
        place = self.target if self.for_gpu else "the CPU"
        attention, matmul = "Mojo" if self.mojo_attention else "written-out", "Mojo" if self.mojo_matmul else "MAX's"
        return f"MAX graphs on {place}, {attention} attention, {matmul} matmul"

    def activation_bytes(self, config: ModelConfig, checkpointing: bool) -> int:
        size, scores = DTYPES[self.precision].itemsize, config.heads * config.context * (not self.mojo_attention)
        block = 12 * config.width + size * (2 * config.width + config.qkv_width + config.up_width + config.hidden_width)
        block += size * scores
        kept = config.layers * 4 * config.width + block if checkpointing else config.layers * block
        return kept + max(16 * config.vocab_size, block + 16 * scores)

    def trainer(self, config: ModelConfig, state: TrainState, spec: TrainerSpec) -> Trainer:
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.trainer import MaxTrainer

        return MaxTrainer(runtime, config, state, spec)

    def evaluator(self, config: ModelConfig, weights: Weights) -> Evaluator:
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.trainer import MaxEvaluator

        return MaxEvaluator(runtime, config, build_model(config, weights, self.device.torch).state_dict())

    def decoder(self, config: ModelConfig, weights: Weights, batch: int = 1) -> Decoder:
        runtime = self._runtime(config, "decode")
        from tenfold.backends.max.decoder import MaxDecoder

        return MaxDecoder(runtime, config, weights, batch, self.precision)

    def _runtime(self, config: ModelConfig, work: Work) -> "Runtime":
        self.check(work)
        from tenfold.backends.max.runtime import Runtime

        return Runtime(self.precompile(config, work), self.device)


def _target_of(device: Device) -> str:
    if not device.is_gpu:
        return cpu_target()
    properties = torch.cuda.get_device_properties(device.torch)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}{'a' * (properties.major >= 9)}"


def create(options: Options, device: Device, precision: str) -> Backend:
    return MaxBackend(options, device, precision)
