"""A user's module as it runs in fp64: where its parameters act and on what, and whatever ours would never do."""

import random
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.modes import _EagerMode
from tenfold.model.own.module import traceable
from tenfold.model.own.source import _place_here
from tenfold.model.own.widening import call_widened, in_fp64

_MATMULS, _SOFTMAXES = ("mm", "addmm", "bmm", "baddbmm"), ("_softmax", "_safe_softmax")
_COPIES, _LOOKUPS = ("clone", "_to_copy"), ("embedding", "index", "index_select")
# Random values show any wrong use of these. They would not show a clamp that they never reach, or a test for one token.
_SMOOTH = {
    *(*_MATMULS, *_SOFTMAXES, *_COPIES, *_LOOKUPS, "cat", "stack", "repeat", "copy", "flip", "roll", "complex"),
    *("add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "erf", "tanh", "sigmoid"),
    *("gelu", "silu", "relu", "mean", "sum", "var", "std", "var_mean", "linalg_vector_norm", "native_layer_norm"),
    *("_fused_rms_norm", "masked_fill", "where", "tril", "triu", "constant_pad_nd"),
    "_scaled_dot_product_flash_attention_for_cpu",
}


class MismatchError(Exception):
    def __init__(self, what: str, place: str = "") -> None:
        super().__init__(f"{what} ({place})" if place else what)


def expect(condition: object, what: str, place: str = "") -> None:
    if not condition:
        raise MismatchError(what, place)


def difference(found: Tensor, expected: Tensor) -> float:
    """As a share of the expected tensor's norm. Only sizes of one may lie differently."""
    if found.numel() != expected.numel():
        return float("inf")
    share = float((found.reshape(expected.shape) - expected).norm() / expected.norm().clamp(min=1e-300))
    return share if share == share else float("inf")


class Event(NamedTuple):
    kind: str  # tokens, table, linear, bias, gain or shift, of a parameter; or scores, softmax, mix, add or dropout
    place: str
    name: str = ""  # the parameter's
    values: tuple[Tensor, ...] = ()  # what it acted on
    detail: Any = None  # a table's padding row, whether a matrix is (in, out), a bias's matrix, or a draw's number


@dataclass(frozen=True)
class _Mark:
    """What is known of one storage."""

    varies: bool = False  # with the tokens or the weights
    parameter: str = ""  # that it is, or is a copy of
    made_by: str = ""  # the matrix whose output it is
    draw: int | None = None  # of dropout
    oddity: MismatchError | None = None  # the first that its values depend on
    is_new: bool = True


class _Stop(BaseException):
    """Passes any handler in their code."""


@dataclass(eq=False)
class Trace(_EagerMode):
    """Dropout keeps everything, unless `masks` has what to multiply that draw's values by."""

    subject: "Subject"
    records: bool = False
    masks: Mapping[int, Tensor] = field(default_factory=dict)
    until: str = ""  # it stops at the first residual add after this matrix
    events: list[Event] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # of each draw

    def __post_init__(self) -> None:
        super().__init__()
        self.marks: Any = WeakIdKeyDictionary()
        for name, parameter in self.subject.weights.items():
            self.marks[parameter.untyped_storage()] = _Mark(True, name, is_new=False)
        self.is_due = False

    def mark_of(self, tensor: object) -> _Mark:
        unknown = _Mark(is_new=False)
        return self.marks.get(tensor.untyped_storage(), unknown) if isinstance(tensor, Tensor) else unknown

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        name, in_place = function.overloadpacket.__name__.rstrip("_"), function._schema.is_mutable
        tensors = [leaf for leaf in tree_leaves((given, named)) if isinstance(leaf, Tensor)]
        if in_place and not self.mark_of(tensors[0]).is_new:
            raise self._oddity("it changes its own state as it runs")
        if function is torch.ops.aten.bernoulli_.float:
            return self._draw(*given)
        if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name:
            raise self._oddity(f"it draws with {name}, which is not dropout")
        takes_values = not (name.endswith("_like") or name.startswith("new_"))
        marks = [self.mark_of(tensor) for tensor in tensors if takes_values]
        mark = _Mark(any(mark.varies for mark in marks), oddity=next((m.oddity for m in marks if m.oddity), None))
        if mark.varies and not function.is_view:
            mark = self._observe(name, given, mark)
        result = call_widened(function, given, named)
        if mark.varies and isinstance(result, bool | int | float):
            raise self._oddity("it decides by the values that it computes")
        storages = [tensor.untyped_storage() for tensor in tensors if name != "lift_fresh"]
        for made in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if in_place:
                self.marks[made.untyped_storage()] = replace(mark, draw=self.mark_of(made).draw)
            elif not any(made.untyped_storage() is storage for storage in storages):
                self.marks[made.untyped_storage()] = self._checked(name, tensors, made, mark)
        if in_place and mark.varies:
            self.marks[tensors[0].untyped_storage()] = self._checked(name, tensors, tensors[0], mark)
        if name in _SOFTMAXES and mark.varies:
            self._note("softmax", values=(given[0], result))
        return result

    def _oddity(self, what: str) -> MismatchError:
        return MismatchError(what, _place_here(self.subject.config.recipe.path))

    def _checked(self, name: str, tensors: list[Tensor], made: Tensor, mark: _Mark) -> _Mark:
        """An oddity counts only if the logits depend on it, and so not in the model's own loss."""
        if mark.oddity or not mark.varies:
            return mark
        on_tokens = any(self.mark_of(x).varies and not (x.is_floating_point() or x.is_complex()) for x in tensors)
        moves_tokens = name in (*_COPIES, "constant_pad_nd") and made.dtype in (torch.int32, torch.int64)
        if on_tokens and not (moves_tokens or name in _LOOKUPS):
            return replace(mark, oddity=self._oddity(f"it applies {name} to the tokens, as for a padding mask"))
        return mark if name in _SMOOTH else replace(mark, oddity=self._oddity(f"it uses {name}, and ours does not"))

    def _draw(self, noise: Tensor, kept: float) -> Tensor:
        """PyTorch then divides it by `kept`."""
        mask = self.masks.get(len(self.rates))
        self.marks[noise.untyped_storage()] = _Mark(draw=len(self.rates))
        self.rates.append(1 - kept)
        return noise.fill_(kept) if mask is None else noise.copy_(mask.reshape(noise.shape) * kept)

    def _note(self, kind: str, name: str = "", values: tuple[Tensor, ...] = (), detail: Any = None) -> None:
        if self.records or (kind == "add" and self.is_due):
            place = _place_here(self.subject.config.recipe.path)
            self.events.append(Event(kind, place, name, tuple(value.detach().clone() for value in values), detail))
        if kind == "add" and self.is_due:
            raise _Stop

    def _observe(self, name: str, given: Any, mark: _Mark) -> _Mark:
        """Before the operation, which may overwrite its input."""
        marks = [self.mark_of(value) for value in given]
        if name in _COPIES:
            return replace(mark, parameter=marks[0].parameter, made_by=marks[0].made_by)
        if name in _MATMULS:
            return self._matmul(given, marks, mark)
        if name in _LOOKUPS and marks[0].parameter:
            by_token = any(self.mark_of(leaf).varies for leaf in tree_leaves(given[1:]))
            padding = given[2] if name == "embedding" and len(given) > 2 and given[2] >= 0 else None
            self._note("tokens" if by_token else "table", marks[0].parameter, detail=padding)
        elif name in ("native_layer_norm", "_fused_rms_norm"):
            for kind, own in zip(("gain", "shift"), marks[2:], strict=False):
                if own.parameter:
                    self._note(kind, own.parameter)
        elif name in ("add", "mul"):
            self._elementwise(name, given[:2], marks[:2])
        return mark

    def _matmul(self, given: Any, marks: list[_Mark], mark: _Mark) -> _Mark:
        (left, right), matrix = given[-2:], marks[-1].parameter
        if matrix:
            self._note("linear", matrix, (left.flatten(0, -2),), right.stride(-1) == 1)
            if len(given) == 3 and marks[0].parameter:
                self._note("bias", marks[0].parameter, detail=matrix)
            self.is_due |= matrix == self.until
        elif marks[-1].varies and marks[-2].varies:
            sums_to_one = self.records and bool(((left.sum(dim=-1) - 1).abs() < 1e-6).all())
            self._note("mix" if sums_to_one else "scores", values=(left, right))
        return replace(mark, made_by=matrix)

    def _elementwise(self, name: str, given: Any, marks: list[_Mark]) -> None:
        for value, own, other in ((given[1], marks[0], marks[1]), (given[0], marks[1], marks[0])):
            if own.parameter and self.subject.weights[own.parameter].ndim > 1:
                self._note("table", own.parameter)
            elif own.parameter:
                kind = "gain" if name == "mul" else "bias" if other.made_by else "shift"
                self._note(kind, own.parameter, detail=other.made_by)
            elif own.draw is not None and name == "mul":
                expect(
                    given[0].shape == given[1].shape,
                    "its dropout takes whole channels",
                    _place_here(self.subject.config.recipe.path),
                )
                self._note("dropout", values=(value,), detail=own.draw)
        if name == "add" and all(own.varies and not own.parameter for own in marks):
            self._note("add", values=tuple(given))


@dataclass(frozen=True)
class Subject:
    """Their module in fp64, on weights that make every parameter matter."""

    config: OpaqueConfig
    module: nn.Module
    weights: dict[str, Tensor]

    def tokens(self, rows: int, length: int, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.config.vocab_size, (rows, length), generator=generator)

    def run(self, tokens: Tensor, trace: Trace, training: bool = True) -> Tensor:
        """The logits, or nothing if the trace stops it."""
        trace.marks[tokens.untyped_storage()] = _Mark(True, is_new=False)
        self.module.train(training)
        drawn = list(_other_generators())
        unfused = sdpa_kernel(SDPBackend.MATH) if trace.records else nullcontext()
        with suppress(_Stop), traceable(), unfused, in_fp64(trace):
            logits = self.config.facts.calling.logits(self.module, tokens)
            if oddity := trace.mark_of(logits).oddity:
                raise oddity
            expect(training or not trace.rates, "its dropout acts in evaluation too")
            expect(list(_other_generators()) == drawn, "it draws from Python's or NumPy's generator")
            return logits
        return torch.empty(0)


def _other_generators() -> Iterator[object]:
    yield random.getstate()
    yield repr(np.random.get_state())
