"""The correctness gate: a backend against the model in fp64, with eager's own error as the yardstick."""

from dataclasses import dataclass, replace

import psutil

from tenfold.backends import create_backend
from tenfold.backends.device import GIB
from tenfold.backends.interface import Backend, Work
from tenfold.backends.own import adapted
from tenfold.errors import require
from tenfold.experiments.gate.judge import Check, judge, measure
from tenfold.experiments.gate.reference import decoding_reference, evaluation_reference, training_reference
from tenfold.experiments.gate.trial import make_trial, observe_decoding, observe_evaluation, observe_training
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OwnConfig
from tenfold.model.weights import parameter_count

_QUICK_LAYERS = 2  # every layer runs the same code, and two show that they don't share what they shouldn't
_QUICK_CPU_LENGTH = 64
_SIDES = {
    "train": (observe_training, training_reference),
    "evaluate": (observe_evaluation, evaluation_reference),
    "decode": (observe_decoding, decoding_reference),
}


@dataclass(frozen=True)
class GateResult:
    work: Work
    scope: str  # "full" or "quick"
    layers: int
    length: int
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def table(self) -> str:
        def figure(value: float | None) -> str:
            return "not finite" if value is None else f"{value:.1e}"

        lines = [f"{'check':<15}{'error':>11}{'eager':>11}{'limit':>11}        worst tensor"]
        for check in self.checks:
            figures = "".join(f"{figure(value):>11}" for value in (check.error, check.eager_error, check.limit))
            lines.append(f"{check.name:<15}{figures}  {'pass' if check.passed else 'FAIL'}  {check.tensor}")
        return "\n".join(lines)


def run_gate(
    backend: Backend,
    config: ModelConfig,
    work: Work,
    *,
    quick: bool = False,
    seed: int = 0,
    activation_checkpointing: bool = False,
    matrices: str = "adamw",
) -> GateResult:
    """`quick` keeps the model's width and switches but two layers, and on a CPU uses short sequences."""
    backend.check(work)
    device, length = backend.device, config.context
    if isinstance(config, OwnConfig):  # which has no layers to leave out, and may mask by distance
        config, quick = replace(config, dropout=False), False
    if quick:
        config = replace(config, layers=min(config.layers, _QUICK_LAYERS))
        length = length if device.is_gpu else min(length, _QUICK_CPU_LENGTH)
    if work == "train":
        _require_host_memory(backend, config, length, activation_checkpointing)
    trial = make_trial(config, length, seed, activation_checkpointing, matrices)
    observe, refer = _SIDES[work]
    reference = refer(trial, device)
    sides, yardstick = [], "bf16" if backend.precision == "fp8" else backend.precision  # eager has no FP8
    eager = adapted(create_backend("eager", device, yardstick), config, getattr(backend, "fuse", False))
    for side in (eager, backend):
        device.release()
        sides.append(measure(observe(side, trial), reference, device))
    device.release()
    has_kinks = isinstance(config, OwnConfig) and config.facts.has_kinks
    checks = judge(
        sides[1],
        sides[0],
        backend.precision if work == "train" else yardstick,
        backend.quantized,
        has_kinks,
        matrices == "muon",
    )
    return GateResult(work, "quick" if quick else "full", config.layers, length, checks)


def _require_host_memory(backend: Backend, config: ModelConfig, length: int, checkpointing: bool) -> None:
    """Running out of RAM gets a process killed without a word, so look first."""
    # Four fp64 results, the weights and one copy of a trainer's state; on a CPU, the trainer too.
    needed, free = (32 + 4 + 12) * parameter_count(config), psutil.virtual_memory().available
    if not backend.device.is_gpu:
        needed += 16 * parameter_count(config) + 2 * length * backend.activation_bytes(config, checkpointing)
        free = backend.device.free_bytes()
    require(
        needed <= free,
        f"Out of memory: the gate needs about {needed / GIB:.1f} GiB of RAM for this model, and {free / GIB:.1f} GiB "
        "is free. Close other programs, or set gate.quick=true to check two layers.",
    )
