"""backend=triton: the model's operations on our Triton kernels, with the step captured as CUDA graphs.

On a CPU the kernels run in Triton's interpreter. Triton is optional, so the modules that need it are imported late.
"""

import copy
import importlib.util
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from tenfold.backends.decoding.recomputing import RecomputingDecoder
from tenfold.backends.hardware.device import DTYPES, Device, forces_portable_kernels
from tenfold.backends.hardware.precision import choose_precision
from tenfold.backends.hardware.probes import captures
from tenfold.backends.interface import Backend, Decoder, Parallelism, Trainer, TrainerSpec, TrainState, Work
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.parallel import require_pytorch_attention
from tenfold.backends.pytorch.attention import decode_attention
from tenfold.backends.pytorch.evaluator import TorchEvaluator
from tenfold.backends.pytorch.trainer import StepStyle
from tenfold.backends.registry import COMMON_SWITCHES, SHORTCUT_SWITCHES, BackendInfo
from tenfold.backends.triton.memory import ValueBytes, activation_bytes, state_bytes
from tenfold.backends.triton.options import Options
from tenfold.errors import UnavailableError, UnsupportedError
from tenfold.model.config import ModelConfig
from tenfold.model.lazy_weights import LazyWeights
from tenfold.model.operations import Attend, Operations
from tenfold.model.weights import Weights, build_model, check_weights, parameter_shapes

if TYPE_CHECKING:
    from tenfold.backends.triton.choices import Choices
    from tenfold.backends.triton.matmuls import Matmuls


# Activations are recomputed if a micro-batch of this many tokens would not fit. A larger one gains less than that
# costs. With LoRA a micro-batch makes no pass over the weights' gradients, so a smaller one is enough.
_ENOUGH_TOKENS, _ENOUGH_WITH_LORA = 4096, 2048


BACKEND = BackendInfo(
    "triton",
    title="Triton",
    rank=3,
    precisions=("fp32", "tf32", "bf16", "fp16", "fp8"),
    switches=COMMON_SWITCHES | SHORTCUT_SWITCHES | {"lora_rank"},
    compiles=True,
    under_torchrun=True,
    is_pytorch=True,
    takes_fuse_attention=True,
)


