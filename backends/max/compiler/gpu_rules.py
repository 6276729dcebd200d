"""Rules for the Mojo operations that only a GPU has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from max.dtype import DType
from max.graph import BufferValue, Dim, TensorType, TensorValue, ops

from tenfold.backends.max.compiler.rules import RULES, Result, aten
from tenfold.backends.max.traces.gpu_operations import ours

_BLOCKS = 1024  # enough to fill a large card


def _floats(out: Result, *shape: Dim | int) -> TensorType:
    return TensorType(DType.float32, shape, out.device)


def _call(
    name: str, out: Result, given: Sequence[Any], types: Sequence[TensorType], **parameters: Any
) -> list[TensorValue]:
    return [result.tensor for result in ops.custom(f"tenfold_{name}", out.device, given, types, parameters)]


def _rows(x: TensorValue) -> TensorValue:
    return ops.flatten(x, 0, -2)


def vendor_matmul(out: Result, left: TensorValue, right: TensorValue, transposed: Sequence[bool]) -> TensorValue:
    sides = dict(zip(("left_transposed", "right_transposed"), transposed, strict=True))
    return _call("vendor_matmul", out, [left, right], [out.type], **sides)[0]


def add_weight_gradient(sums: BufferValue, left: TensorValue, right: TensorValue) -> None:
    ops.inplace_custom("tenfold_add_weight_gradient", sums.device, [sums, left, right])


def column_sums(out: Result, x: TensorValue, most_parts: int = 256) -> TensorValue:
    """Over every axis but the last."""
    columns = int(x.shape[-1])
    types = [_floats(out, columns), _floats(out, max(16, min(most_parts, 256 * _BLOCKS // columns)), columns)]
    sums = _call("column_sums", out, [_rows(x)], types, aligned=columns % 8 == 0)[0]
    return out.operand(sums).reshape(out.shape)


def _norm(out: Result, x: TensorValue, gain: TensorValue, bias: Any, eps: float, centred: bool) -> list[TensorValue]:
    floats, rows = replace(out, dtype=DType.float32), _rows(x)
    bias = ops.broadcast_to(floats.operand(0), gain.shape) if bias is None else bias
    types = [TensorType(out.dtype, rows.shape, out.device), _floats(out, rows.shape[0], 2)]
    given = [rows, gain, bias, floats.operand(eps).reshape([1])]
    output, figures = _call("norm", out, given, types, width=int(x.shape[-1]), centred=centred)
    return [output.reshape(out.shape), figures.reshape([*out.shape[:-1], 2])]


def _norm_backward(
    out: Result,
    gradient: TensorValue,
    x: TensorValue,
    figures: TensorValue,
    gain: TensorValue,
    centred: bool,
    added: Any,
) -> list[TensorValue]:
    width, adds = int(x.shape[-1]), added is not None
    given = [*map(_rows, (gradient, x, figures)), gain, _rows(added if adds else x)]
    types = [given[1].type, _floats(out, _BLOCKS, 2 * width)]
    d_x, partial_sums = _call("norm_backward", out, given, types, width=width, centred=centred, adds=adds)
    sums = column_sums(replace(out, shape=[Dim(2 * width)]), partial_sums, most_parts=32)
    return [d_x.reshape(out.shape), *ops.split(sums, [width, width])]


def _summed_loss(out: Result, logits: TensorValue, targets: TensorValue) -> TensorValue:
    given = [_rows(logits), ops.flatten(targets)]
    (losses,) = _call("losses", out, given, [_floats(out, given[0].shape[0])], vocab=int(logits.shape[-1]))
    return RULES[aten.sum.default](out, losses)


def _loss_backward(out: Result, logits: TensorValue, targets: TensorValue, weight: TensorValue) -> TensorValue:
    given = [_rows(logits), ops.flatten(targets), weight.reshape([1])]
    return _call("loss_backward", out, given, [given[0].type], vocab=int(logits.shape[-1]))[0].reshape(out.shape)


def _packed_attention(out: Result, qkv: TensorValue, heads: int, dim: int) -> list[TensorValue]:
    return _call("packed_attention", out, [qkv], [out.type, _floats(out, out.shape[0], heads, out.shape[1])])


GPU_RULES: dict[Any, Callable[..., Any]] = {
    ours.norm.default: _norm,
    ours.norm_backward.default: _norm_backward,
    ours.summed_loss.default: _summed_loss,
    ours.loss_backward.default: _loss_backward,
    ours.packed_attention.default: _packed_attention,
    ours.packed_attention_backward.default: (
        lambda out, *given: _call("packed_attention_backward", out, given, [out.type, given[-1].type])[0]
    ),
}
