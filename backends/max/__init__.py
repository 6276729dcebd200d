"""backend=max: PyTorch traces the model, and MAX alone runs its forward pass, its backward pass and the update."""

import copy
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tenfold.backends.decoding.recomputing import RecomputingDecoder
from tenfold.backends.hardware.device import DTYPES, Device
from tenfold.backends.hardware.precision import choose_precision
from tenfold.backends.hardware.probes import captures
from tenfold.backends.interface import Backend, Decoder, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.max.compiler.builds import compiled_file
from tenfold.backends.max.compiler.model_builds import DecodingBuild, MuonBuild, ProgramBuild, TrainingBuild
from tenfold.backends.max.installation import require_installed
from tenfold.backends.max.memory import activation_bytes
from tenfold.backends.max.obstacles import missing_rules_in
from tenfold.backends.max.selection import KernelSelection
from tenfold.backends.max.targets import require_mojo_kernels, target_of
from tenfold.backends.max.traces.fp8 import ALIGNMENT, all_weight_shapes, weight_shapes
from tenfold.backends.max.users_kernels import UsersKernels
from tenfold.backends.opaque import opaque_activation_bytes
from tenfold.backends.optim.plan import plan_updates
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.registry import COMMON_SWITCHES, SHORTCUT_SWITCHES, BackendInfo
from tenfold.errors import UnsupportedError, require, require_choice
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, build_model, parameter_count

if TYPE_CHECKING:  # these import MAX, so the methods import them only once it is known to be installed
    from tenfold.backends.max.running.evaluator import MaxEvaluator
    from tenfold.backends.max.running.runtime import Runtime


BACKEND = BackendInfo(
    "max",
    title="MAX",
    rank=4,
    precisions=("fp32", "tf32", "bf16", "fp8"),
    switches=COMMON_SWITCHES | SHORTCUT_SWITCHES,
    compiles=True,
    obstacles=("Operations with no rule", missing_rules_in),
)


@dataclass(frozen=True)
class Options:
    # `graph` is MAX's own operations, and `mojo` our kernels. `auto` is the fastest that the device can run.
    attention: str = "auto"
    matmul: str = "auto"
    compiled_dir: str | None = None  # unset: in the user's cache folder
    target: str | None = None  # the GPU that stage=precompile compiles for
    gemm: str | None = None  # a .mojo file with the user's own matmul
    attention_kernel: str | None = None  # and one with their own attention
    capture: bool | None = None  # unset: on a GPU with the Mojo kernels, if its CUDA graphs pass their probe

    def __post_init__(self) -> None:
        require_choice("backend.attention", self.attention, ("auto", "graph", "mojo"))
        require_choice("backend.matmul", self.matmul, ("auto", "graph", "mojo", "vendor"))
        require(
            self.target is None or bool(re.fullmatch(r"sm_\d+a?|gfx[0-9a-f]+", self.target)),
            f"backend.target={self.target} is not a GPU's architecture. Name one such as sm_90a or gfx1201.",
        )
        for key, others in (("gemm", "matmul"), ("attention_kernel", "attention")):
            require(
                not (getattr(self, key) and getattr(self, others) == "graph"),
                f"backend.{key} takes the place of our Mojo kernel, not of MAX's own. Unset backend.{others}.",
            )


