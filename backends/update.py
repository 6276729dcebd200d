"""The update rule, as pure functions over named parameters. Backends trace it, or fuse it and are gated against it."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tenfold.errors import require, require_positive

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, after clipping the whole gradient's norm."""

    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float = 1.0  # 0 turns clipping off

    def __post_init__(self) -> None:
        require_positive("optimizer.", self, "eps")
        for name in ("beta1", "beta2"):
            require(0 <= getattr(self, name) < 1, f"optimizer.{name} must be at least 0 and below 1.")
        for name in ("weight_decay", "clip"):
            require(0 <= getattr(self, name) < float("inf"), f"optimizer.{name} must be 0 or more.")

    def decay_for(self, parameter: Tensor) -> float:
        """Matrices decay; biases and norm gains don't."""
        return self.weight_decay if parameter.ndim >= 2 else 0.0


def gradient_norm(gradients: Iterable[Tensor]) -> Tensor:
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()


def clip_divisor(norm: Tensor, config: OptimizerConfig) -> Tensor:
    """What to divide the gradient by, so that its norm is at most the limit."""
    return (norm / config.clip).clamp(min=1.0) if config.clip else torch.ones_like(norm)


def adamw(
    parameter: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    lr: float | Tensor,
    update: int | Tensor,
    config: OptimizerConfig,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The new parameter and moments. `update` counts from 1."""
    mean = config.beta1 * moments[0] + (1 - config.beta1) * gradient
    square = config.beta2 * moments[1] + (1 - config.beta2) * gradient * gradient
    direction = mean / (1 - config.beta1**update) / ((square / (1 - config.beta2**update)).sqrt() + config.eps)
    return parameter - lr * (direction + config.decay_for(parameter) * parameter), (mean, square)
