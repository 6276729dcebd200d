"""Benchmark of LoRA on one of our backends beside peft under torch.compile, on the same examples and random weights.

Usage: python -m tenfold.experiments.benchmarks.lora_peer SHAPE QA_FILE [TOKENIZER] [--memory-gib 14] [OPTION ...]

It needs `tenfold[peers]`, unless `--alone` leaves peft out. A speed counts the examples' tokens, and no padding.
"""

import argparse
import math
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenfold.backends import create_backend
from tenfold.backends.hardware.contention import gpu_is_busy
from tenfold.backends.hardware.device import DTYPES, GIB, Device, is_out_of_memory, open_device
from tenfold.backends.interface import Backend, Shape, TrainState, count_targets
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.pytorch.inductor import compiler_settings
from tenfold.console import say
from tenfold.errors import UserError, require
from tenfold.experiments.benchmarks.peer import version_of
from tenfold.experiments.gate import run_gate
from tenfold.experiments.records import new_id
from tenfold.experiments.records.timing import median_rate
from tenfold.experiments.running.recording import save, start_record
from tenfold.experiments.settings import Settings
from tenfold.model.adapters import adapter_shapes
from tenfold.model.config import ModelConfig
from tenfold.model.huggingface import as_transformers
from tenfold.model.huggingface.adapter import as_peft
from tenfold.model.lazy_weights import LazyWeights
from tenfold.model.lora import is_adapter
from tenfold.model.operations import summed_cross_entropy
from tenfold.model.weights import Weights, parameter_shapes
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.prepare import find_tokens
from tenfold.pipeline.qa.buckets import LengthBuckets
from tenfold.pipeline.qa.encoded import encode_examples
from tenfold.pipeline.qa.reading import read_examples
from tenfold.pipeline.qa.template import Template
from tenfold.pipeline.training.batches import Rows, micro_batches, micro_shape
from tenfold.pipeline.training.config import TrainConfig
from tenfold.pipeline.training.fitting import attempts

_QWEN = ModelConfig(
    context=1024,
    vocab_size=151_936,
    positions="rotary",
    rotary_base=1e6,
    norm="rmsnorm",
    norm_eps=1e-6,
    mlp="swiglu",
    bias=False,
    tied_embeddings=True,
)
SHAPES = {
    config.name: config
    for config in (
        replace(_QWEN, name="qwen2.5-1.5b", layers=28, width=1536, heads=12, kv_heads=2, mlp_width=8960, qkv_bias=True),
        replace(
            _QWEN,
            name="qwen3-4b",
            layers=36,
            width=2560,
            heads=32,
            kv_heads=8,
            head_size=128,
            mlp_width=9728,
            qk_norm=True,
        ),
    )
}
_TINY = replace(_QWEN, name="tiny", layers=1, width=32, heads=2, kv_heads=1, vocab_size=512, qkv_bias=True)
_LEARNING_RATE, _CHECKED_STEPS = 1e-5, 4
# Adapters as large as the base make attention so sharp that bf16's rounding decides a deep model's loss.
_ADAPTER_SIZE = 0.125
_LOSS_LIMIT = 3e-3  # two unrelated random models differ by about twice this
_Step = Callable[[Rows], float]  # trains on a step's rows, and returns their loss


class _Run(NamedTuple):
    losses: list[float]
    seconds: list[float]
    peak_gib: float
    device_was_busy: bool


def random_weights(config: ModelConfig, device: Device) -> Weights:
    """Return weights that bf16 holds exactly, so both sides get the same. The adapters are not zero, and so count."""
    shapes = parameter_shapes(config)

    def read(name: str) -> Tensor:
        if len(shapes[name]) == 1:
            return torch.full(shapes[name], 0.0 if name.endswith("bias") else 1.0)
        generator = torch.Generator(device.torch).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shapes[name], generator=generator, dtype=torch.bfloat16, device=device.torch)
        values = values.mul_(shapes[name][1] ** -0.5 * (_ADAPTER_SIZE if name.endswith("lora_b") else 1)).cpu()
        return values.float() if is_adapter(name) else values

    return LazyWeights(shapes, read)


