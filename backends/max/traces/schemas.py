"""Declares the Mojo kernels as operations that a trace can hold. `kernels/` has a Mojo operation for each name.

The tensor arguments are the operation's inputs, and it writes to those marked `!`. The other arguments are its
compile-time parameters, except that one with a leading underscore only determines the results' shapes and types.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ours: Any = torch.ops.tenfold_max
KERNEL_OPERATIONS: set[Any] = set()
ABSENT = (1,) * 5  # the shape of an absent tensor, since a MAX graph has no optional arguments

_library = torch.library.Library("tenfold_max", "FRAGMENT")
_DROPOUT = "Tensor? tokens, Tensor? channels, int threshold"
_TRANSFORM = (
    "Tensor qkv, Tensor? query_weight, Tensor? key_weight, Tensor? cos, Tensor? sin, "
    "int heads, int key_heads, int dim, float eps, float query_scale"
)
_MIX = "Tensor x, Tensor embedded, Tensor stream_weight, Tensor skip_weight, float stream_factor, float skip_factor"
_VALUE_ROWS = "Tensor table, Tensor tokens, Tensor weight, float factor, int width"
_Results = Callable[..., list[Tensor]]


def _kernel(signature: str) -> Callable[[_Results], _Results]:
    """Declare an operation. The decorated function takes its arguments by name, and returns empty results."""

    def define(results: _Results) -> _Results:
        name = _library.define(f"{results.__name__.lstrip('_')}({signature}) -> Tensor[]")
        operation = getattr(ours, name).default
        names = [argument.name for argument in operation._schema.arguments]

        def fake(*arguments: Any) -> list[Tensor]:
            return results(**dict(zip(names, arguments, strict=True)))

        torch.library.register_fake(operation, fake, lib=_library)
        KERNEL_OPERATIONS.add(operation)
        return results

    return define


def _by_token(like: Tensor, width: int = 0, dtype: torch.dtype | None = None, wanted: bool = True) -> Tensor:
    return like.new_empty((*like.shape[:-1], width or like.size(-1)) if wanted else ABSENT, dtype=dtype)


def present(results: list[Tensor]) -> list[Any]:
    """Replace each absent result with None."""
    return [None if result.shape == ABSENT else result for result in results]


@_kernel(
    "Tensor x, Tensor? branch, Tensor? branch_bias, Tensor? weight, Tensor? bias, float eps, bool centred, "
    f"{_DROPOUT}, int width, ScalarType dtype, ScalarType? _result"
)
def _add_norm(x: Tensor, branch: Any, weight: Any, _result: Any, **_: Any) -> list[Tensor]:
    total, statistics = _by_token(x, wanted=branch is not None), _by_token(x, 2, wanted=weight is not None)
    return [total, _by_token(x, dtype=_result, wanted=_result is not None), statistics]


@_kernel(
    "Tensor(a!)? d_weight, Tensor(b!)? d_bias, Tensor(c!)? d_branch_bias, Tensor? d_total, Tensor? d_normed, "
    f"Tensor? total, Tensor? statistics, Tensor? weight, bool centred, {_DROPOUT}, int width, ScalarType dtype, "
    "bool _has_branch"
)
def _add_norm_backward(d_total: Any, d_normed: Any, dtype: torch.dtype, _has_branch: bool, **_: Any) -> list[Tensor]:
    like = d_total if d_normed is None else d_normed
    return [_by_token(like, 0, torch.float32, d_normed is not None), _by_token(like, 0, dtype, _has_branch)]


@_kernel("Tensor x, Tensor weight, Tensor? bias")
def _linear(x: Tensor, weight: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x, len(weight))]


@_kernel("Tensor(a!) d_weight, Tensor(b!)? d_bias, Tensor gradient, Tensor x, Tensor weight, int width")
def _linear_backward(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


def _in_fp8(like: Tensor, width: int, padded_tokens: int) -> list[Tensor]:
    """Return an FP8 result and its transpose, which are both absent unless `padded_tokens` is set."""
    transposed = like.new_empty((width, padded_tokens) if padded_tokens else ABSENT, dtype=torch.uint8)
    return [_by_token(like, width, torch.uint8, wanted=padded_tokens > 0), transposed]


@_kernel(
    f"Tensor(a!) states, Tensor(b!)? d_bias, Tensor x, {_DROPOUT}, int result_copy, int bias_width, int _padded_tokens"
)
def _fp8_cast(x: Tensor, _padded_tokens: int, **_: Any) -> list[Tensor]:
    return _in_fp8(x, x.size(-1), _padded_tokens)


@_kernel("Tensor(a!) values, Tensor(b!) transposed, Tensor(c!) state, Tensor weight")
def _fp8_cast_weight(**_: Any) -> list[Tensor]:
    return []


@_kernel(
    "Tensor(a!) states, Tensor(b!)? d_weight, Tensor(c!)? d_bias, Tensor left, Tensor right, Tensor? bias, "
    f"Tensor? other, {_DROPOUT}, int left_copy, int right_copy, int result_copy, str activation, bool backward, "
    "int bias_width, int _padded_tokens, ScalarType? _result"
)
def _fp8_matmul(left: Tensor, right: Tensor, _padded_tokens: int, _result: Any, **_: Any) -> list[Tensor]:
    result = _by_token(left, len(right), _result, wanted=_result is not None)
    return [result, *_in_fp8(left, len(right), _padded_tokens)]


@_kernel(f"Tensor x, Tensor? bias, str kind, int width, {_DROPOUT}")
def _activate(x: Tensor, width: int, **_: Any) -> list[Tensor]:
    return [_by_token(x, width)]


@_kernel(f"Tensor(a!)? d_bias, Tensor gradient, Tensor x, Tensor? bias, str kind, int width, {_DROPOUT}")
def _activate_backward(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


@_kernel(f"{_MIX}, int width")
def _mix(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


@_kernel(
    f"Tensor(a!) d_embedded, Tensor(b!) d_stream_weight, Tensor(c!) d_skip_weight, Tensor gradient, {_MIX}, int width"
)
def _mix_backward(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


@_kernel(f"Tensor qkv, {_VALUE_ROWS}")
def _add_values(qkv: Tensor, width: int, **_: Any) -> list[Tensor]:
    return [_by_token(qkv, width)]


@_kernel(f"Tensor(a!) d_table, Tensor(b!) d_weight, Tensor d_qkv, {_VALUE_ROWS}")
def _add_values_backward(**_: Any) -> list[Tensor]:
    return []


@_kernel(
    f"Tensor(a!)? states, {_TRANSFORM}, {_DROPOUT}, Tensor? last_query, Tensor? values, "
    "int result_copy, int _padded_tokens"
)
def _packed_attention(qkv: Tensor, heads: int, key_heads: int, dim: int, **arguments: Any) -> list[Tensor]:
    """Return attention's output, its log-sum-exp, any transformed queries and keys, and any FP8 copy of the output."""
    transforms = arguments["query_weight"] is not None or arguments["cos"] is not None or arguments["query_scale"] != 1
    log_sum_exp = qkv.new_empty(len(qkv), heads, qkv.size(1), dtype=torch.float32)
    transformed = _by_token(qkv, (heads + key_heads) * dim, wanted=transforms)
    in_fp8 = _in_fp8(qkv, heads * dim, arguments["_padded_tokens"])
    return [_by_token(qkv, heads * dim), log_sum_exp, transformed, *in_fp8]


