"""The fused kernels as cases to check and time: the same work in plain PyTorch, and on the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.backends.optim.update import OptimizerConfig, adamw
from tenfold.backends.triton.kernels.activation import activate, activate_backward
from tenfold.backends.triton.kernels.decoding import Matrix, matvec
from tenfold.backends.triton.kernels.heads import Shaping, shape_heads, shape_heads_backward
from tenfold.backends.triton.kernels.loss import cross_entropy
from tenfold.backends.triton.kernels.norm import Norm, add_norm, add_norm_backward
from tenfold.backends.triton.kernels.optimizer import adamw_step
from tenfold.model import operations

Tensors = Sequence[Tensor]
_EPS = 1e-5


@dataclass(frozen=True)
class Fused:
    """The inputs are `forward`'s, and then a gradient for each of its first results.

    The results are `forward`'s, and then the gradients of its first `differentiated` inputs.
    """

    name: str
    size: str
    make: Callable[[torch.dtype], list[Tensor]] = field(compare=False)
    forward: Callable[..., Tensors] = field(compare=False)
    triton: Callable[..., Tensors] = field(compare=False)
    gradients: int = 0
    differentiated: int = 0
    flops: int = 0

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        return self.make(dtype)

    def using(self, forward: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        count = len(inputs) - self.gradients
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[: self.differentiated]]
        results = forward(*leaves, *inputs[self.differentiated : count])
        found = torch.autograd.grad(results[: self.gradients], leaves, inputs[count:]) if leaves else ()
        return [*(result.detach() for result in results), *found]

    def pytorch(self, *inputs: Tensor) -> Tensors:
        return self.using(self.forward, *inputs)

    exact = pytorch


def _random(*specifications: tuple[torch.dtype | None, tuple[int, ...]]) -> list[Tensor]:
    return [torch.randn(shape).to(dtype or torch.float32) for dtype, shape in specifications]


def _norm(x: Tensor, gain: Tensor, bias: Tensor, centred: bool) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, bias, _EPS) if centred else F.rms_norm(x, gain.shape, gain, _EPS) + bias


def residual_norm(tokens: int, width: int, centred: bool = True) -> Fused:
    def make(dtype: torch.dtype) -> list[Tensor]:
        wide, narrow, vector = (None, (tokens, width)), (dtype, (tokens, width)), (None, (width,))
        return _random(wide, narrow, vector, vector, vector, wide, narrow)

    def forward(x: Tensor, branch: Tensor, gain: Tensor, bias: Tensor, branch_bias: Tensor) -> Tensors:
        total = x + branch + branch_bias
        return total, _norm(total, gain, bias, centred).to(branch.dtype)

    def triton(
        x: Tensor, branch: Tensor, gain: Tensor, bias: Tensor, branch_bias: Tensor, *gradients: Tensor
    ) -> Tensors:
        norm, sums = Norm(gain, bias, _EPS, centred), tuple(gain.new_zeros(3, width))
        total, normed = add_norm(x, branch, branch_bias, norm, branch.dtype)
        found: Any = add_norm_backward(gradients[1], gradients[0], total, norm, sums, with_branch=True)
        return total, normed, *found, *sums

    return Fused("residual add and norm, both ways", f"{tokens}x{width}", make, forward, triton, 2, 5)


def biased_activation(tokens: int, width: int, kind: str = "gelu") -> Fused:
    def make(dtype: torch.dtype) -> list[Tensor]:
        given = width * (2 if kind == "swiglu" else 1)
        return _random((dtype, (tokens, given)), (None, (given,)), (dtype, (tokens, width)))

    def triton(x: Tensor, bias: Tensor, gradient: Tensor) -> Tensors:
        sums = torch.zeros_like(bias)
        return activate(x, bias, kind), activate_backward(gradient, x, bias, kind, sums), sums

    def forward(x: Tensor, bias: Tensor) -> Tensors:
        return [operations.ACTIVATIONS[kind](x + bias.to(x.dtype))]

    return Fused(f"bias and {kind}, both ways", f"{tokens}x{width}", make, forward, triton, 1, 2)


def shaped_heads(rows: int, time: int, heads: int, dim: int) -> Fused:
    def make(dtype: torch.dtype) -> list[Tensor]:
        x, angles = (dtype, (rows, time, heads, dim)), (None, (time, 1, dim // 2))
        return _random(x, (None, (dim,)), angles, angles, x)

    def forward(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
        return [operations.rotate(F.rms_norm(x.to(gain.dtype), (dim,), gain, _EPS), cos, sin).to(x.dtype)]

    def triton(x: Tensor, gain: Tensor, cos: Tensor, sin: Tensor, gradient: Tensor) -> Tensors:
        shaping, d_x, d_gain = Shaping(gain, _EPS, cos, sin), torch.empty_like(x), torch.zeros_like(gain)
        shape_heads_backward(gradient, x, shaping, d_x, d_gain, None)
        return shape_heads(x, shaping), d_x, d_gain

    return Fused("QK-norm and rotary, both ways", f"{rows}x{heads}x{time}x{dim}", make, forward, triton, 1, 2)


def loss(tokens: int, vocab: int) -> Fused:
    def make(dtype: torch.dtype) -> list[Tensor]:
        targets = torch.randint(vocab, (tokens,)).index_fill(0, torch.arange(1, tokens, 3), operations.IGNORE)
        return [(3 * torch.randn(tokens, vocab)).to(dtype), targets, torch.tensor(0.5)]

    def forward(logits: Tensor, targets: Tensor) -> Tensors:
        return [operations.summed_cross_entropy(logits[None], targets[None])]

    def triton(logits: Tensor, targets: Tensor, weight: Tensor) -> Tensors:
        gradient = logits.clone()  # timed too, though training needs no copy
        return cross_entropy(gradient, targets, vocab, weight).sum(), gradient

    return Fused("loss, both ways", f"{tokens}x{vocab}", make, forward, triton, 1, 1)


def update(rows: int, columns: int) -> Fused:
    """The kernel is timed with a copy of the state, which training updates in place."""
    config = OptimizerConfig(eps=1e-3)

    def make(dtype: torch.dtype) -> list[Tensor]:
        controls = torch.tensor([0.1, 2.0, 1 - config.beta1**3, 1 - config.beta2**3])
        return [
            torch.cat([torch.randn(3, rows, columns), torch.rand(1, rows, columns)]),
            controls,
            torch.empty(0, dtype=dtype),
        ]

    def forward(state: Tensor, controls: Tensor, like: Tensor) -> Tensors:
        weight, moments = adamw(state[0], state[1] / controls[1], (state[2], state[3]), controls[0], 3, config)
        return torch.stack([weight, torch.zeros_like(weight), *moments]), weight.to(like.dtype)

    def triton(state: Tensor, controls: Tensor, like: Tensor) -> Tensors:
        state, cast = state.clone(), like.new_empty(rows, columns)
        adamw_step(list(state), cast, controls, config.weight_decay, config)
        return state, cast

    return Fused("clip, AdamW and cast", f"{rows}x{columns}", make, forward, triton)


def one_token(rows: int, inputs: int, outputs: int, kind: str = "gelu") -> Fused:
    def make(dtype: torch.dtype) -> list[Tensor]:
        made, vector = outputs * (2 if kind == "swiglu" else 1), (None, (inputs,))
        return _random((None, (rows, inputs)), vector, vector, (dtype, (made, inputs)), (dtype, (made,)))

    def forward(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        return [operations.ACTIVATIONS[kind](F.linear(_norm(x, gain, shift, True).to(weight.dtype), weight, bias))]

    def triton(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        return [matvec(x, Matrix(weight, None, bias), Norm(gain, shift, _EPS, True), kind)]

    return Fused(f"one token's norm, matmul and {kind}", f"{rows}x{outputs}x{inputs}", make, forward, triton)


def compiled(case: Fused) -> Callable[..., Tensors]:
    return partial(case.using, torch.compile(case.forward, fullgraph=True, dynamic=False))
