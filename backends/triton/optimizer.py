"""Weights, their casts, gradients and moments in flat buffers, and the fused update over them."""

import torch
from torch import Tensor

from tenfold.backends.flat import groups_by_decay
from tenfold.backends.interface import TrainState
from tenfold.backends.triton.kernels.optimizer import adamw_step, summed_squares
from tenfold.backends.triton.lowering import head_name, padded_vocabulary
from tenfold.backends.triton.scaling import Scales
from tenfold.backends.update import MOMENTS, OptimizerConfig, clip_divisor
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OwnConfig


class FlatAdamW:
    def __init__(
        self,
        model: ModelConfig,
        state: TrainState,
        config: OptimizerConfig,
        dtype: torch.dtype,
        device: torch.device,
        scales: Scales | None,
    ) -> None:
        self.config, self.scales = config, scales
        self.updates = torch.tensor(float(state.updates), dtype=torch.float64, device=device)
        self.betas = torch.tensor([config.beta1, config.beta2], dtype=torch.float64, device=device)
        padded = dict(state.weights)
        if not isinstance(model, OwnConfig):
            padded[head_name(model)] = torch.empty(padded_vocabulary(model), model.width, device="meta")
        self.padded: dict[str, dict[str, Tensor]] = {kind: {} for kind in ("weight", "gradient", *MOMENTS, "cast")}
        self.flat: dict[float, list[Tensor]] = {}
        for decay, group in groups_by_decay(padded, config).items():
            flat = [torch.zeros(group.shape, device=device) for _ in range(4)]
            self.flat[decay] = [*flat, flat[0].to(dtype)]
            for views, buffer in zip(self.padded.values(), self.flat[decay], strict=True):
                views |= group.views(buffer)
        self.weights, self.gradients, *moments = (
            {
                name: self.padded[kind][name].view(-1)[: weight.numel()].view(weight.shape)
                for name, weight in state.weights.items()
            }
            for kind in ("weight", "gradient", *MOMENTS)
        )
        self.moments = {
            f"{m}/{n}": view for m, views in zip(MOMENTS, moments, strict=True) for n, view in views.items()
        }
        for name, weight in state.weights.items():
            self.weights[name].copy_(weight)
        for key in self.moments if state.moments else ():
            self.moments[key].copy_(state.moments[key])
        for weights, *_, cast in self.flat.values():
            cast.copy_(weights)

    @torch.no_grad()
    def update(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Apply the gradients, unless their norm is not finite, and clear them. Returns that norm, unscaled."""
        norm = torch.stack([summed_squares(flat[1]) for flat in self.flat.values()]).sum().sqrt() / loss_scale
        self.updates += norm.isfinite()
        divisor = torch.where(norm.isfinite(), clip_divisor(norm, self.config) * loss_scale, 0)
        controls = torch.stack([lr, divisor, *(1 - self.betas**self.updates).float()])
        for decay, (*state, cast) in self.flat.items():
            adamw_step(state, None if cast is state[0] else cast, controls, decay, self.config)
        if self.scales:
            self.scales.renew()
        return norm
