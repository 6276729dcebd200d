"""Each fused case, computed by its Triton kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.residual import Norm
from tenfold.backends.triton.kernels.activation import activate, activate_backward
from tenfold.backends.triton.kernels.decoding import Matrix, matvec
from tenfold.backends.triton.kernels.heads import HeadTransform, transform_heads, transform_heads_backward
from tenfold.backends.triton.kernels.loss import cross_entropy
from tenfold.backends.triton.kernels.norm import add_norm, add_norm_backward
from tenfold.backends.triton.kernels.optimizer import adamw_step
from tenfold.experiments.benchmarks import fused_cases as cases
from tenfold.experiments.benchmarks.fused_cases import EPS, FusedCase, Tensors


def _residual_norm(case: cases.ResidualNorm, *inputs: Tensor) -> Tensors:
    x, branch, weight, bias, branch_bias, d_total, d_normed = inputs
    norm, d_parameters = Norm(weight, bias, EPS, case.centred), tuple(weight.new_zeros(3, case.width))
    total, normed = add_norm(x, branch, branch_bias, norm, branch.dtype)
    d_inputs: Any = add_norm_backward(d_normed, d_total, total, norm, d_parameters, with_branch=True)
    return total, normed, *d_inputs, *d_parameters


def _biased_activation(case: cases.BiasedActivation, x: Tensor, bias: Tensor, gradient: Tensor) -> Tensors:
    d_bias = torch.zeros_like(bias)
    return activate(x, bias, case.kind), activate_backward(gradient, x, bias, case.kind, d_bias), d_bias


def _transformed_heads(case: cases.TransformedHeads, *inputs: Tensor) -> Tensors:
    x, weight, cos, sin, gradient = inputs
    transform, d_x, d_weight = HeadTransform(weight, EPS, cos, sin), torch.empty_like(x), torch.zeros_like(weight)
    transform_heads_backward(gradient, x, transform, d_x, d_weight, None)
    return transform_heads(x, transform), d_x, d_weight


def _loss(case: cases.Loss, logits: Tensor, targets: Tensor, loss_weight: Tensor) -> Tensors:
    gradient = logits.clone()
    return cross_entropy(gradient, targets, case.vocab, loss_weight).sum(), gradient


def _update(case: cases.Update, state: Tensor, controls: Tensor, like: Tensor) -> Tensors:
    state, cast = state.clone(), like.new_empty(case.rows, case.columns)
    adamw_step(list(state), cast, controls, case.rule.weight_decay, case.rule, clears=False)
    return state, cast


def _one_token(case: cases.OneToken, *inputs: Tensor) -> Tensors:
    x, norm_weight, norm_bias, weight, bias = inputs
    return [matvec(x, Matrix(weight, None, bias), Norm(norm_weight, norm_bias, EPS, True), case.kind)]


_KERNELS: dict[type, Callable[..., Tensors]] = {
    cases.ResidualNorm: _residual_norm,
    cases.BiasedActivation: _biased_activation,
    cases.TransformedHeads: _transformed_heads,
    cases.Loss: _loss,
    cases.Update: _update,
    cases.OneToken: _one_token,
}


def on_triton(case: FusedCase, *inputs: Tensor) -> Tensors:
    return _KERNELS[type(case)](case, *inputs)