@_kernel(
    "Tensor(a!)? states, Tensor(b!)? d_bias, Tensor(c!)? d_query_weight, Tensor(d!)? d_key_weight, Tensor gradient, "
    f"Tensor output, Tensor log_sum_exp, Tensor? transformed, {_TRANSFORM}, {_DROPOUT}, Tensor? last_query, "
    "Tensor? values, int result_copy, int bias_width, int _padded_tokens"
)
def _packed_attention_backward(qkv: Tensor, _padded_tokens: int, **_: Any) -> list[Tensor]:
    """Return the packed gradient, and any FP8 copy of it. If there is a copy, only that may be read."""
    return [_by_token(qkv), *_in_fp8(qkv, qkv.size(-1), _padded_tokens)]


@_kernel(
    "Tensor(a!) loss_sum, Tensor(b!)? d_weight, Tensor(c!)? d_bias, Tensor x, Tensor weight, Tensor? bias, "
    "Tensor targets, Tensor? loss_weight, int vocab, int padded, float cap"
)
def _head_loss(x: Tensor, loss_weight: Any, **_: Any) -> list[Tensor]:
    return [_by_token(x, wanted=loss_weight is not None)]


@_kernel(
    "Tensor(a!) states, Tensor(b!) loss_sum, Tensor(c!) d_weight, Tensor(d!)? d_bias, Tensor x, Tensor weight, "
    "Tensor transposed_weight, Tensor? bias, Tensor targets, Tensor loss_weight, int input_copy, int weight_copy, "
    "int vocab, int padded, float cap"
)
def _fp8_head_loss(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


@_kernel(
    "Tensor x, Tensor? norm_weight, Tensor? norm_bias, float eps, bool centred, Tensor weight, Tensor? bias, "
    "str kind, int depth, int width, ScalarType _result"
)
def _norm_linear(x: Tensor, width: int, _result: torch.dtype, **_: Any) -> list[Tensor]:
    return [_by_token(x, width, _result)]


@_kernel("Tensor stream, Tensor x, Tensor weight, Tensor? bias, int depth, int width")
def _add_linear(stream: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(stream)]


@_kernel(f"Tensor(a!) keys, Tensor(b!) values, Tensor positions, {_TRANSFORM}, Tensor? new_values")
def _cached_attention(qkv: Tensor, heads: int, dim: int, **_: Any) -> list[Tensor]:
    return [_by_token(qkv, heads * dim)]


@_kernel("Tensor(a!) total, Tensor gradient")
def _add_squares(**_: Any) -> list[Tensor]:
    return []


@_kernel(
    "Tensor(a!) weight, Tensor(b!) gradient, Tensor(c!) mean, Tensor(d!) square, Tensor(e!)? cast, "
    "Tensor controls, Tensor squares"
)
def _adamw(**_: Any) -> list[Tensor]:
    return []


@_kernel(
    "Tensor(a!) weight, Tensor(b!) gradient, Tensor(c!) mean, Tensor(d!)? cast, Tensor controls, Tensor squares, "
    "ScalarType dtype"
)
def _muon(**_: Any) -> list[Tensor]:
    return []


@_kernel("Tensor(a!) anchor, Tensor words, ScalarType dtype, int dim, bool drops, bool has_mask, bool backward")
def _attention_in_place(**_: Any) -> list[Tensor]:
    return []


@_kernel(
    "Tensor(a!) gradient, Tensor(b!) d_query_weight, Tensor(c!) d_key_weight, Tensor x, Tensor weight, Tensor cos, "
    "Tensor sin, int dim, float eps"
)
def _transform_heads(x: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(x)]


@_kernel("Tensor(a!) anchor, Tensor words, ScalarType dtype")
def _users_kernel(**_: Any) -> list[Tensor]:
    return []


@_kernel("Tensor(a!) logits, Tensor targets, Tensor weight, int vocab")
def _loss_in_place(targets: Tensor, **_: Any) -> list[Tensor]:
    return [_by_token(targets, dtype=torch.float32)]
