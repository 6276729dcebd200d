"""Weights, their casts, gradients and moments in flat buffers, and the fused update over them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from tenfold.backends.head import padded_vocabulary
from tenfold.backends.interface import TrainState, load_state
from tenfold.backends.optim.flat import FlatBuffers
from tenfold.backends.optim.plan import plan_updates
from tenfold.backends.optim.update import OptimizerConfig, clip_divisor
from tenfold.backends.triton.kernels.optimizer import Fp8Matrix, adamw_step, muon_step
from tenfold.backends.triton.scaling import Scales
from tenfold.backends.triton.squares import GradientSquares
from tenfold.model.user.config import AnyConfig


class FlatOptimizer:
    """AdamW and Muon on the Triton kernels.

    `by_symmetry` runs Muon's matmuls on the symmetric kernel, and `clears` zeroes the gradients during the update.
    With `scales`, the update also writes the weights' FP8 copies.
    """

    def __init__(
        self,
        model: AnyConfig,
        state: TrainState,
        config: OptimizerConfig,
        dtype: torch.dtype,
        device: torch.device,
        scales: Scales | None,
        moment_dtype: torch.dtype = torch.float32,
        by_symmetry: bool = False,
        clears: bool = True,
    ) -> None:
        self.config, self.scales, self.by_symmetry, self.clears = config, scales, by_symmetry, clears
        self._controls = torch.zeros(5, device=device)
        self.updates = torch.tensor(float(state.updates), dtype=torch.float64, device=device)
        self.betas = torch.tensor([config.beta1, config.beta2], dtype=torch.float64, device=device)
        plan, sizes = plan_updates(model, config).with_moments_in(moment_dtype), model.sizes
        head_sized = [name for name, slot in plan.trained.items() if slot.role in ("embedding", "head")]
        head_sized += plan.trained.keys() & {"head.bias", "tied_bias"}
        rows = {name: padded_vocabulary(sizes) for name in head_sized if plan.slots[name].shape[0] == sizes.vocab_size}
        buffers = FlatBuffers(plan, device, rows, cast=dtype)
        self.flat, self.stacks, self.padded = buffers.adamw, buffers.muon, buffers.padded
        self.weights, self.gradients, self.moments = buffers.weights, buffers.gradients, buffers.moments
        self._frozen_gradients = [self.gradients[name] for name in plan.frozen]
        self.flat_gradients = [gradient for _, gradient, *_ in buffers.groups]
        self.squares = GradientSquares(self.flat_gradients)
        self.load(state)

    def sum_squares_early(self, gradients: Iterable[Tensor]) -> None:
        """Stop `decide` from reading these gradients. The caller must pass each to `squares.after_writing` instead."""
        frozen = {gradient.data_ptr() for gradient in self._frozen_gradients}
        early = [gradient for gradient in gradients if gradient.data_ptr() not in frozen]
        self.squares = GradientSquares(self.flat_gradients, early)

    def load(self, state: TrainState) -> None:
        self.updates.fill_(state.updates)
        load_state(self.weights, self.moments, state)
        for weights, *_, cast in (*self.flat.values(), *self.stacks.values()):
            cast.copy_(weights)
        if self.scales:
            self.scales.restart()

    def update(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Apply the gradients, unless their norm is not finite, and return that norm, unscaled."""
        norm = self.decide(lr, loss_scale)
        self.apply()
        return norm

    @torch.no_grad()
    def decide(self, lr: Tensor, loss_scale: Tensor) -> Tensor:
        """Return the gradient norm, and set the controls that tell `apply` to clip or to skip the update."""
        if self._frozen_gradients:
            torch._foreach_zero_(self._frozen_gradients)
        norm = self.squares.total().sqrt() / loss_scale
        if self.scales:
            norm = norm.masked_fill(self.scales.check_misfit(), math.nan)
        is_finite = norm < math.inf  # `isfinite` launches four kernels
        self.updates += is_finite
        divisor = torch.where(is_finite, clip_divisor(norm, self.config) * loss_scale, 0)
        torch.stack([lr, divisor, *(1 - self.betas**self.updates).float(), self.updates.float()], out=self._controls)
        return norm

    @torch.no_grad()
    def apply(self) -> None:
        if self.scales:
            self.scales.rescale()
        for decay, (*state, cast) in self.flat.items():
            copy = None if cast is state[0] else cast
            adamw_step(state, copy, self._controls, decay, self.config, self.clears, self._fp8_matrices(cast))
        for group, (*state, cast) in self.stacks.items():
            copy, in_fp8 = None if cast is state[0] else cast, self._fp8_matrices(cast)
            muon_step(state, copy, self._controls, group, self.config, self.by_symmetry, self.clears, in_fp8)

    def _fp8_matrices(self, casts: Tensor) -> list[Fp8Matrix]:
        """Return the matrices in this flat buffer whose FP8 copies the update writes."""
        return [
            Fp8Matrix(cast, layer.weight, layer.transposed)
            for cast, layer in (self.scales.weights if self.scales else ())
            if cast.untyped_storage().data_ptr() == casts.data_ptr()
        ]
