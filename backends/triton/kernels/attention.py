"""Causal flash attention, forward and backward, for cards whose PyTorch has no fused one.

Scores exist one tile at a time, where the written-out form moves time x time floats for each head several times over.
Backward is two kernels, so that no two blocks add to the same gradient. Tensors are (rows, time, heads, head_dim), with
any stride between tokens. Keys may be grouped, and a head has at most 128 channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tenfold.backends.triton.kernels.launch import Value, amd_card, is_interpreted, launch

MAX_HEAD_DIM = 128


@triton.jit
def _tile(
    head: Value, heads: Value, position: Value, time: Value, stride: Value, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[Value, Value]:  # fmt: skip
    """Offsets and mask (positions, channels). `head` counts on through all rows."""
    channel = tl.arange(0, CHANNELS)[None, :]
    token = (head // heads).to(tl.int64) * time + position[:, None]
    return token * stride + head % heads * DIM + channel, (position[:, None] < time) & (channel < DIM)


@triton.jit
def _load(
    tensor: Value, head: Value, heads: Value, position: Value, time: Value, stride: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> Value:  # fmt: skip
    offsets, mask = _tile(head, heads, position, time, stride, DIM, CHANNELS)
    return tl.load(tensor + offsets, mask=mask, other=0.0)


@triton.jit
def _store(
    tensor: Value, values: Value, head: Value, heads: Value, position: Value, time: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask = _tile(head, heads, position, time, heads * DIM, DIM, CHANNELS)
    tl.store(tensor + offsets, values, mask=mask)


@triton.jit
def _dot(left: Value, right: Value) -> Value:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _attention_forward(
    q: Value, k: Value, v: Value, out: Value, log_sums: Value, time: Value, heads: Value, group: Value, q_stride: Value,
    k_stride: Value, v_stride: Value, scale: Value, DIM: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1)  # the longest first
    own = start + tl.arange(0, BLOCK)
    queries = _load(q, head, heads, own, time, q_stride, DIM, CHANNELS)
    top, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for first in range(0, start + 1, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        keys = _load(k, head // group, heads // group, seen, time, k_stride, DIM, CHANNELS)
        values = _load(v, head // group, heads // group, seen, time, v_stride, DIM, CHANNELS)
        scores = tl.where(seen[None, :] <= own[:, None], _dot(queries, tl.trans(keys)) * scale, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        result = result * shrink[:, None] + _dot(weights, values)
    _store(out, result / total[:, None], head, heads, own, time, DIM, CHANNELS)
    tl.store(log_sums + head.to(tl.int64) * time + own, top + tl.log(total), mask=own < time)


@triton.jit
def _attention_queries(
    q: Value, k: Value, v: Value, out: Value, d_out: Value, log_sums: Value, deltas: Value, d_q: Value, time: Value,
    heads: Value, group: Value, q_stride: Value, k_stride: Value, v_stride: Value, scale: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK, tl.program_id(1)
    own = start + tl.arange(0, BLOCK)
    queries = _load(q, head, heads, own, time, q_stride, DIM, CHANNELS)
    gradient = _load(d_out, head, heads, own, time, heads * DIM, DIM, CHANNELS)
    outputs = _load(out, head, heads, own, time, heads * DIM, DIM, CHANNELS)
    delta = tl.sum(gradient.to(tl.float32) * outputs.to(tl.float32), 1)
    tl.store(deltas + head.to(tl.int64) * time + own, delta, mask=own < time)
    log_sum = tl.load(log_sums + head.to(tl.int64) * time + own, mask=own < time, other=0.0)
    result = tl.zeros((BLOCK, CHANNELS), tl.float32)
    for first in range(0, start + 1, BLOCK):
        seen = first + tl.arange(0, BLOCK)
        keys = _load(k, head // group, heads // group, seen, time, k_stride, DIM, CHANNELS)
        values = _load(v, head // group, heads // group, seen, time, v_stride, DIM, CHANNELS)
        scores = tl.where(seen[None, :] <= own[:, None], _dot(queries, tl.trans(keys)) * scale, -1e30)
        result += _dot(tl.exp(scores - log_sum[:, None]) * (_dot(gradient, tl.trans(values)) - delta[:, None]), keys)
    _store(d_q, result * scale, head, heads, own, time, DIM, CHANNELS)


@triton.jit
def _attention_keys(
    q: Value, k: Value, v: Value, d_out: Value, log_sums: Value, deltas: Value, d_k: Value, d_v: Value, time: Value,
    heads: Value, group: Value, q_stride: Value, k_stride: Value, v_stride: Value, scale: Value, DIM: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    start, key_head = tl.program_id(0) * BLOCK, tl.program_id(1)
    own = start + tl.arange(0, BLOCK)
    keys = _load(k, key_head, heads // group, own, time, k_stride, DIM, CHANNELS)
    values = _load(v, key_head, heads // group, own, time, v_stride, DIM, CHANNELS)
    d_keys, d_values = tl.zeros((BLOCK, CHANNELS), tl.float32), tl.zeros((BLOCK, CHANNELS), tl.float32)
    for member in range(group):
        head = key_head * group + member
        for first in range(start, time, BLOCK):
            seeing = first + tl.arange(0, BLOCK)
            queries = _load(q, head, heads, seeing, time, q_stride, DIM, CHANNELS)
            gradient = _load(d_out, head, heads, seeing, time, heads * DIM, DIM, CHANNELS)
            log_sum = tl.load(log_sums + head.to(tl.int64) * time + seeing, mask=seeing < time, other=0.0)
            delta = tl.load(deltas + head.to(tl.int64) * time + seeing, mask=seeing < time, other=0.0)
            scores = tl.where(own[:, None] <= seeing[None, :], _dot(keys, tl.trans(queries)) * scale, -1e30)
            weights = tl.exp(scores - log_sum[None, :])
            d_values += _dot(weights, gradient)
            d_keys += _dot(weights * (_dot(values, tl.trans(gradient)) - delta[None, :]), queries)
    _store(d_k, d_keys * scale, key_head, heads // group, own, time, DIM, CHANNELS)
    _store(d_v, d_values, key_head, heads // group, own, time, DIM, CHANNELS)


def _start(kernel: Any, heads: int, *tensors: Tensor) -> None:
    (q, k, v), (rows, time, _, dim) = tensors[:3], tensors[0].shape
    channels = max(16, triton.next_power_of_2(dim))
    block = 64 if channels * q.itemsize <= 256 else 32
    if amd_card():  # the largest that spills no registers
        block = 32 if channels * q.itemsize <= 128 and not amd_card().startswith("gfx11") else 16
    block = 128 if is_interpreted(q) else block
    sizes = time, q.size(2), q.size(2) // k.size(2), q.stride(1), k.stride(1), v.stride(1), dim**-0.5
    grid = triton.cdiv(time, block), rows * heads
    launch(kernel, grid, *tensors, *sizes, DIM=dim, CHANNELS=channels, BLOCK=block, num_stages=1 if amd_card() else 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sums = q.new_empty(q.shape), torch.empty(q.size(0), q.size(2), q.size(1), device=q.device)
        _start(_attention_forward, q.size(2), q, k, v, out, log_sums)
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v, out, log_sums), d_out = ctx.saved_tensors, d_out.contiguous()
        d_q, d_k, d_v, deltas = (like.new_empty(like.shape) for like in (q, k, v, log_sums))
        _start(_attention_queries, q.size(2), q, k, v, out, d_out, log_sums, deltas, d_q)
        _start(_attention_keys, k.size(2), q, k, v, d_out, log_sums, deltas, d_k, d_v)
        return d_q, d_k, d_v


def _by_token(heads: Tensor) -> Tensor:
    x = heads.transpose(1, 2)
    return x if x.stride() == (x.size(1) * x.stride(1), x.stride(1), x.size(3), 1) else x.contiguous()


def flash_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """The model's `Attend`."""
    assert visible is None, "the Triton attention is causal, and takes no mask"
    return _Attention.apply(*map(_by_token, (query, key, value))).transpose(1, 2)
