"""The work of each fused kernel, as a case in plain PyTorch. Both Triton and Mojo have a kernel for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.backends.optim.update import OptimizerConfig, adamw
from tenfold.experiments.benchmarks.kernel_cases import Case, CausalAttention
from tenfold.model import operations

Tensors = Sequence[Tensor]
EPS = 1e-5
_VOCABULARY = 30_080


class FusedCase:
    """A forward function, with its backward pass if it has one.

    The inputs are the arguments of `forward`, followed by a gradient for each of its first `gradients` results. The
    results are those of `forward`, followed by the gradients of its first `differentiated` arguments.
    """

    gradients, differentiated, flops = 0, 0, 0
    forward: Callable[..., Tensors]
    kernel_file: ClassVar[str]  # the name of the kernel's file, which is the same in Triton and in Mojo
    name: Any
    inputs: Any

    @cached_property
    def size(self) -> str:
        return "x".join(str(value) for value in vars(self).values() if type(value) is int)

    def using(self, forward: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        count = len(inputs) - self.gradients
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[: self.differentiated]]
        results = forward(*leaves, *inputs[self.differentiated : count])
        gradients = torch.autograd.grad(results[: self.gradients], leaves, inputs[count:]) if leaves else ()
        return [*(result.detach() for result in results), *gradients]

    def pytorch(self, *inputs: Tensor) -> Tensors:
        return self.using(self.forward, *inputs)

    exact = pytorch


def _random(*specifications: tuple[torch.dtype | None, tuple[int, ...]]) -> list[Tensor]:
    return [torch.randn(shape).to(dtype or torch.float32) for dtype, shape in specifications]


def _norm(x: Tensor, weight: Tensor, bias: Tensor, centred: bool) -> Tensor:
    return (
        F.layer_norm(x, weight.shape, weight, bias, EPS) if centred else F.rms_norm(x, weight.shape, weight, EPS) + bias
    )


@dataclass(frozen=True)
class ResidualNorm(FusedCase):
    tokens: int
    width: int
    centred: bool = True
    name, gradients, differentiated = "residual add and norm, both ways", 2, 5
    kernel_file = "norm"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        shape, vector = (self.tokens, self.width), (None, (self.width,))
        return _random((None, shape), (dtype, shape), vector, vector, vector, (None, shape), (dtype, shape))

    def forward(self, x: Tensor, branch: Tensor, weight: Tensor, bias: Tensor, branch_bias: Tensor) -> Tensors:
        total = x + branch + branch_bias
        return total, _norm(total, weight, bias, self.centred).to(branch.dtype)


@dataclass(frozen=True)
class BiasedActivation(FusedCase):
    tokens: int
    width: int
    kind: str = "gelu"
    gradients, differentiated = 1, 2
    kernel_file = "activation"

    @property
    def name(self) -> str:
        return f"bias and {self.kind}, both ways"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        columns = self.width * (2 if self.kind == "swiglu" else 1)
        return _random((dtype, (self.tokens, columns)), (None, (columns,)), (dtype, (self.tokens, self.width)))

    def forward(self, x: Tensor, bias: Tensor) -> Tensors:
        return [operations.ACTIVATIONS[self.kind](x + bias.to(x.dtype))]


@dataclass(frozen=True)
class TransformedHeads(FusedCase):
    rows: int
    heads: int
    time: int
    dim: int
    name, gradients, differentiated = "QK-norm and rotary, both ways", 1, 2
    kernel_file = "heads"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        x, angles = (dtype, (self.rows, self.time, self.heads, self.dim)), (None, (self.time, 1, self.dim // 2))
        return _random(x, (None, (self.dim,)), angles, angles, x)

    def forward(self, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
        return [operations.rotate(F.rms_norm(x.to(weight.dtype), (self.dim,), weight, EPS), cos, sin).to(x.dtype)]


@dataclass(frozen=True)
class Loss(FusedCase):
    """A kernel's time includes copying the logits, because it overwrites them."""

    tokens: int
    vocab: int
    name, gradients, differentiated = "loss, both ways", 1, 1
    kernel_file = "loss"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        targets = torch.randint(self.vocab, (self.tokens,))
        targets[1::3] = operations.IGNORE
        return [(3 * torch.randn(self.tokens, self.vocab)).to(dtype), targets, torch.tensor(0.5)]

    def forward(self, logits: Tensor, targets: Tensor) -> Tensors:
        return [operations.summed_cross_entropy(logits[None], targets[None])]


@dataclass(frozen=True)
class Update(FusedCase):
    """A kernel's time includes copying the state, because it updates that in place."""

    rows: int
    columns: int
    name = "clip, AdamW and cast"
    kernel_file = "optimizer"
    rule: ClassVar = OptimizerConfig(eps=1e-3)

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        """The controls are the learning rate, the gradient's divisor, and the bias corrections of the third update."""
        controls = torch.tensor([0.1, 2.0, 1 - self.rule.beta1**3, 1 - self.rule.beta2**3])
        state = torch.cat([torch.randn(3, self.rows, self.columns), torch.rand(1, self.rows, self.columns)])
        return [state, controls, torch.empty(0, dtype=dtype)]

    def forward(self, state: Tensor, controls: Tensor, like: Tensor) -> Tensors:
        weight, moments = adamw(state[0], state[1] / controls[1], (state[2], state[3]), controls[0], 3, self.rule)
        return torch.stack([weight, state[1], *moments]), weight.to(like.dtype)


@dataclass(frozen=True)
class OneToken(FusedCase):
    rows: int
    width: int
    depth: int
    kind: str = "gelu"
    kernel_file = "decoding"

    @property
    def name(self) -> str:
        return f"one token's norm, matmul and {self.kind}"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        outputs, vector = self.width * (2 if self.kind == "swiglu" else 1), (None, (self.depth,))
        return _random(
            (None, (self.rows, self.depth)), vector, vector, (dtype, (outputs, self.depth)), (dtype, (outputs,))
        )

    def forward(self, x: Tensor, norm_weight: Tensor, norm_bias: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        normed = _norm(x, norm_weight, norm_bias, True).to(weight.dtype)
        return [operations.ACTIVATIONS[self.kind](F.linear(normed, weight, bias))]


def fused_cases(cases: Sequence[Case]) -> list[FusedCase]:
    """Return the fused cases at the size of the attention among `cases`, or none if there is no attention."""
    shape = next((case for case in cases if isinstance(case, CausalAttention)), None)
    if shape is None:
        return []
    tokens, width = shape.rows * shape.time, shape.heads * shape.head_dim
    return [
        ResidualNorm(tokens, width),
        BiasedActivation(tokens, 4 * width),
        TransformedHeads(shape.rows, shape.heads, shape.time, shape.head_dim + shape.head_dim % 2),
        Loss(tokens // 4, _VOCABULARY),
        Update(16 * width, width),
        OneToken(1, 4 * width, width),
    ]