class MaxBackend(Backend):
    info = BACKEND

    def __init__(self, options: Options, device: Device, precision: str) -> None:
        self.options, self.target = options, options.target or target_of(device)
        in_fp8 = precision == "fp8"  # only training's large matmuls are, and all else is in bf16
        if options.target and precision in ("auto", "tf32"):  # this device cannot be probed in the target's place
            base = "bf16" if precision == "auto" else precision
        else:
            base = choose_precision(device, "bf16" if in_fp8 else precision)
        self.precision, self.all_fp8 = "fp8" if in_fp8 else base, in_fp8
        self.device = replace(device, outside_torch=device.is_gpu)
        attention = "mojo" if options.attention_kernel else options.attention
        self.selection = KernelSelection(self.target, base, attention, options.matmul, in_fp8)
        self.users = UsersKernels.read(options.gemm, options.attention_kernel)
        # A CPU's graphs can always call a user's kernels. A GPU's usual graphs are left as they were measured.
        self.takes_users = bool(self.users.files) or (self.selection.mojo_kernels and not self.selection.for_gpu)

    def with_our_kernels(self) -> "MaxBackend":
        """Return a backend that runs the same graphs without the user's kernels."""
        backend = copy.copy(self)
        backend.users = UsersKernels()
        return backend

    def for_opaque_model(self, fuse_attention: bool | None) -> Backend:
        if self.users.files:
            key = self.users.files[0].key
            raise UnsupportedError(f"{key} serves only the built-in transformer and recognised models. Unset it.")
        if self.selection.in_fp8:
            raise UnsupportedError(
                "FP8 serves only the built-in transformer and recognised models. Use precision=bf16."
            )
        return MaxOpaqueBackend(self.options, self.device, self.precision)

    def _mojo_attention(self, config: Any) -> bool:
        return self.selection.mojo_attention(config)

    def _captures(self, config: Any) -> bool:
        can_capture = self.selection.mojo_kernels and self._mojo_attention(config)
        return can_capture and captures(self.options.capture, replace(self.device, outside_torch=False))

    def _check_can_compile(self) -> None:
        self.selection.check()
        if self.users.gemm:
            require_mojo_kernels(self.target)
            if self.selection.in_fp8:
                raise UnsupportedError("backend.gemm takes no FP8 operands. Use precision=bf16.")
        require_installed()

    def check_target(self) -> None:
        require(
            self.target == target_of(self.device),
            f"backend.target={self.target} is not this device. It is for stage=precompile; unset it to run here.",
        )

    def check(self, work: Work) -> None:
        self._check_can_compile()
        self.check_target()

    def build_for(self, config: Any, work: Work) -> ProgramBuild:
        BACKEND.require_switches(config)
        config = replace(config, frozen="")  # the trainer zeroes those gradients, outside the graphs
        self.users.check(config)
        if work == "decode" and self._has_cache(config):
            common = self.selection.precision, self.target, self.selection.matmul
            return DecodingBuild(*common, config.without_dropout(), self._mojo_attention(config))
        if self.selection.in_fp8 and any(size % ALIGNMENT for shape in weight_shapes(config) for size in shape):
            raise UnsupportedError("FP8 matmuls need layers whose sizes are multiples of 16. Use precision=bf16.")
        rows = self.selection.fixed_rows(config)
        common = self.precision, self.target, "mojo" if self.selection.fuses_fp8 else self.selection.matmul
        return TrainingBuild(*common, config, self._mojo_attention(config), rows, self.takes_users)

    def _has_cache(self, config: Any) -> bool:
        """The kernels of the KV cache are all ours, so a user's kernels decode on the graphs of training."""
        return isinstance(config, ModelConfig) and config.has_cache and not self.users.files

    def users_libraries(self, head_dim: int) -> list[Path | None]:
        require_installed()
        return self.users.libraries(self.selection.precision, self.target, head_dim, self.options.compiled_dir)

    def _compiled(self, config: Any, work: Work) -> Path:
        self._check_can_compile()
        build = self.build_for(config, work)
        self.users_libraries(config.sizes.head_dim)  # they compile first, so that a mistake in one shows at once
        return compiled_file(build, self.options.compiled_dir)

    def _compiled_muon(self) -> Path:
        return compiled_file(
            MuonBuild(self.selection.precision, self.target, self.selection.matmul), self.options.compiled_dir
        )

    def precompile(self, config: Any, matrices: str) -> Iterator[tuple[str, Path]]:
        yield "train", self._compiled(config, "train")
        yield "decode", self._compiled(config, "decode")
        if matrices == "muon":
            yield "muon", self._compiled_muon()

    def provider(self, config: Any, work: Work) -> str:
        if work == "decode" and isinstance(config, ModelConfig) and not self._has_cache(config):
            return f"{self.provider(config, 'evaluate')}, recomputing for each token"
        place = self.target if self.selection.for_gpu else "the CPU"
        if work != "evaluate" and self._captures(config):
            place += ", captured"
        attention = "Mojo" if self._mojo_attention(config) else "unfused"
        matmul = {"graph": "MAX's", "mojo": "Mojo", "vendor": "the vendor's" if work != "decode" else "Mojo"}
        kernels = [f"{attention} attention", f"{matmul[self.selection.matmul]} matmul"]
        if self.selection.fuses_fp8:
            kernels[1] = "Mojo matmul"
        if self.users.attention:
            kernels[0] = f"your attention ({self.users.attention.label})"
        if self.users.gemm:
            kernels[1] = f"your matmul ({self.users.gemm.label})"
        if self.selection.in_fp8 and work == "train":
            fused = "FP8 with a fused epilogue, and on cuBLASLt where there is none"
            kernels.append(fused if self.selection.fuses_fp8 else "FP8 with its epilogue as a pass")
        return f"MAX graphs on {place}, {', '.join(kernels)}"

    def activation_bytes(self, config: Any, checkpointing: bool) -> int:
        size, kernels = DTYPES[self.selection.precision].itemsize, self.selection.mojo_kernels
        return activation_bytes(
            config, size, self._mojo_attention(config), kernels, checkpointing, self.selection.in_fp8
        )

    def state_bytes(self, config: Any, optimizer: OptimizerConfig) -> int:
        has_copy = self.selection.mojo_kernels and self.selection.precision == "bf16"
        copies = (2 * parameter_count(config) if has_copy else 0) + self._fp8_weight_bytes(config)
        return plan_updates(config, optimizer).device_bytes + copies

    def _fp8_weight_bytes(self, config: Any) -> int:
        """The head and each of the blocks' matrices have an FP8 copy in both layouts."""
        return 2 * sum(map(math.prod, all_weight_shapes(config))) if self.selection.in_fp8 else 0

    def trainer(self, config: Any, state: TrainState, spec: TrainerSpec) -> Trainer:
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.running.fp8_trainer import Fp8Trainer
        from tenfold.backends.max.running.trainer import MaxTrainer

        kind = Fp8Trainer if self.selection.in_fp8 else MaxTrainer
        return kind(runtime, config, state, spec, self._muon_runtime(spec), self._captures(config))

    def evaluator(self, config: Any, weights: Weights) -> "MaxEvaluator":
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.running.evaluator import MaxEvaluator

        return MaxEvaluator(runtime, config, build_model(config, weights, self.device.torch).state_dict())

    def decoder(self, config: Any, weights: Weights, batch: int = 1) -> Decoder:
        if not self._has_cache(config):
            logits = self.evaluator(config, weights).on_device
            return RecomputingDecoder(logits, config.context, batch, torch.device("cpu"))
        runtime = self._runtime(config, "decode")
        from tenfold.backends.max.running.decoder import MaxDecoder

        return MaxDecoder(runtime, config, weights, batch, self.selection.precision, self._captures(config))

    def _runtime(self, config: Any, work: Work) -> "Runtime":
        self.check(work)
        from tenfold.backends.max.running.runtime import Runtime, size_memory_pool

        # torch holds the weights, and in training also their gradients, two moments and a 16-bit copy.
        count = parameter_count(config)
        torch_bytes = 18 * count + self._fp8_weight_bytes(config) if work == "train" else 4 * count
        size_memory_pool(self.device, self._captures(config), torch_bytes)
        runtime, build = Runtime(self._compiled(config, work), self.device), self.build_for(config, work)
        if "overwrites" in build.host_inputs:
            runtime.set_host_input("overwrites", torch.zeros(1, dtype=torch.int64, device="cpu"))
        if "users" in build.host_inputs:
            runtime.set_host_input("users", self.users.entry_points(self.users_libraries(config.head_dim)))
        return runtime

    def _muon_runtime(self, spec: TrainerSpec) -> "Runtime | None":
        from tenfold.backends.max.running.runtime import Runtime

        return Runtime(self._compiled_muon(), self.device) if spec.optimizer.matrices == "muon" else None


