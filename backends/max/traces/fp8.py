"""A block's linear layers and the head in FP8, each with all three of its matmuls.

The MLP stays in FP8 between its matmuls, both ways, and the attention writes FP8 for the matmuls on both sides of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenfold.backends.head import padded_vocabulary
from tenfold.backends.max.traces.fused import CopyRequest, FusedOperations, dropout_arguments
from tenfold.backends.max.traces.schemas import ours, present
from tenfold.backends.max.traces.tracing import Input, Program, kernel_program
from tenfold.backends.residual import DeferredAdd
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import Dropout
from tenfold.model.operations import Layer, Stream

LAYERS = ("attention.qkv", "attention.out", "mlp.up", "mlp.down")
ROLES = ("input", "gradient", "weight")  # each layer has a state for the FP8 copy of each
STATE_WORDS = 8  # kernels/fp8_epilogue.mojo gives their meaning
ALIGNMENT = 16  # an FP8 matmul needs the length of its sums to be a multiple of this
_INPUT, _GRADIENT, _WEIGHT = range(len(ROLES))


def weight_shapes(config: ModelConfig) -> list[tuple[int, int]]:
    """Return the shape of each of the `LAYERS`' weights."""
    attention = (config.qkv_width, config.width), (config.width, config.attention_width)
    return [*attention, (config.up_width, config.width), (config.width, config.hidden_width)]


def head_shape(config: ModelConfig) -> tuple[int, int]:
    return padded_vocabulary(config), config.width


def all_weight_shapes(config: ModelConfig) -> list[tuple[int, int]]:
    """Return the shape of every weight that has an FP8 copy: those of each block, and then the head's."""
    return [*(shape for _ in range(config.layers) for shape in weight_shapes(config)), head_shape(config)]


def fp8_inputs(config: ModelConfig) -> list[Input]:
    """Return a block's further inputs: each weight in FP8 and its transpose, the states, and a placeholder.

    Only the placeholder's size is used. It is the number of tokens, padded to the alignment, which a graph cannot
    compute from its own sizes.
    """
    return [*_weights_and_states(weight_shapes(config)), Input(("padded_tokens",), torch.uint8)]


def fp8_head_inputs(config: ModelConfig) -> list[Input]:
    return _weights_and_states([head_shape(config)])


def _weights_and_states(shapes: Sequence[tuple[int, int]]) -> list[Input]:
    weights = [Input(each, torch.uint8) for shape in shapes for each in (shape, shape[::-1])]
    return [*weights, Input((len(shapes) * len(ROLES), STATE_WORDS))]


