"""The update rule, as pure functions over named parameters. Backends trace it, or fuse it and are gated against it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tenfold.errors import require, require_choice, require_positive

MOMENTS = ("exp_avg", "exp_avg_sq")
# Jordan et al.'s (2024) quintic, which takes singular values to between about 0.7 and 1.2 in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, or Muon for the blocks' matrices, after clipping the whole gradient's norm."""

    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip: float = 1.0  # 0 turns clipping off
    matrices: str = "adamw"
    momentum: float = 0.95  # Muon's

    def __post_init__(self) -> None:
        require_positive("optimizer.", self, "eps")
        require_choice("optimizer.matrices", self.matrices, ("adamw", "muon"))
        for name in ("beta1", "beta2", "momentum"):
            require(0 <= getattr(self, name) < 1, f"optimizer.{name} must be at least 0 and below 1.")
        for name in ("weight_decay", "clip"):
            require(0 <= getattr(self, name) < float("inf"), f"optimizer.{name} must be 0 or more.")

    def decay_for(self, parameter: Tensor) -> float:
        """Matrices decay; biases and norm gains don't."""
        return self.weight_decay if parameter.ndim >= 2 else 0.0

    def takes_muon(self, name: str, parameter: Tensor) -> bool:
        """The embeddings and the head are tables, whose rows are used apart, so they stay with AdamW."""
        return self.matrices == "muon" and name.startswith("blocks.") and parameter.ndim == 2

    def moment_keys(self, parameters: Mapping[str, Tensor]) -> dict[str, str]:
        """Each moment's key in a state, with its parameter's name. Muon keeps only the first moment."""
        return {
            f"{moment}/{name}": name
            for moment in MOMENTS
            for name, parameter in parameters.items()
            if moment == MOMENTS[0] or not self.takes_muon(name, parameter)
        }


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


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix with its singular values moved near 1, by Newton-Schulz iteration with products in `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    norms = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True, dtype=wide)
    x, (a, b, c) = (matrices / norms.clamp(min=1e-12).to(matrices.dtype)).to(dtype), _QUINTIC
    is_tall, add_product = x.size(-2) > x.size(-1), torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(_ROUNDS):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller of the two
        polynomial = add_product(gram, gram, gram, beta=b, alpha=c)
        x = add_product(x, x, polynomial, beta=a) if is_tall else add_product(x, polynomial, x, beta=a)
    return x


def muon_scale(shape: torch.Size) -> float:
    """Gives the update about AdamW's RMS of 0.2 (Liu et al. 2025), so that one rate and one decay serve both rules."""
    return 0.2 * max(shape[-2:]) ** 0.5


def muon_direction(
    gradient: Tensor, mean: Tensor, config: OptimizerConfig, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The direction before its scale, and the new momentum."""
    mean = config.momentum * mean + (1 - config.momentum) * gradient
    ahead = config.momentum * mean + (1 - config.momentum) * gradient  # Nesterov's
    return orthogonalized(ahead, dtype).to(gradient.dtype), mean


def muon(
    parameter: Tensor, gradient: Tensor, mean: Tensor, lr: float, config: OptimizerConfig
) -> tuple[Tensor, Tensor]:
    """The new matrix and its momentum."""
    direction, mean = muon_direction(gradient, mean, config, parameter.dtype)
    return parameter - lr * (muon_scale(parameter.shape) * direction + config.weight_decay * parameter), mean