class MaxOpaqueBackend(MaxBackend):
    """A user's model is traced whole. One build then trains and decodes it, with or without dropout."""

    def _mojo_attention(self, config: Any) -> bool:
        if self.options.attention == "mojo":
            raise UnsupportedError(
                "backend=max cannot put the Mojo attention into a model that is not recognised. Unset "
                "backend.attention, or use backend=eager backend.attention=mojo."
            )
        return False

    def build_for(self, config: Any, work: Work) -> ProgramBuild:
        if config.facts.carried or config.facts.has_gradient_hooks:
            raise UnsupportedError(
                "backend=max traces your model whole, and so takes no frozen parameters, changing buffers or gradient "
                "hooks. Use backend=triton or compile."
            )
        config = replace(config, with_dropout=True)
        return TrainingBuild(self.precision, self.target, self.selection.matmul, config, self._mojo_attention(config))

    def activation_bytes(self, config: Any, checkpointing: bool) -> int:
        return opaque_activation_bytes(config, self.precision, checkpointing=False)

    def trainer(self, config: Any, state: TrainState, spec: TrainerSpec) -> Trainer:
        if spec.activation_checkpointing:
            raise UnsupportedError("backend=max traces your model whole. Unset train.activation_checkpointing.")
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.running.opaque_trainer import WholeModelTrainer

        return WholeModelTrainer(runtime, config, state, spec, self._muon_runtime(spec))

    def evaluator(self, config: Any, weights: Weights) -> "MaxEvaluator":
        runtime = self._runtime(config, "train")
        from tenfold.backends.max.running.opaque_trainer import WholeModelEvaluator

        return WholeModelEvaluator(runtime, config, weights)


def create(options: Options, device: Device, precision: str) -> Backend:
    return MaxBackend(options, device, precision)