def fp8_head_loss(inputs: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    """Do as `ours.head_loss` does with these arguments, but on the `fp8_head_inputs`."""
    (total, d_weight, d_bias, x, _, bias, targets, scale, *sizes), (*weights, states) = arguments, inputs
    return ours.fp8_head_loss(
        states, total, d_weight, d_bias, x, *weights, bias, targets, scale, _INPUT, _WEIGHT, *sizes
    )


def cast_weight_program() -> Program:
    copies = [Input(shape, torch.uint8) for shape in (("outputs", "inputs"), ("inputs", "outputs"))]
    inputs = [*copies, Input((STATE_WORDS,)), Input(("outputs", "inputs"), torch.bfloat16)]
    return kernel_program("cast_weight", ours.fp8_cast_weight, inputs)


class _Copy(NamedTuple):
    """A tensor in FP8, in both layouts."""

    values: Tensor
    transposed: Tensor
    state: int  # its index in the block's states


@dataclass(frozen=True, eq=False)
class _Fp8Layer:
    """The FP8 matmuls of one linear layer."""

    weight: _Copy
    bias: Tensor | None
    d_weight: Tensor
    d_bias: Tensor | None
    states: Tensor
    padded_tokens: int
    ready: dict[int, _Copy] = field(default_factory=dict)  # the copies that the attention has written, by their role

    def state(self, role: int) -> int:
        return self.weight.state - _WEIGHT + role

    def request(self, role: int) -> CopyRequest:
        def receive(values: Tensor, transposed: Tensor) -> None:
            self.ready[role] = _Copy(values, transposed, self.state(role))

        d_bias = self.d_bias if role == _GRADIENT else None
        return CopyRequest(self.states, self.state(role), self.padded_tokens, d_bias, receive)

    def cast(self, x: Tensor, role: int, dropout: Dropout | None = None) -> _Copy:
        """Cast the layer's input or its gradient, unless that is ready. The gradient is also added to the bias's."""
        if role in self.ready:
            return self.ready.pop(role)
        d_bias = self.d_bias if role == _GRADIENT else None
        sizes = 0 if d_bias is None else len(d_bias), self.padded_tokens
        results = ours.fp8_cast(self.states, d_bias, x, *dropout_arguments(dropout), self.state(role), *sizes)
        return _Copy(results[0], results[1], self.state(role))

    def _matmul(
        self,
        left: Tensor,
        right: Tensor,
        states: tuple[int, int, int],
        result: torch.dtype | None,
        *,
        backward: bool,
        d_weight: Tensor | None = None,
        d_bias: Tensor | None = None,
        other: Tensor | None = None,
        activation: str = "none",
        dropout: Dropout | None = None,
    ) -> tuple[Tensor, _Copy]:
        """`states` are those of the operands and of the result, which is cast to FP8 if there is an activation."""
        tensors = self.states, d_weight, d_bias, left, right, None if backward else self.bias, other
        sizes = 0 if d_bias is None else len(d_bias), 0 if activation == "none" else self.padded_tokens
        settings = *states, activation, backward, *sizes, result
        plain, *copies = present(ours.fp8_matmul(*tensors, *dropout_arguments(dropout), *settings))
        return plain, _Copy(copies[0], copies[1], states[2])

    def forward(self, x: _Copy, residual: Tensor | None = None, dropout: Dropout | None = None) -> Tensor:
        result, states = torch.bfloat16 if residual is None else residual.dtype, (x.state, self.weight.state, 0)
        return self._matmul(
            x.values, self.weight.values, states, result, backward=False, other=residual, dropout=dropout
        )[0]

    def forward_into(
        self, after: "_Fp8Layer", x: _Copy, activation: str, dropout: Dropout | None
    ) -> tuple[Tensor, _Copy]:
        """Return the activation's input, and its output as the input of the layer `after` this one."""
        operands = x.values, self.weight.values, (x.state, self.weight.state, after.state(_INPUT))
        return self._matmul(*operands, torch.bfloat16, backward=False, activation=activation, dropout=dropout)

    def input_gradient(self, gradient: _Copy) -> Tensor:
        states = gradient.state, self.weight.state, 0
        return self._matmul(gradient.values, self.weight.transposed, states, torch.bfloat16, backward=True)[0]

    def gradient_of(
        self, before: "_Fp8Layer", gradient: _Copy, its_output: Tensor, activation: str, dropout: Dropout | None
    ) -> _Copy:
        """Return the gradient of the layer `before` this one, back through the activation between them."""
        operands = gradient.values, self.weight.transposed, (gradient.state, self.weight.state, before.state(_GRADIENT))
        steps: Any = {"other": its_output, "activation": activation, "dropout": dropout, "d_bias": before.d_bias}
        return self._matmul(*operands, None, backward=True, **steps)[1]

    def add_weight_gradient(self, gradient: _Copy, x: _Copy) -> None:
        states = gradient.state, x.state, 0
        self._matmul(gradient.transposed, x.transposed, states, None, backward=True, d_weight=self.d_weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _Fp8Layer) -> Tensor:
        ctx.layer, ctx.x = layer, layer.cast(x, _INPUT)
        return layer.forward(ctx.x)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        gradient = ctx.layer.cast(d_output, _GRADIENT)
        ctx.layer.add_weight_gradient(gradient, ctx.x)
        return ctx.layer.input_gradient(gradient), None


class _Hidden(NamedTuple):
    """The MLP's hidden values, which are computed only once the layer that reads them is known."""

    normed: Tensor
    up: _Fp8Layer
    activation: str
    dropout: Dropout | None


class _Mlp(torch.autograd.Function):
    """SwiGLU's gate and value lie in different tiles of the matmul, so its activation keeps its own kernels."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, normed: Tensor, hidden: _Hidden, down: _Fp8Layer, dropout: Any) -> Tensor:
        _, up, activation, hidden_dropout = hidden
        x = up.cast(normed, _INPUT)
        if activation == "swiglu":
            projected = up.forward(x)
            ctx.swiglu = projected, None, activation, projected.size(-1) // 2, *dropout_arguments(hidden_dropout)
            activated = down.cast(ours.activate(*ctx.swiglu)[0], _INPUT)
        else:
            projected, activated = up.forward_into(down, x, activation, hidden_dropout)
        ctx.arguments = hidden, down, dropout, x, projected, activated
        return down.forward(activated, stream, dropout)

    @staticmethod
    def backward(ctx: Any, d_stream: Tensor) -> Any:
        (_, up, activation, hidden_dropout), down, dropout, x, projected, activated = ctx.arguments
        gradient = down.cast(d_stream, _GRADIENT, dropout)
        down.add_weight_gradient(gradient, activated)
        if activation == "swiglu":
            gradient = up.cast(ours.activate_backward(None, down.input_gradient(gradient), *ctx.swiglu)[0], _GRADIENT)
        else:
            gradient = down.gradient_of(up, gradient, projected, activation, hidden_dropout)
        up.add_weight_gradient(gradient, x)
        return d_stream, up.input_gradient(gradient), None, None, None


@dataclass(frozen=True, eq=False, kw_only=True)
class Fp8Operations(FusedOperations):
    numbers: Mapping[object, int] = field(default_factory=dict)  # each linear layer's place in `LAYERS`
    inputs: Sequence[Tensor] = ()  # the `fp8_inputs`
    made: dict[object, _Fp8Layer] = field(default_factory=dict)

    @classmethod
    def of(cls, ops: FusedOperations, block: Any, inputs: Sequence[Tensor]) -> "Fp8Operations":
        numbers = {block.get_submodule(name): number for number, name in enumerate(LAYERS)}
        return cls(**vars(ops), numbers=numbers, inputs=inputs)

    def _in_fp8(self, layer: Any) -> _Fp8Layer:
        if layer not in self.made:
            (*weights, states, placeholder), number = self.inputs, self.numbers[layer]
            weight = _Copy(weights[2 * number], weights[2 * number + 1], len(ROLES) * number + _WEIGHT)
            # After the attention, the next norm's kernels add the bias and compute its gradient.
            bias = None if LAYERS[number] == "attention.out" else layer.bias
            gradients = self.gradients[layer.weight], self.gradients.get(bias)
            self.made[layer] = _Fp8Layer(weight, bias, *gradients, states, len(placeholder))
        return self.made[layer]

    def copy_requests(self, attention: Any) -> tuple[CopyRequest, CopyRequest]:
        return self._in_fp8(attention.out).request(_INPUT), self._in_fp8(attention.qkv).request(_GRADIENT)

    def norm_linear(
        self,
        stream: Stream,
        norm: Layer | None,
        layer: Any,
        activation: Layer | None = None,
        dropout: Dropout | None = None,
    ) -> tuple[Stream, Any]:
        stream, normed = self.normed(stream, norm, self.dtype)
        if activation:
            return stream, _Hidden(normed, self._in_fp8(layer), activation.__name__, dropout)
        return stream, _Linear.apply(normed, self._in_fp8(layer))

    def add_linear(self, stream: Stream, x: Any, layer: Any, dropout: Dropout | None = None) -> Stream:
        if isinstance(x, _Hidden):
            return _Mlp.apply(stream, x.normed, x, self._in_fp8(layer), dropout)
        return DeferredAdd(stream, _Linear.apply(x, self._in_fp8(layer)), layer, dropout)
