"""The update rule on PyTorch's own AdamW kernels, with its state kept by parameter name."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from tenfold.backends.interface import TrainState
from tenfold.backends.update import MOMENTS, OptimizerConfig, clip_divisor, gradient_norm


class TorchAdamW:
    """`fused` is one kernel that unscales, clips and updates without the host; otherwise PyTorch's default runs."""

    def __init__(self, parameters: dict[str, Tensor], state: TrainState, config: OptimizerConfig, fused: bool) -> None:
        self.parameters, self.config, self.fused = parameters, config, fused
        self.moments = {
            f"{moment}/{name}": torch.zeros_like(parameter)
            for moment in MOMENTS
            for name, parameter in parameters.items()
        }
        if state.moments:
            for key, moment in self.moments.items():
                moment.copy_(state.moments[key])
        self.counts = {
            name: torch.tensor(float(state.updates), device=parameter.device if fused else "cpu")
            for name, parameter in parameters.items()
        }
        self.groups: dict[float, list[str]] = {}
        for name, parameter in parameters.items():
            self.groups.setdefault(config.decay_for(parameter), []).append(name)

    @torch.no_grad()
    def update(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Apply the gradients, unless their norm is not finite. Returns that norm, unscaled."""
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        norm = _total_norm(list(gradients.values())) / loss_scale
        divisor, skip = clip_divisor(norm, self.config) * loss_scale, ~norm.isfinite()
        if not self.fused:
            if skip:
                return norm
            torch._foreach_div_(list(gradients.values()), divisor)
        for decay, group in self.groups.items():
            names = [name for name in group if name in gradients]
            means, squares = ([self.moments[f"{moment}/{name}"] for name in names] for moment in MOMENTS)
            adamw(
                [self.parameters[name] for name in names],
                [gradients[name] for name in names],
                means,
                squares,
                [],
                [self.counts[name] for name in names],
                fused=self.fused or None,
                grad_scale=divisor if self.fused else None,
                found_inf=skip.float() if self.fused else None,
                lr=lr if self.fused and lr.is_cuda else float(lr),
                beta1=self.config.beta1,
                beta2=self.config.beta2,
                eps=self.config.eps,
                weight_decay=decay,
                amsgrad=False,
                maximize=False,
            )
        return norm


def _total_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.nn.utils.get_total_norm(gradients)
    # PyTorch's CPU norm adds in sequence and loses three digits on a large matrix; `sum` adds pairwise.
    return gradient_norm(gradients)
