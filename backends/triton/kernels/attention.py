"""Causal flash attention, forward and backward, for cards whose PyTorch has no fused one.

Scores exist one tile at a time, where the unfused form moves time x time floats for each head several times over.
Backward is two kernels, so that no two blocks add to the same gradient. Tensors are (rows, time, heads, head_dim), with
any stride between tokens. Keys may be grouped, and a head has at most 128 channels.

On a Radeon most of a loop's instructions are not matmuls, so in 16 bits the `RDNA4` variants take some shortcuts
around them. docs/radeon.md has the counts. The code for other cards does not depend on them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.hardware.device import forces_portable_kernels
from tenfold.backends.triton.kernels.dropout import dropout_arguments, keys_at
from tenfold.backends.triton.kernels.fp8 import fp8_factor, record_amax, store
from tenfold.backends.triton.kernels.launch import Value, amd_card, is_interpreted, launch, tiling_of
from tenfold.model.dropout import Dropout
from tenfold.model.masks import KeyMask
from tenfold.model.operations import Visible

MAX_HEAD_DIM = 128
# Each is the positions in a block, the positions that it loads in each loop step, its warps and its pipeline stages.
_FORWARD, _QUERIES, _KEYS = (64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2)
_HIDDEN, _LOG2_E = tl.constexpr(-1e30), tl.constexpr(1.4426950408889634)
# Padding can hide a whole tile. Its score is then the running maximum, and must cancel against itself once scaled.
_PADDED = tl.constexpr(-1e7)


class Destination(NamedTuple):
    """The tensors that a kernel writes one gradient to. The views have the strides of that gradient's input."""

    values: Tensor | None
    fp8_values: Tensor | None = None
    state: Tensor | None = None
    d_bias: Tensor | None = None  # a bias's gradient, to which the sum over the tokens is added