class TritonBackend(Backend):
    info = BACKEND

    def __init__(self, options: Options, device: Device, precision: str) -> None:
        self.options, self.device, self.quantized, self.interpreted = options, device, options.int8, not device.is_gpu
        # Only matmuls run in FP8. Everything else runs in the `base` precision.
        self.base = choose_precision(device, ("bf16" if device.is_gpu else "fp32") if precision == "fp8" else precision)
        self.precision = "fp8" if precision == "fp8" else self.base
        self.all_fp8 = options.all_fp8 and precision == "fp8"
        self.captured = captures(options.capture, device)
        self._whole_model_of: dict[ModelConfig, ModelConfig] = {}
        self._is_short_of_memory: dict[ModelConfig, bool] = {}
        self._is_distributed = False
        self._stream_dtype = DTYPES[self.base] if options.stream_bits == 16 else torch.float32
        self._moment_dtype = torch.bfloat16 if options.moment_bits == 16 else torch.float32

    def for_opaque_model(self, fuse_attention: bool | None) -> Backend:
        from tenfold.backends.triton.opaque import TritonOpaqueBackend

        return TritonOpaqueBackend(self, fuse_attention)

    def on_ranks(self, parallelism: Parallelism) -> Backend:
        """Every rank holds the whole state, and the trainer all-reduces the gradients itself."""
        require_pytorch_attention(self.options.attention)
        if parallelism.engine == "fsdp":
            raise UnsupportedError(
                "backend=triton cannot shard the model. Unset train.parallel, or use backend=compile."
            )
        backend = copy.copy(self)
        backend.ranks, backend._is_distributed = parallelism.ranks, True
        return backend

    def check(self, work: Work) -> None:
        if importlib.util.find_spec("triton") is None:
            raise UnavailableError(
                "backend=triton needs Triton. A GPU build of torch brings its own; on a CPU, run: "
                "pip install 'triton>=3.5,<3.7'"
            )
        from tenfold.backends.triton.scaling import fp8_formats

        if self.interpreted and self.precision == "bf16":
            raise UnsupportedError("Triton's interpreter computes wrongly in bf16. Use precision=fp32 or fp16.")
        if self.precision == "fp8" and fp8_formats(self.device) is None:
            raise UnsupportedError(f"{self.device.name} has no FP8 tensor cores. Use precision=bf16.")
        if work == "train" and self.quantized:
            raise UnsupportedError("int8 weights cannot be trained. Unset backend.int8.")

    def check_model(self, config: ModelConfig, work: Work) -> None:
        self.check(work)
        BACKEND.require_switches(config)
        from tenfold.backends.triton.kernels.norm import MAX_WIDTH

        for key, precisions in (("stream_bits", ("bf16", "fp16", "fp8")), ("moment_bits", ("bf16", "fp8"))):
            if work == "train" and getattr(self.options, key) == 16 and self.precision not in precisions:
                raise UnsupportedError(f"backend.{key}=16 is coarser than {self.precision}. Use precision=bf16.")
        if config.lora_rank and work == "decode":
            raise UnsupportedError("backend=triton decodes an adapter only once it is merged. Unset model.lora_rank.")
        if config.lora_rank and work == "train" and self.precision == "fp8":
            raise UnsupportedError("LoRA keeps its base in 16 bits, and does not train in FP8. Use precision=bf16.")
        if config.width > MAX_WIDTH or (work == "decode" and config.hidden_width > MAX_WIDTH):
            raise UnsupportedError(f"The Triton kernels take rows of at most {MAX_WIDTH:,}. Use backend=compile.")
        sizes = (config.width, config.qkv_width, config.attention_width, config.hidden_width)
        if self.precision == "fp8" and work == "train" and any(size % 16 for size in sizes):
            raise UnsupportedError("FP8 matmuls need layers whose sizes are multiples of 16. Use precision=bf16.")

    @cached_property
    def _choices(self) -> "Choices | None":
        from tenfold.backends.triton.choices import Choices

        return None if self.interpreted else Choices(self.device)

    @cached_property
    def _matmuls(self) -> "Matmuls":
        from tenfold.backends.triton.matmuls import Matmuls

        return Matmuls(self.options.matmul, self._choices, self.base == "tf32")

    @cached_property
    def _fused_mlp(self) -> str:
        """Return `backend.fused_mlp`, but "never" where timing is pointless. On Hopper, cuBLAS always wins."""
        if self.options.fused_mlp != "auto":
            return self.options.fused_mlp
        from tenfold.backends.triton.kernels.launch import amd_card

        is_timed = self._choices and (amd_card() or torch.cuda.get_device_capability(self.device.torch)[0] != 9)
        return "auto" if is_timed else "never"

    def attention(self, config: ModelConfig) -> tuple[str, Attend]:
        """Return the name of the attention kernel that trains this model, and the kernel."""
        from tenfold.backends.triton.attention_choice import choose_training_attention
        from tenfold.backends.triton.tuning import choose_tilings

        if self._choices:  # this comes before the attention kernels are timed against each other, and before training
            choose_tilings(self._choices, config, DTYPES[self.base])
        return choose_training_attention(self.options.attention, config, self.device, self.base, self._choices)

    def provider(self, config: ModelConfig, work: Work) -> str:
        self.check_model(config, work)
        engine = "Triton's interpreter" if self.interpreted else "Triton, captured" if self.captured else "Triton"
        if forces_portable_kernels():
            engine += ", a Radeon's tiles"
        if work == "decode" and not config.has_cache:
            return f"{self.provider(config, 'evaluate')}, recomputing for each token"
        if work == "decode":
            return f"{engine}, {'int8' if self.quantized else self.base} weights"
        matmul = self.options.matmul
        matmul = matmul if matmul != "auto" else "vendor" if self.interpreted else "the faster of vendor and triton"
        rounded = ", weights rounded to int8" if self.quantized else ""
        notes = [engine, f"{self.attention(config)[0]} attention", f"{matmul} matmuls{rounded}"]
        if work == "train":
            dtypes = {"stream": self._stream_dtype, "moments": self._moment_dtype}
            narrow = " and ".join(name for name, dtype in dtypes.items() if dtype.itemsize == 2)
            if narrow:
                notes.append(f"16-bit {narrow}")
            if self.all_fp8:
                notes.append("the head and the layer after attention in FP8")
            if self._fused_mlp != "never":
                is_timed = self._fused_mlp == "auto"
                notes.append("the faster of a fused and a separate activation" if is_timed else "a fused activation")
            if self._recomputes(config):
                notes.append("recomputing")
            if self._is_distributed:
                notes.append(f"one all-reduce with a world of {self.ranks.size}")
        return ", ".join(notes)

    def _recomputes(self, config: ModelConfig) -> bool:
        """Return whether the backward pass recomputes norms and activations.

        The first answer for a model is kept, since its trainer then takes the memory that was free.
        """
        if self.options.recompute is not None or self.interpreted:
            return bool(self.options.recompute)
        config = self._whole_model_of.get(config, config)
        if config not in self._is_short_of_memory:
            room = self.device.free_bytes() - self.state_bytes(config, OptimizerConfig())
            tokens = _ENOUGH_WITH_LORA if config.lora_rank else _ENOUGH_TOKENS
            self._is_short_of_memory[config] = room < tokens * self._activation_bytes(config, False, False)
        return self._is_short_of_memory[config]

    def state_bytes(self, config: ModelConfig, optimizer: OptimizerConfig) -> int:
        return state_bytes(config, optimizer, DTYPES[self.base], self._moment_dtype, self.precision == "fp8")

    def activation_bytes(self, config: ModelConfig, checkpointing: bool) -> int:
        return self._activation_bytes(config, checkpointing, self._recomputes(config) and not checkpointing)

    def _activation_bytes(self, config: ModelConfig, checkpointing: bool, recomputes: bool) -> int:
        size = DTYPES[self.base].itemsize
        sizes = ValueBytes(size, 1 if self.precision == "fp8" else size, self._stream_dtype.itemsize)
        return activation_bytes(config, sizes, checkpointing, recomputes, self.all_fp8)

    def trainer(self, config: ModelConfig, state: TrainState, spec: TrainerSpec) -> Trainer:
        self.check_model(config, "train")
        from tenfold.backends.triton.lowering import TritonOperations, lower_for_lora, lower_for_training
        from tenfold.backends.triton.optimizer import FlatOptimizer
        from tenfold.backends.triton.scaling import Scales, fp8_formats
        from tenfold.backends.triton.trainer import TritonTrainer, has_second_stream, sum_squares_early

        check_weights(config, state.weights)
        self.device.set_matmul_precision(self.base)
        formats = fp8_formats(self.device) if self.precision == "fp8" else None
        scales = Scales(4 * config.layers + self.all_fp8, formats, self.device) if formats else None
        by_symmetry = self.options.matmul != "vendor"  # not timed against BLAS, since all ranks must round alike
        optimizer = FlatOptimizer(
            config,
            state,
            spec.optimizer,
            DTYPES[self.base],
            self.device.torch,
            scales,
            self._moment_dtype,
            by_symmetry,
            clears=False,
        )
        if config.lora_rank:
            model = lower_for_lora(config, state.weights, optimizer, self._matmuls, self.attention(config)[1])
        else:
            model = lower_for_training(config, optimizer, self._matmuls, self.attention(config)[1], self.all_fp8)
        recomputes = self._recomputes(config) and not spec.activation_checkpointing
        assert isinstance(model.ops, TritonOperations)
        model.ops = replace(
            model.ops, stream_dtype=self._stream_dtype, recomputes_inputs=recomputes, fused_mlp=self._fused_mlp
        )
        # The second stream hides this work. Several ranks need the norm of the gradients after their all-reduce.
        if all(has_second_stream(self.captured, shape) for shape in spec.shapes) and not self._is_distributed:
            sum_squares_early(model.ops, optimizer)
        model = model.recomputing() if spec.activation_checkpointing else model
        style = StepStyle(captured=self.captured)
        trainer = TritonTrainer(model, state, spec, self.device, self.base, style, optimizer)
        if self._is_distributed:
            trainer.join(self.ranks)
        return trainer

    def evaluator(self, config: ModelConfig, weights: Weights) -> TorchEvaluator:
        self.check_model(config, "evaluate")
        from tenfold.backends.triton.decoder import round_to_int8
        from tenfold.backends.triton.lowering import lower_for_evaluation

        model = build_model(config, weights, self.device.torch, matrix_dtype=DTYPES[self.base]).requires_grad_(False)
        if self.quantized:
            round_to_int8(model)
        lower_for_evaluation(model, DTYPES[self.base], self._matmuls, self.attention(config)[1])
        return TorchEvaluator(model, self.device, self.base)

    def decoder(self, config: ModelConfig, weights: Weights, batch: int = 1) -> Decoder:
        self.check_model(config, "decode")
        if not config.has_cache:
            return RecomputingDecoder(
                self.evaluator(config, weights).on_device, config.context, batch, self.device.torch
            )
        from tenfold.backends.triton.decoder import TritonDecoder

        ops, dtype = Operations(decode_attention), DTYPES[self.base]
        model = build_model(config, weights, self.device.torch, ops=ops, matrix_dtype=dtype)
        work = self._decoding_work(self._whole_model_of.get(config, config) if batch == 1 else config, batch)
        return TritonDecoder(model, batch, self.device, self.base, self.quantized, self.captured, self._choices, work)

    def _decoding_work(self, config: ModelConfig, batch: int) -> str:
        return f"decoding {self.base} {self.quantized} {batch} {config}"

    def stand_in(self, shallow: ModelConfig, whole: ModelConfig, work: Work) -> None:
        """Decoding kernels are timed on the whole model, since two layers would fit in the GPU's cache."""
        is_timed = work == "decode" and whole.has_cache and self.captured
        if is_timed and self._choices and self._decoding_work(whole, 1) not in self._choices.chosen:
            shapes, device = parameter_shapes(whole), self.device.torch
            self.decoder(whole, LazyWeights(shapes, lambda name: 0.02 * torch.randn(shapes[name], device=device)))
        self._whole_model_of[shallow] = whole


def create(options: Options, device: Device, precision: str) -> Backend:
    return TritonBackend(options, device, precision)
