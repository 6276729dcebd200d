"""The bar: how far from fp64 a backend may be. `docs/measuring.md` gives the reasons."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tenfold.backends.hardware.device import Device
from tenfold.backends.optim.update import MOMENTS
from tenfold.experiments.gate.reference import Reference
from tenfold.experiments.gate.trial import Observation


class Bar(NamedTuple):
    multiple: float  # of eager's error at the same precision
    floor: float  # as a share of the RMS of all the check's tensors together
    cap: float  # as a share of the tensor's own RMS; it holds however wrong eager is
    few_multiple: float = 0.0  # a larger one for a tensor of few elements, whose errors do not average out


BARS = {"fp32": Bar(2, 1e-6, 1e-4), "bf16": Bar(3, 1e-3, 8e-2), "fp16": Bar(3, 2e-4, 2e-2)}
BARS["tf32"] = BARS["fp16"]  # its matmuls round to as many bits
BARS["fp8"] = Bar(1.5, 2e-3, 0.5, 4)  # against an emulation of the same rounding
_FP8_SCALARS = {"gradient_norm": Bar(4, 1e-2, 0.5)}  # three numbers, where the emulation may be right by luck
_FEW_ELEMENTS = 1000
QUANTIZED_BAR = Bar(math.inf, 1e-3, 8e-2)  # eager has no such error to compare with, so only bf16's cap holds
_NEVER_FP8 = ("logits", "loss")  # only training steps run in FP8
_FROM_GRADIENTS = ("gradients", *MOMENTS, "updates")
_LOSS_CAP = 1e-2  # a loss averages many errors, and on random weights even a broken model's is not far off
_UPDATE_CAP = 5e-3  # an update is a small difference of fp32 weights, so their rounding looms large in it
_ZERO = 1e-9  # of the check's RMS: what is left of an exact zero in fp64
_CAUSALITY_LIMIT = 1e-6  # of logits whose RMS is about 1


class Deviation(NamedTuple):
    error: float  # RMS of the difference from the reference
    size: float  # RMS of the reference
    elements: int


Deviations = dict[str, dict[str, Deviation]]  # by check, then by tensor


@dataclass(frozen=True)
class Check:
    """A check's figures at its worst tensor, as shares of the RMS of all its tensors together."""

    name: str
    tensor: str
    error: float | None  # None if it was not finite
    eager_error: float | None
    limit: float
    passed: bool


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / tensor.numel() ** 0.5


def measure(observations: Iterable[Observation], reference: Reference, device: Device) -> Deviations:
    deviations: Deviations = {}
    for check, tensors in observations:
        if check == "causality":
            deviations[check] = {name: Deviation(_rms(leak), 1.0, leak.numel()) for name, leak in tensors.items()}
            continue
        deviations[check] = {}
        for name, expected in reference[check].items():
            expected, actual = expected.to(device.torch), tensors.get(name)
            comparable = actual is not None and actual.shape == expected.shape
            error = _rms(actual.to(device.torch) - expected) if actual is not None and comparable else math.inf
            deviations[check][name] = Deviation(error, _rms(expected), expected.numel())
    return deviations


def judge(
    candidate: Deviations,
    eager: Deviations,
    precision: str,
    quantized: bool = False,
    has_kinks: bool = False,
    with_muon: bool = False,
) -> list[Check]:
    bar = QUANTIZED_BAR if quantized else BARS[precision]
    bars = dict.fromkeys(_NEVER_FP8, BARS["bf16"]) | _FP8_SCALARS if precision == "fp8" else {}
    if has_kinks:  # an error of e flips a share e of ReLU's derivatives outright, which is an error of its root
        bars |= dict.fromkeys(_FROM_GRADIENTS, bar._replace(floor=max(bar.floor, 1e-3), cap=math.sqrt(bar.cap)))
    if with_muon:  # it lifts a gradient's weakest directions to full size, and their errors with them
        bars["updates"] = bar._replace(cap=math.sqrt(bar.cap))
    return [_judge_check(name, candidate[name], eager[name], bars.get(name, bar)) for name in eager]


def _judge_check(check: str, candidate: dict[str, Deviation], eager: dict[str, Deviation], bar: Bar) -> Check:
    whole = math.sqrt(sum(d.size**2 * d.elements for d in eager.values()) / sum(d.elements for d in eager.values()))
    cap = bar.cap
    if check in ("loss", "loss_curve"):
        cap = min(cap, _LOSS_CAP)
    elif check == "updates":
        cap = max(cap, _UPDATE_CAP)

    def limit(name: str) -> float:
        if check == "causality":
            return _CAUSALITY_LIMIT
        # A key's bias has no true gradient, and a share of nothing would refuse eager's own rounding.
        size = eager[name].size if eager[name].size > _ZERO * whole else whole
        # The cap comes first because `min` keeps its first argument when the second is NaN.
        # Behind a projection that starts at zero, a gradient is a speck of the whole, and must still be right.
        floor = 10 * bar.floor * size if check == "first_weights" else bar.floor * whole
        multiple = max(bar.multiple, bar.few_multiple * (eager[name].elements < _FEW_ELEMENTS))
        return min(cap * size, multiple * eager[name].error) + floor

    def strain(name: str) -> float:
        error = candidate[name].error
        return error / limit(name) if math.isfinite(error) else math.inf

    def share(error: float) -> float | None:
        return error / whole if math.isfinite(error) else None

    worst = max(candidate, key=strain)
    errors = share(candidate[worst].error), share(eager[worst].error)
    return Check(check, worst, *errors, limit(worst) / whole, passed=strain(worst) <= 1)
