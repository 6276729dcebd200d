"""The model traced by PyTorch, lowered to MAX graphs, and run by MAX alone: forward, backward and update."""

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from tenfold.backends.benchmarks import Case, Contender
from tenfold.backends.device import DTYPES, Device
from tenfold.backends.interface import Backend, Decoder, Evaluator, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.max.compiled import Build, compiled_file, quiet_environment
from tenfold.backends.max.contenders import builtin_entries, contender, read_users_gemm, users_entries
from tenfold.backends.max.targets import (
    require_mojo_attention,
    require_mojo_kernels,
    runs_mojo_attention,
    runs_mojo_kernels,
    target_of,
)
from tenfold.backends.own import own_activation_bytes
from tenfold.backends.own.running import RecomputingDecoder
from tenfold.errors import UnavailableError, UnsupportedError, require, require_choice
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OwnConfig
from tenfold.model.own.source import fingerprint
from tenfold.model.weights import Weights, build_model

if TYPE_CHECKING:
    from tenfold.backends.max.runtime import Runtime


@dataclass(frozen=True)
class Options:
    # `graph` is MAX's own operations, and `mojo` our kernels. `auto` is the fastest that the device can run.
    attention: str = "auto"
    matmul: str = "auto"
    compiled_dir: str | None = None  # unset: in the user's cache folder
    target: str | None = None  # the GPU that stage=precompile compiles for
    gemm: str | None = None  # a .mojo file with the user's own product, for stage=kernels
    capture: bool = True  # decoding's device graphs, on a GPU with the Mojo kernels

    def __post_init__(self) -> None:
        require_choice("backend.attention", self.attention, ("auto", "graph", "mojo"))
        require_choice("backend.matmul", self.matmul, ("auto", "graph", "mojo", "vendor"))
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
        self.options, self.target = options, options.target or target_of(device)
        self.for_gpu = device.is_gpu or options.target is not None
        if options.target and precision in ("auto", "tf32"):  # this device says nothing about that one
            self.precision = "bf16" if precision == "auto" else precision
        else:
            self.precision = device.choose_precision(precision)
        self.device = replace(device, outside_torch=device.is_gpu)
        best = "mojo" if not self.for_gpu else "vendor" if runs_mojo_kernels(self.target) else "graph"
        self.matmul = best if options.matmul == "auto" else options.matmul
        self.mojo_matmul = self.matmul != "graph"
        fits = runs_mojo_attention(self.target, self.precision, head_dim=1)
        self.mojo_attention = options.attention == "mojo" or (options.attention == "auto" and fits)

    def _fuses_attention(self, config: ModelConfig) -> bool:
        if isinstance(config, OwnConfig):
            if self.options.attention == "mojo":
                raise UnsupportedError("The Mojo attention is for our model. For your own, unset backend.attention.")
            return False
        if self.options.attention == "mojo":
            require_mojo_attention(self.target, self.precision, config.head_dim)
        return self.mojo_attention and runs_mojo_attention(self.target, self.precision, config.head_dim)

    def _captures(self, config: ModelConfig) -> bool:
        return self.options.capture and self.for_gpu and self.mojo_matmul and self._fuses_attention(config)

    def _check_build(self) -> None:
        if self.precision == "fp16":
            raise UnsupportedError("backend=max has no loss scaling, and so no fp16. Use precision=bf16 or fp32.")
        if not self._has_products():
            raise UnsupportedError(
                "MAX's fp32 products are TF32 on NVIDIA, and only there. Use that precision, or bf16."
            )
        if self.matmul == "vendor" and not self.for_gpu:
            raise UnsupportedError("backend.matmul=vendor is a GPU's BLAS. On a CPU, unset it.")
        if self.mojo_attention or self.mojo_matmul:
            require_mojo_kernels(self.target)
        require(self.options.gemm is None, "backend.gemm is for stage=kernels. Unset it here.")
        require_installed()

    def _has_products(self) -> bool:
        return self.precision != ("fp32" if self.target.startswith("sm_") else "tf32")

    def _check_target(self) -> None:
        require(
            self.target == target_of(self.device),
            f"backend.target={self.target} is not this device. It is for stage=precompile; unset it to run here.",
        )

    def check(self, work: Work) -> None:
        self._check_build()
        self._check_target()

    def _compiled(self, build: Build) -> Path:
        return compiled_file(build, Path(self.options.compiled_dir).expanduser() if self.options.compiled_dir else None)

    def precompile(self, config: ModelConfig, work: Work) -> Path:
        self._check_build()
        build = Build(config, work, self.precision, self.target, self._fuses_attention(config), self.mojo_matmul)
        if isinstance(config, OwnConfig):  # one build trains and decodes, with dropout or without
            source = str(config.recipe.path), fingerprint(config.recipe.path)
            build = replace(build, config=replace(config, dropout=True), work="train", own_source=source)
        return self._compiled(replace(build, vendor_matmul=self.matmul == "vendor"))

    def precompile_muon(self) -> Path:
        self._check_build()
        build = Build(None, "muon", self.precision, self.target, mojo_matmul=self.mojo_matmul)
        return self._compiled(replace(build, vendor_matmul=self.matmul == "vendor"))

    def precompile_kernels(self, cases: Sequence[Case]) -> dict[Path, Build]:
        """The user's comes first, so that a mistake in it shows at once."""
        require_installed()
        sixteen_bit, plain = DTYPES[self.precision].itemsize == 2, Build(None, "kernels", self.precision, self.target)
        entries = builtin_entries(
            cases, self.for_gpu, sixteen_bit, self._has_products(), runs_mojo_kernels(self.target)
        )
        builds = [replace(plain, entries=tuple(entries))]
        if self.options.gemm:
            source = read_users_gemm(self.options.gemm)
            builds.insert(0, replace(plain, entries=tuple(users_entries(cases)), users_gemm=source))
        return {self._compiled(build): build for build in builds if build.entries}

    def contenders(self, cases: Sequence[Case]) -> list[tuple[Case, Contender]]:
        self._check_target()
        builds = self.precompile_kernels(cases)
        from tenfold.backends.max.runtime import Runtime

        loaded = [(Runtime(path, self.device), build.entries) for path, build in builds.items()]
        return [(entry.case, contender(entry, run)) for run, entries in loaded for entry in entries]

    def provider(self, config: ModelConfig, work: Work) -> str:
        place = self.target if self.for_gpu else "the CPU"
        place += ", captured" * (work == "decode" and self._captures(config))
        attention = "Mojo" if self._fuses_attention(config) else "written-out"
        matmul = {"graph": "MAX's", "mojo": "Mojo", "vendor": "the vendor's" if work != "decode" else "Mojo"}
        return f"MAX graphs on {place}, {attention} attention, {matmul[self.matmul]} matmul"

    def activation_bytes(self, config: ModelConfig, checkpointing: bool) -> int:
        if isinstance(config, OwnConfig):
            return own_activation_bytes(config, self.precision, checkpointing=False)
        size = DTYPES[self.precision].itemsize
        scores = 0 if self._fuses_attention(config) else config.heads * config.context
        block = 12 * config.width + size * (2 * config.width + config.qkv_width + config.up_width + config.hidden_width)
        block += size * scores
        kept = config.layers * 4 * config.width + block if checkpointing else config.layers * block
        fused_loss = self.for_gpu and self.mojo_matmul and self.precision == "bf16"
        return kept + max((4 if fused_loss else 16) * config.vocab_size, block + 16 * scores)

    def trainer(self, config: ModelConfig, state: TrainState, spec: TrainerSpec) -> Trainer:
        if isinstance(config, OwnConfig) and spec.activation_checkpointing:
            raise UnsupportedError("backend=max traces your model whole. Unset train.activation_checkpointing.")
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.own_trainer import OwnTrainer
        from tenfold.backends.max.runtime import Runtime
        from tenfold.backends.max.trainer import MaxTrainer

        if isinstance(config, OwnConfig):
            return OwnTrainer(runtime, config, state, spec)
        muon = Runtime(self.precompile_muon(), self.device) if spec.optimizer.matrices == "muon" else None
        return MaxTrainer(runtime, config, state, spec, muon)

    def evaluator(self, config: ModelConfig, weights: Weights) -> Evaluator:
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.own_trainer import OwnEvaluator
        from tenfold.backends.max.trainer import MaxEvaluator

        if isinstance(config, OwnConfig):
            return OwnEvaluator(runtime, config, weights)
        on_device = build_model(config, weights, self.device.torch).state_dict()
        return MaxEvaluator(runtime, config, on_device)

    def decoder(self, config: ModelConfig, weights: Weights, batch: int = 1) -> Decoder:
        runtime = self._runtime(config, "decode")
        from tenfold.backends.max.decoder import MaxDecoder
        from tenfold.backends.max.own_trainer import OwnEvaluator

        if isinstance(config, OwnConfig):
            return RecomputingDecoder(
                OwnEvaluator(runtime, config, weights).on_device, config.context, batch, torch.device("cpu")
            )
        return MaxDecoder(runtime, config, weights, batch, self.precision, self._captures(config))

    def _runtime(self, config: ModelConfig, work: Work) -> "Runtime":
        self.check(work)
        from tenfold.backends.max.runtime import Runtime, size_memory_pool

        size_memory_pool(self.device, work == "decode" and self._captures(config))
        return Runtime(self.precompile(config, work), self.device)


def create(options: Options, device: Device, precision: str) -> Backend:
    return MaxBackend(options, device, precision)
