"""Weights, their casts, gradients and moments in flat buffers, and the fused update over them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tenfold.backends.flat import FlatGroup, groups_by_decay, muon_stacks
from tenfold.backends.interface import TrainState, _load
from tenfold.backends.triton.kernels.optimizer import adamw_step, muon_step, summed_squares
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

        def buffers(group: FlatGroup, moments: Sequence[str]) -> list[Tensor]:
            flat = {kind: torch.zeros(group.shape, device=device) for kind in ("weight", "gradient", *moments)}
            flat["cast"] = flat["weight"].to(dtype)
            for kind, buffer in flat.items():
                self.padded[kind] |= group.views(buffer)
            return list(flat.values())

        self.flat = {decay: buffers(group, MOMENTS) for decay, group in groups_by_decay(padded, config).items()}
        stacks = (FlatGroup({name: padded[name] for name in names}) for names in muon_stacks(padded, config))
        self.stacks = {group: buffers(group, MOMENTS[:1]) for group in stacks}

        def unpadded(kind: str, name: str) -> Tensor:
            return self.padded[kind][name].view(-1)[: state.weights[name].numel()].view(state.weights[name].shape)

        self.weights, self.gradients = (
            {name: unpadded(kind, name) for name in state.weights} for kind in ("weight", "gradient")
        )
        self.moments = {key: unpadded(*key.split("/", 1)) for key in config.moment_keys(state.weights)}
        self.load(state)

    def load(self, state: TrainState) -> None:
        self.updates.fill_(state.updates)
        _load(self.weights, self.moments, state)
        for weights, *_, cast in (*self.flat.values(), *self.stacks.values()):
            cast.copy_(weights)
        if self.scales:
            self.scales.restart()

    @torch.no_grad()
    def update(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Apply the gradients, unless their norm is not finite, and clear them. Returns that norm, unscaled."""
        squares = [summed_squares(flat[1]) for flat in (*self.flat.values(), *self.stacks.values())]
        norm = torch.stack(squares).sum().sqrt() / loss_scale
        if self.scales:
            norm = norm.masked_fill(self.scales.refuses(), math.nan)
        self.updates += norm.isfinite()
        divisor = torch.where(norm.isfinite(), clip_divisor(norm, self.config) * loss_scale, 0)
        controls = torch.stack([lr, divisor, *(1 - self.betas**self.updates).float()])
        for decay, (*state, cast) in self.flat.items():
            adamw_step(state, None if cast is state[0] else cast, controls, decay, self.config)
        for group, (*state, cast) in self.stacks.items():
            muon_step(state, None if cast is state[0] else cast, controls, group, self.config)
        if self.scales:
            self.scales.renew()
        return norm