@triton.jit
def _head(tensor: Value, head: Value, heads: Value, time: Value, stride: Value, DIM: tl.constexpr) -> Value:
    """Return a pointer to a head's first token. `head` is numbered across all rows of the batch."""
    return tensor + (head // heads).to(tl.int64) * time * stride + head % heads * DIM


@triton.jit
def _tile(
    head: Value, first: Value, time: Value, stride: Value, COUNT: tl.constexpr, DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    position, channel = tl.arange(0, COUNT)[:, None], tl.arange(0, CHANNELS)[None, :]
    pointers = head + tl.cast(first, tl.int64) * stride + (position * stride + channel)
    return pointers, (position < time - first) & (channel < DIM)


@triton.jit
def _load(
    head: Value, first: Value, time: Value, stride: Value, COUNT: tl.constexpr, DIM: tl.constexpr,
    CHANNELS: tl.constexpr, IS_WHOLE: tl.constexpr = False,
) -> Value:  # fmt: skip
    """Load a tile of one head. `IS_WHOLE` promises that it ends before `time`, which saves the bounds check."""
    pointers, mask = _tile(head, first, time, stride, COUNT, DIM, CHANNELS)
    if IS_WHOLE:
        mask = tl.arange(0, CHANNELS)[None, :] < DIM
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _store(
    tensor: Value, fp8_out: Value, state: Value, d_bias: Value, values: Value, head: Value, heads: Value, first: Value,
    time: Value, stride: Value, DIM: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask = _tile(
        _head(0, head, heads, time, stride, DIM), first, time, stride, values.shape[0], DIM, values.shape[1]
    )
    record_amax(state, store(tensor, fp8_out, fp8_factor(state), offsets, values, mask))
    if d_bias is not None:
        channel = tl.arange(0, values.shape[1])
        tl.atomic_add(d_bias + head % heads * DIM + channel, tl.sum(values, 0), mask=channel < DIM, sem="relaxed")


@triton.jit
def _round_to_bf16(values: Value) -> Value:
    """Round to nearest, with ties away from zero. RDNA4 has no such instruction, and Triton's cast takes five."""
    return ((values.to(tl.uint32, bitcast=True) + 0x8000) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _dot(
    left: Value, right: Value, addend: Value = None, RDNA4: tl.constexpr = False, TRANSPOSED: tl.constexpr = False
) -> Value:  # fmt: skip
    """Return `left @ right + addend`. `TRANSPOSED` changes only how the result is laid out among the threads."""
    if RDNA4 and left.dtype == tl.float32 and right.dtype == tl.bfloat16:
        left = _round_to_bf16(left)
    left = left.to(right.dtype)
    if TRANSPOSED:
        if addend is not None:
            addend = tl.trans(addend)
        product = tl.trans(tl.dot(tl.trans(right), tl.trans(left), addend, input_precision="ieee"))
    else:
        product = tl.dot(left, right, addend, input_precision="ieee")
    return product


@triton.jit
def _block_dropout_keys(
    token_keys: Value, channel_keys: Value, head: Value, heads: Value, rows: Value, time: Value
) -> Value:
    """Return the dropout keys of a block's positions, multiplied by the head's key."""
    if token_keys is None:
        return 0
    else:  # noqa: RET505  (Triton would compile what follows a return)
        return (keys_at(token_keys + head // heads * time, rows, time) * tl.load(channel_keys + head % heads))[:, None]


@triton.jit
def _kept(token_keys: Value, row: Value, block_keys: Value, others: Value, time: Value, threshold: Value) -> Value:
    """Return dropout's mask for a tile. The keys of two positions multiply, so a transposed tile works alike."""
    return block_keys * keys_at(token_keys + row * time, others, time)[None, :] >= threshold


@triton.jit
def _last_queries(last_query: Value, row: Value, keys: Value, time: Value, IS_WHOLE: tl.constexpr = False) -> Value:
    """Load, for some keys of a row, the last query that the padding mask lets see each."""
    if IS_WHOLE:
        last = tl.load(last_query + row * time + keys)
    else:
        last = tl.load(last_query + row * time + keys, mask=keys < time, other=time)
    return last


@triton.jit
def _attention_forward(
    q: Value, k: Value, v: Value, out: Value, lse: Value, time: Value, heads: Value, group: Value, q_stride: Value,
    k_stride: Value, v_stride: Value, scale: Value, DIM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    STEP: tl.constexpr, token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value, last_query: Value,
    RDNA4: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """The scores and their log-sum-exp (`lse`) are in base two. Only the tiles on the diagonal need the causal mask."""
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1)  # longest rows first
    k = _head(k, head // group, heads // group, time, k_stride, DIM)
    v = _head(v, head // group, heads // group, time, v_stride, DIM)
    queries = _load(_head(q, head, heads, time, q_stride, DIM), start, time, q_stride, BLOCK, DIM, CHANNELS)
    rows = start + tl.arange(0, BLOCK)
    row_max, row_sum = tl.full((BLOCK,), _HIDDEN, tl.float32), tl.zeros((BLOCK,), tl.float32)
    result, scale = tl.zeros((BLOCK, CHANNELS), tl.float32), scale * _LOG2_E
    block_keys = _block_dropout_keys(token_keys, channel_keys, head, heads, rows, time)
    BY_COLUMN: tl.constexpr = RDNA4 and not TRANSPOSED  # a sum across threads is slow, so it waits until the end
    if BY_COLUMN:
        row_sum = tl.zeros((BLOCK, STEP), tl.float32)
    for masked in tl.static_range(2):
        for first in range(masked * start, start + masked * BLOCK, STEP):
            keys = _load(k, first, time, k_stride, STEP, DIM, CHANNELS, RDNA4 and not masked)
            scores = _dot(queries, tl.trans(keys), None, RDNA4, TRANSPOSED)
            if last_query is not None:
                last = _last_queries(last_query, head // heads, first + tl.arange(0, STEP), time, RDNA4 and not masked)
                scores = tl.where(rows[:, None] <= last[None, :], scores, _PADDED)
            if masked:
                scores = tl.where(first + tl.arange(0, STEP)[None, :] <= rows[:, None], scores, _HIDDEN)
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale[:, None] + weights if BY_COLUMN else row_sum * rescale + tl.sum(weights, 1)
            if token_keys is not None:
                kept = _kept(token_keys, head // heads, block_keys, first + tl.arange(0, STEP), time, threshold)
                weights = tl.where(kept, weights, 0.0)
            values = _load(v, first, time, v_stride, STEP, DIM, CHANNELS, RDNA4 and not masked)
            result = _dot(weights, values, result * rescale[:, None], RDNA4, TRANSPOSED)
    if BY_COLUMN:
        row_sum = tl.sum(row_sum, 1)
    _store(out, None, None, None, result * (keep_scale / row_sum)[:, None], head, heads, start, time, heads * DIM, DIM)
    tl.store(lse + head.to(tl.int64) * time + rows, row_max + tl.log2(row_sum), mask=rows < time)


@triton.jit
def _attention_queries(
    q: Value, k: Value, v: Value, out: Value, d_out: Value, lse: Value, deltas: Value, d_q: Value, q_fp8: Value,
    state: Value, d_q_bias: Value, time: Value, heads: Value, group: Value, q_stride: Value, k_stride: Value,
    v_stride: Value, scale: Value, DIM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    token_keys: Value, channel_keys: Value, threshold: Value, keep_scale: Value, last_query: Value, RDNA4: tl.constexpr,
) -> None:  # fmt: skip
    start, head, dense = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1), heads * DIM
    k = _head(k, head // group, heads // group, time, k_stride, DIM)
    v = _head(v, head // group, heads // group, time, v_stride, DIM)
    queries = _load(_head(q, head, heads, time, q_stride, DIM), start, time, q_stride, BLOCK, DIM, CHANNELS)
    gradient = _load(_head(d_out, head, heads, time, dense, DIM), start, time, dense, BLOCK, DIM, CHANNELS)
    outputs = _load(_head(out, head, heads, time, dense, DIM), start, time, dense, BLOCK, DIM, CHANNELS)
    rows, delta = start + tl.arange(0, BLOCK), tl.sum(gradient.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(deltas + head.to(tl.int64) * time + rows, delta, mask=rows < time)
    row_lse = tl.load(lse + head.to(tl.int64) * time + rows, mask=rows < time, other=0.0)
    result = tl.zeros((BLOCK, CHANNELS), tl.float32)
    block_keys = _block_dropout_keys(token_keys, channel_keys, head, heads, rows, time)
    for masked in tl.static_range(2):
        for first in range(masked * start, start + masked * BLOCK, STEP):
            keys = _load(k, first, time, k_stride, STEP, DIM, CHANNELS, RDNA4 and not masked)
            scores = _dot(queries, tl.trans(keys)) * (scale * _LOG2_E) - row_lse[:, None]
            values = _load(v, first, time, v_stride, STEP, DIM, CHANNELS, RDNA4 and not masked)
            d_weights = _dot(gradient, tl.trans(values))
            if last_query is not None:
                last = _last_queries(last_query, head // heads, first + tl.arange(0, STEP), time, RDNA4 and not masked)
                scores = tl.where(rows[:, None] <= last[None, :], scores, _HIDDEN)
            if masked:
                scores = tl.where(first + tl.arange(0, STEP)[None, :] <= rows[:, None], scores, _HIDDEN)
            if token_keys is not None:
                kept = _kept(token_keys, head // heads, block_keys, first + tl.arange(0, STEP), time, threshold)
                d_weights = tl.where(kept, d_weights * keep_scale, 0.0)
            result = _dot(tl.exp2(scores) * (d_weights - delta[:, None]), keys, result, RDNA4)
    _store(d_q, q_fp8, state, d_q_bias, result * scale, head, heads, start, time, q_stride, DIM)


@triton.jit
def _attention_keys(
    q: Value, k: Value, v: Value, d_out: Value, lse: Value, deltas: Value, d_k: Value, k_fp8: Value, k_state: Value,
    d_k_bias: Value, d_v: Value, v_fp8: Value, v_state: Value, d_v_bias: Value, time: Value, heads: Value, group: Value,
    q_stride: Value, k_stride: Value, v_stride: Value, scale: Value, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr, ONLY: tl.constexpr, token_keys: Value, channel_keys: Value,
    threshold: Value, keep_scale: Value, last_query: Value, RDNA4: tl.constexpr,
) -> None:  # fmt: skip
    start, key_head, key_heads = tl.program_id(0) * BLOCK, tl.program_id(1), heads // group
    keys = _load(_head(k, key_head, key_heads, time, k_stride, DIM), start, time, k_stride, BLOCK, DIM, CHANNELS)
    values = _load(_head(v, key_head, key_heads, time, v_stride, DIM), start, time, v_stride, BLOCK, DIM, CHANNELS)
    d_keys, d_values = tl.zeros((BLOCK, CHANNELS), tl.float32), tl.zeros((BLOCK, CHANNELS), tl.float32)
    if last_query is not None:
        last = _last_queries(last_query, key_head // key_heads, start + tl.arange(0, BLOCK), time)
    for member in range(group):
        head = key_head * group + member
        head_q = _head(q, head, heads, time, q_stride, DIM)
        head_d_out = _head(d_out, head, heads, time, heads * DIM, DIM)
        block_keys = _block_dropout_keys(token_keys, channel_keys, head, heads, start + tl.arange(0, BLOCK), time)
        for later in tl.static_range(2):
            for first in range(start + later * BLOCK, time if later else start + BLOCK, STEP):
                query_at = first + tl.arange(0, STEP)
                if ONLY == "keys":  # this finishes before the queries load, or Triton 3.5 spills registers
                    gradient = _load(head_d_out, first, time, heads * DIM, STEP, DIM, CHANNELS)
                    d_weights = _dot(values, tl.trans(gradient))
                queries = _load(head_q, first, time, q_stride, STEP, DIM, CHANNELS)
                if ONLY != "keys":
                    gradient = _load(head_d_out, first, time, heads * DIM, STEP, DIM, CHANNELS)
                row_lse = tl.load(lse + head.to(tl.int64) * time + query_at, mask=query_at < time, other=0.0)
                delta = tl.load(deltas + head.to(tl.int64) * time + query_at, mask=query_at < time, other=0.0)
                scores = _dot(keys, tl.trans(queries)) * (scale * _LOG2_E) - row_lse[None, :]
                if ONLY != "keys":
                    d_weights = _dot(values, tl.trans(gradient))
                if last_query is not None:
                    scores = tl.where(query_at[None, :] <= last[:, None], scores, _HIDDEN)
                if not later:
                    scores = tl.where(start + tl.arange(0, BLOCK)[:, None] <= query_at[None, :], scores, _HIDDEN)
                weights = tl.exp2(scores)
                if token_keys is None:
                    d_values = _dot(weights, gradient, d_values, RDNA4)
                else:
                    kept = _kept(token_keys, head // heads, block_keys, query_at, time, threshold)
                    d_values = _dot(tl.where(kept, weights, 0.0), gradient, d_values, RDNA4)
                    d_weights = tl.where(kept, d_weights * keep_scale, 0.0)
                d_keys = _dot(weights * (d_weights - delta[None, :]), queries, d_keys, RDNA4)
    if ONLY != "values":  # the work for what is not stored is compiled away
        _store(d_k, k_fp8, k_state, d_k_bias, d_keys * scale, key_head, key_heads, start, time, k_stride, DIM)
    if ONLY != "keys":
        _store(d_v, v_fp8, v_state, d_v_bias, d_values * keep_scale, key_head, key_heads, start, time, v_stride, DIM)


def _amd_tiling(kernel: Any, row_bytes: int) -> tuple[int, int, int]:
    """Return the block size, step and warps.

    On RDNA4 a warp takes 16 rows, and in a smaller block the warps repeat each other's matmuls.
    """
    name = {_attention_forward: "attention", _attention_queries: "attention's queries"}.get(kernel, "attention's keys")
    # The first candidate is the largest that spills no registers.
    if not amd_card().startswith("gfx12") or row_bytes > 256:
        side = 32 if row_bytes <= 128 and not amd_card().startswith("gfx11") else 16
        return tiling_of(name, ((side, side, 4), (64, 16, 4), (32, 16, 2)))
    if row_bytes > 128 and kernel is _attention_keys:
        return tiling_of(name, ((128, 16, 8), (64, 16, 4), (32, 16, 2)))
    if row_bytes > 128 or kernel is _attention_keys:
        return tiling_of(name, ((64, 16, 4), (128, 16, 8), (64, 32, 4)))
    return tiling_of(name, ((64, 32, 4), (128, 32, 8), (64, 64, 4)))


def _holds_columns_in_threads() -> bool:
    """Return whether each thread of an RDNA4 card gets a column of a matmul's result, as before Triton 3.6.

    The maximum of a row of scores then takes hundreds of instructions, unless the matmul is transposed. An NVIDIA card
    that stands in for a Radeon runs that form too.
    """
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    return version < (3, 6) or (forces_portable_kernels() and not torch.version.hip)


def _launch_attention(
    kernel: Any, tuned: tuple[int, int, int, int], heads: int, masks: dict[str, Any], *tensors: Any, **constants: str
) -> None:
    (q, k, v), (rows, time, _, dim) = tensors[:3], tensors[0].shape
    channels = max(16, triton.next_power_of_2(dim))
    row_bytes = channels * q.itemsize
    block, step, warps, stages = tuned if row_bytes <= 128 else (64, 64, 4, 2) if row_bytes <= 256 else (32, 32, 4, 2)
    if amd_card():
        (block, step, warps), stages = _amd_tiling(kernel, row_bytes), 1
    elif time <= 32 and row_bytes <= 128:  # short questions would fill at most a quarter of the usual tile
        block, step, warps, stages = 32, 32, 2, 1
    block, step = (128, 64) if is_interpreted(q) else (block, step)
    sizes = time, q.size(2), q.size(2) // k.size(2), q.stride(1), k.stride(1), v.stride(1), dim**-0.5
    tiling = {"DIM": dim, "CHANNELS": channels, "BLOCK": block, "STEP": step, "num_warps": warps, "num_stages": stages}
    variant = {"RDNA4": amd_card().startswith("gfx12") and q.itemsize == 2}
    if kernel is _attention_forward:  # for a wider head, the transposed form spills registers
        variant["TRANSPOSED"] = variant["RDNA4"] and row_bytes <= 128 and _holds_columns_in_threads()
    launch(kernel, (triton.cdiv(time, block), rows * heads), *tensors, *sizes, **tiling | variant | masks | constants)


def _mask_arguments(dropout: Dropout | None, mask: KeyMask | None) -> dict[str, Any]:
    return dropout_arguments(dropout) | {"last_query": None if mask is None else mask.last_query}


def attend(
    q: Tensor, k: Tensor, v: Tensor, dropout: Dropout | None = None, mask: KeyMask | None = None
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log-sum-exp of the scores, which the backward pass needs."""
    out, lse = q.new_empty(q.shape), torch.empty(q.size(0), q.size(2), q.size(1), device=q.device)
    _launch_attention(_attention_forward, _FORWARD, q.size(2), _mask_arguments(dropout, mask), q, k, v, out, lse)
    return out, lse


def attend_backward(
    d_out: Tensor,
    forward: Sequence[Tensor],
    destinations: Sequence[Destination],
    dropout: Dropout | None = None,
    mask: KeyMask | None = None,
) -> None:
    """Write the gradients of q, k and v to `destinations`. `forward` is q, k, v and the two results of `attend`."""
    (q, k, v, out, lse), d_out = forward, d_out.contiguous()
    deltas, masks = torch.empty_like(lse), _mask_arguments(dropout, mask)
    _launch_attention(
        _attention_queries, _QUERIES, q.size(2), masks, q, k, v, out, d_out, lse, deltas, *destinations[0]
    )
    # RDNA4's registers cannot hold both gradients of a wide head. Two launches cost a fifth matmul.
    for only in ("keys", "values") if amd_card().startswith("gfx12") and q.size(3) * q.itemsize > 128 else ("",):
        tensors = q, k, v, d_out, lse, deltas, *destinations[1], *destinations[2]
        _launch_attention(_attention_keys, _KEYS, k.size(2), masks, *tensors, ONLY=only)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: Dropout | None, mask: KeyMask | None) -> Tensor:
        out, lse = attend(q, k, v, dropout, mask)
        ctx.dropout, ctx.mask = dropout, mask
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = tuple(like.new_empty_strided(like.shape, like.stride()) for like in saved[:3])
        attend_backward(d_out, saved, [Destination(gradient) for gradient in gradients], ctx.dropout, ctx.mask)
        return *gradients, None, None


def _by_token(heads: Tensor) -> Tensor:
    """Return (rows, heads, time, head_dim) as (rows, time, heads, head_dim), copied only if its strides need it."""
    x = heads.transpose(1, 2)
    return x if x.stride() == (x.size(1) * x.stride(1), x.stride(1), x.size(3), 1) else x.contiguous()


def flash_attention(query: Tensor, key: Tensor, value: Tensor, visible: Visible, dropout: Dropout | None) -> Tensor:
    """Compute differentiable attention, with the signature of the model's `Attend`."""
    assert not isinstance(visible, Tensor), "the Triton attention is causal, and takes only a padding mask"
    return _Attention.apply(*map(_by_token, (query, key, value)), dropout, visible).transpose(1, 2)