def _our_step(backend: Backend, config: ModelConfig, data: LengthBuckets) -> _Step:
    """Return the step that `stage=sft` would run, with the largest micro-batches that fit and pass the gate."""
    for attempt in attempts(backend, config, data.step_shapes, TrainConfig(), OptimizerConfig()):
        with attempt:
            result = run_gate(backend, config, "train", quick=True, shapes=attempt.shapes.all)
            require(result.passed, f"backend={backend.name} fails the gate:\n{result.table()}")
            backend.device.reset_peak()
            fitted = attempt.build(TrainState(random_weights(config, backend.device)), seed=0, check_replay=True)
            break
    return lambda rows: fitted.trainer.step(fitted.shapes.batches([rows]), _LEARNING_RATE).loss


class _PeftTrainer:
    """A trainer as a careful user of peft would write it: a 16-bit base, SDPA, fused AdamW and torch.compile.

    Each block is compiled by itself, as on backend=compile. The whole model would take minutes for each shape.
    """

    def __init__(self, config: ModelConfig, device: Device, precision: str) -> None:
        import peft
        import transformers

        weights, plain = random_weights(config, device), replace(config, lora_rank=0)
        their_config, tensors = as_transformers(plain, weights)
        with device.torch:
            base = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**their_config, use_cache=False), dtype=DTYPES[precision]
            )
        base.load_state_dict(tensors, strict=not config.tied_embeddings)
        lora_config, adapter = as_peft(plain, {name: weights[name] for name in adapter_shapes(config)}, None)
        self.model = peft.get_peft_model(base, peft.LoraConfig(**lora_config | {"inference_mode": False}))
        peft.set_peft_model_state_dict(self.model, adapter)
        self.model.to(device.torch).train()
        self.device, self.precision, self.rule = device, precision, OptimizerConfig()
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        betas, decay = (self.rule.beta1, self.rule.beta2), self.rule.weight_decay
        self.optimizer = torch.optim.AdamW(self.trained, _LEARNING_RATE, betas, weight_decay=decay, fused=True)
        for block in base.model.layers:
            block.compile(dynamic=False)
        self.loss: Any = torch.compile(summed_cross_entropy, dynamic=False)
        self.shapes: dict[int, Shape] = {}

    def fit(self, steps: Sequence[Shape]) -> None:
        """Compile for the largest micro-batch of each length that fits, halving it until one does."""
        too_many = math.inf  # tokens; each try takes a compile, so a size that has failed is not tried again
        for step in steps:
            shape = step
            while shape.rows > 1 and math.prod(shape) >= too_many:
                shape = micro_shape(step, shape.rows // 2)
            while not self._fits(shape):
                require(shape.rows > 1, f"peft runs out of memory on one row of {shape.length} tokens.")
                too_many, shape = math.prod(shape), micro_shape(step, shape.rows // 2)
                self.device.release()
            self.shapes[step.length] = shape
        self.optimizer.zero_grad()

    def _fits(self, shape: Shape) -> bool:
        try:
            # This stands in for AdamW's moments, which do not exist yet.
            _moments = [torch.empty(2, *parameter.shape, device=parameter.device) for parameter in self.trained]
            self._summed_loss(*torch.zeros(2, *shape, dtype=torch.long).unbind()).backward()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _summed_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.device.autocast(self.precision), compiler_settings():
            inputs, targets = (part.to(self.device.torch, copy=True) for part in (inputs, targets))
            return self.loss(self.model(input_ids=inputs).logits, targets)

    def step(self, rows: Rows) -> float:
        batches, losses = micro_batches(rows.rows, self.shapes[rows.length]), []
        for batch in batches:
            loss = self._summed_loss(*batch) / count_targets(batches)
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(self.trained, self.rule.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(sum(losses))


def _peft_step(config: ModelConfig, data: LengthBuckets, device: Device, precision: str) -> _Step:
    trainer = _PeftTrainer(config, device, precision)
    trainer.fit(data.step_shapes)
    return trainer.step


def _timed(step: _Step, steps: Sequence[Rows], device: Device) -> _Run:
    losses, seconds = [], []
    for rows in steps:
        started = time.perf_counter()
        losses.append(step(rows))
        seconds.append(time.perf_counter() - started)
    return _Run(losses, seconds, device.peak_bytes() / GIB, gpu_is_busy(device))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[*SHAPES, _TINY.name])
    parser.add_argument("qa_file", type=Path)
    parser.add_argument("tokenizer", nargs="?", help="as data.tokenizer; unset: the workdir's current one")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--memory-gib", type=float)
    parser.add_argument("--tokens-per-step", type=int)
    for name, default in {"rank": 16, "steps": 40, "backend": "triton", "device": "auto"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--workdir", default=Settings.workdir)
    parser.add_argument("--results-dir", default=Settings.results_dir)
    return parser.parse_args(arguments)


def main(*arguments: str) -> int:
    """Time both sides, and save a record of each. peft counts as correct if its first losses match ours."""
    given = _parse(arguments)
    version = "" if given.alone else version_of("peft")
    require(min(given.rank, given.steps) > 0, "--rank and --steps must be above 0.")
    backend = create_backend(given.backend, open_device(given.device, given.memory_gib))
    require(not backend.interpreted, "An interpreter's speed means nothing. On a CPU, use --backend compile or eager.")
    tokenizer = find_tokens(DataConfig(tokenizer=given.tokenizer), Path(given.workdir)).tokenizer
    config = replace(SHAPES.get(given.shape, _TINY).holding(tokenizer.size), lora_rank=given.rank)
    encoded = encode_examples(read_examples(given.qa_file), tokenizer, Template(), config.context)
    rows = [row for example in encoded.usable.examples for row in encoded.rows[example]]
    data, device = LengthBuckets(rows, [], config.context, given.tokens_per_step, seed=0), backend.device
    steps = [data.step_rows(position) for position in range(given.steps)]
    settings = Settings("sft", memory_gib=given.memory_gib, results_dir=given.results_dir, comparison=new_id())

    def report(name: str, provider: str, run: _Run, is_correct: bool, scope: str) -> None:
        record = start_record(settings)
        record.backend, record.provider = name, provider
        record.device, record.precision = device.name, backend.precision
        record.model, record.context, record.tokens_per_step = config.name, config.context, data.tokens_per_step
        record.config["model"], record.first_step, record.peak_gib = asdict(config), 1, run.peak_gib
        record.gate, record.status = ("pass", "ok") if is_correct else ("fail", "incorrect")
        record.gate_scope, record.metrics["device_was_busy"] = scope, run.device_was_busy
        record.raw = {"step_seconds": run.seconds, "first_losses": run.losses[:_CHECKED_STEPS]}
        record.set_rate(median_rate([step.tokens for step in steps], run.seconds))
        save(record, settings)
        rate = f"{record.tokens_per_s:,.0f} tokens/s in {run.peak_gib:.1f} GiB"
        say(f"{name} trains {config.name} at {rate}: {record.status}.")

    ours = _timed(_our_step(backend, config, data), steps, device)
    require(all(map(math.isfinite, ours.losses)), f"backend={backend.name} gave a loss that is not finite.")
    report(backend.name, backend.provider(config, "train"), ours, True, "quick")
    if given.alone:
        return 0
    device.reset_peak()
    theirs = _timed(_peft_step(config, data, device, backend.precision), steps, device)
    pairs = list(zip(theirs.losses, ours.losses, strict=True))[:_CHECKED_STEPS]
    is_same = all(abs(their_loss / our_loss - 1) < _LOSS_LIMIT for their_loss, our_loss in pairs)
    report("peft", f"peft {version}, torch.compile", theirs, is_same, "loss curve")
    return int(not is_same)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except UserError as error:
        sys.exit(f"Error: {error}")
