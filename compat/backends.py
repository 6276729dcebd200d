"""What the backends released, from before one plan described the parameters."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tenfold.backends.hardware.device import Device
from tenfold.backends.hardware.precision import choose_precision
from tenfold.backends.interface import TrainerSpec, TrainState
from tenfold.backends.opaque.running import OpaqueTrainer
from tenfold.backends.optim.flat import FlatGroup
from tenfold.backends.optim.plan import _plan_for_tensors
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.registry import all_backends
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights

PYTORCH_BACKENDS = tuple(info.name for info in all_backends() if info.is_pytorch)


def device_precision(self: Device, asked: str) -> str:
    return choose_precision(self, asked)


def has_fast_bf16(self: Device) -> bool:
    return choose_precision(self, "auto") == "bf16"


def takes_muon(self: OptimizerConfig, name: str, parameter: Tensor) -> bool:
    return self.matrices == "muon" and name.startswith("blocks.") and parameter.ndim == 2


def moment_keys(self: OptimizerConfig, parameters: Mapping[str, Tensor]) -> dict[str, str]:
    return _plan_for_tensors(parameters, self).moment_keys


def groups_by_decay(weights: Weights, config: OptimizerConfig) -> dict[float, FlatGroup]:
    groups = _plan_for_tensors(weights, config).adamw_groups
    return {decay: FlatGroup({name: weights[name] for name in names}) for decay, names in groups.items()}


def muon_stacks(weights: Weights, config: OptimizerConfig) -> list[list[str]]:
    return _plan_for_tensors(weights, config).muon_stacks


def reads_projection(config: ModelConfig) -> bool:
    return config.reads_projection


class OwnTrainer(OpaqueTrainer):
    def __init__(self, model: Any, state: TrainState, spec: TrainerSpec, *rest: Any) -> None:
        super().__init__(model, state, spec, *rest)
