"""A guess at a user's attention, from its first layer: which rows are which head's, and its positions and scale."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.model.config import ModelConfig
from tenfold.model.operations import rotary_angles
from tenfold.model.recognition.stages import Stage, stages_of
from tenfold.model.recognition.trace import MismatchError, Subject, Trace, difference, expect

ROUNDED = 1e-6  # for values that a constant in fp32 has entered
_TINY = 1e-20  # so far below a norm's epsilon that QK-norm is linear


class Layout(NamedTuple):
    switches: dict[str, Any]
    rows: tuple[int, ...]  # of their stacked projections, in our order
    gains: list[tuple[int, tuple[int, ...]]]  # for the query's and the key's norm: which of theirs, and its order


def _operands(stage: Stage, length: int) -> list[Tensor]:
    """Query, key and value as the two matmuls take them, each (heads, time, channels)."""
    scores, mixes = stage.of("scores"), stage.of("mix")
    expect(
        scores and len(scores) == len(mixes) == len(stage.of("softmax")),
        "no softmax attention follows a projection",
        stage.place,
    )
    sides = [[e.values[0] for e in scores], [e.values[1].mT for e in scores], [e.values[1] for e in mixes]]
    shapes = {tensor.shape[-2:] for side in sides for tensor in side}
    expect(len(shapes) == 1 and shapes.pop()[0] == length, "its heads have other shapes than ours", scores[0].place)
    return [torch.cat([tensor.reshape(-1, *tensor.shape[-2:]) for tensor in side]) for side in sides]


def _rows(subject: Subject, tokens: Tensor, qkv: Stage, out: Stage) -> list[Tensor]:
    """Each row of the projection is made to give its own number at position 0, where nothing is rotated."""
    sources, first = [source for source in (qkv.weight, qkv.bias) if source], qkv.input[0]
    kept = {name: subject.weights[name].clone() for source in sources for name in source.names}
    shapes, numbers = subject.config.facts.shapes, torch.arange(1.0, 1 + len(qkv.weight.stack(kept)), dtype=first.dtype)
    seen = []
    for codes in (torch.ones_like(numbers), numbers):
        planted = qkv.weight.unstack(_TINY * codes[:, None] * first / first.square().sum(), shapes)
        for name in kept:
            subject.weights[name].copy_(planted.get(name, torch.zeros(())))
        subject.run(tokens, trace := Trace(subject, records=True, until=out.weight.names[0]))
        seen.append([side[:, 0] for side in _operands(stages_of(trace.events)[1][0], len(qkv.input))])
    for name, weight in kept.items():
        subject.weights[name].copy_(weight)
    return [(coded / plain).nan_to_num(0, 0, 0).round().long() - 1 for plain, coded in zip(*seen, strict=True)]


def _is_multiple(found: Tensor, of: Tensor) -> bool:
    return difference(found, of * (found.norm() / of.norm())) < ROUNDED


def _pairing(ours: Tensor, theirs: Tensor, place: str) -> tuple[Tensor, Tensor]:
    """From one head at position 1: the order of channels that puts pairs as ours lie, and each pair's angle."""
    channels = torch.arange(len(ours))
    for pairs in (channels.view(2, -1), channels.view(-1, 2).T) if len(ours) % 2 == 0 else ():
        for order in (pairs, pairs.flip(0)):
            turns = torch.complex(*theirs[order]) / torch.complex(*ours[order])
            if _is_multiple(turns.abs(), torch.ones_like(turns.abs())) and abs(turns[0].angle() - 1) < ROUNDED:
                return order.flatten(), turns.angle()
    raise MismatchError("its queries change on the way to attention, and not by rotary positions as ours", place)


def _frequencies(angles: Tensor, config: ModelConfig, place: str) -> dict[str, Any]:
    pairs = len(angles)
    expect(pairs > 1 and bool((angles > 1e-12).all()), "it rotates only a part of each head", place)
    base, scaled_base = (float(angles[index] ** (-pairs / index)) for index in (pairs - 1, 1))
    scaled_base = float(f"{scaled_base:.4g}")
    factor = float(f"{scaled_base ** (1 / pairs - 1) / angles[-1]:.4g}")
    guesses: list[dict[str, Any]] = [{"rotary_base": float(f"{base:.{digits}g}")} for digits in (3, 7)]
    for context in (config.context, *(2**power for power in range(3, 18))) if factor > 0 else ():
        guesses.append({"rotary_base": scaled_base, "rotary_factor": factor, "rotary_context": context})
    for guess in guesses:
        tried = replace(config, **guess)
        cos, sin = rotary_angles(torch.ones(1, 1), 2 * pairs, tried.rotary_base, torch.float64, tried)
        if (torch.atan2(sin, cos).flatten() / angles - 1).abs().max() < ROUNDED:
            return guess | {"positions": "rotary"}
    raise MismatchError("its rotary frequencies are neither the usual ones nor Llama 3's", place)


def read_layout(subject: Subject, tokens: Tensor, qkv: Stage, out: Stage, config: ModelConfig) -> Layout:
    """`config` has all that is known without attention."""
    their_query, their_key, _ = _operands(qkv, len(qkv.input))
    place, projected = qkv.of("scores")[0].place, qkv.output(subject.weights)
    query, key, value = _rows(subject, tokens, qkv, out)
    (heads, size), group = query.shape, int((key == key[0]).all(dim=1).sum())
    rows = [query, key[::group], value[::group]]
    is_whole = torch.cat(rows).flatten().sort().values.tolist() == list(range(projected.size(1)))
    expect(is_whole, "its heads are not the projection's rows, each taken once", place)

    first, gains = [projected[:, query[0]], projected[:, key[0]]], []
    if norms := qkv.of("gain"):
        expect(
            [subject.weights[e.name].shape for e in norms] == [(size,)] * 2, "its QK-norm is not ours", norms[0].place
        )
        for side, (own, theirs) in enumerate(((query[0], their_query), (key[0], their_key))):
            ranks = own.argsort().argsort()
            made = [F.rms_norm(first[side], (size,), subject.weights[e.name][ranks], config.norm_eps) for e in norms]
            which = int(_is_multiple(theirs[0, 0], made[1][0]))
            first[side] = made[which]
            gains.append((which, ranks))

    switches: dict[str, Any] = {"heads": heads, "qk_norm": bool(norms)}
    switches["kv_heads"], switches["head_size"] = (
        (heads // group if group > 1 else None),
        (None if heads * size == config.width else size),
    )
    order = torch.arange(size)
    if not _is_multiple(their_query[0], first[0]):
        order, angles = _pairing(first[0][1], their_query[0, 1], place)
        switches |= _frequencies(angles, config, place)
    scale = float(qkv.of("softmax")[0].values[0].flatten()[0] / (first[0][0] @ first[1][0]))
    expect(0 < scale < math.inf, "its scores are not a multiple of query times key", place)
    switches["attention_scale"] = None if math.isclose(scale, size**-0.5, rel_tol=2e-7) else float(f"{scale:.9g}")
    ordered = torch.cat([rows[0][:, order], rows[1][:, order], rows[2]]).flatten()
    return Layout(switches, tuple(ordered.tolist()), [(which, tuple(ranks[order].tolist())) for which, ranks in gains])
