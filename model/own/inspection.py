"""What a user's model is, found by running it on a few tokens."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tenfold.errors import UserError, require
from tenfold.model.own.source import Recipe, construct, explained, fingerprint, place_in
from tenfold.model.parameters import Parameter, roles_in

_CONTEXT_NAMES = (
    *("context", "context_length", "context_size", "block_size", "n_positions", "n_ctx", "max_position_embeddings"),
    *("max_seq_len", "max_seq_length", "max_len", "max_length", "seq_len"),
)
_HEAD_NAMES = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_KINKED = ("relu", "leaky_relu", "_prelu_kernel", "hardtanh", "threshold")
_LENGTHS = (3, 5, 7)
_FORWARD_FIX = "It must take token ids (batch, time) and give logits (batch, time, vocabulary)."


@dataclass(frozen=True)
class Calling:
    passes_targets: bool = False  # without them it gives only the last position's logits
    only_length: int | None = None  # if it takes no other

    def logits(self, module: nn.Module, tokens: Tensor) -> Tensor:
        length = tokens.size(1)
        padded = nn.functional.pad(tokens, (0, self.only_length - length)) if self.only_length else tokens
        output: Any = module(padded, padded) if self.passes_targets else module(padded)
        if isinstance(output, Mapping):
            output = output["logits"]
        elif isinstance(output, tuple | list):
            output = next((part for part in output if isinstance(part, Tensor) and part.ndim == 3), output[0])
        logits = output if isinstance(output, Tensor) else output.logits
        return logits[:, :length] if self.only_length else logits


@dataclass(frozen=True)
class Facts:
    calling: Calling
    context: int
    vocab_size: int
    width: int
    heads: int
    blocks: str  # the name of its list of repeated layers, or empty
    layers: int
    shapes: dict[str, torch.Size]  # of the parameters that train, so without frozen and unused ones
    multiplied: int  # parameters in matmuls
    token_bytes: int  # kept for the backward pass in fp32, at the full context
    is_random: bool  # in training, as with dropout
    written_out: tuple[str, ...]  # the lines where attention's scores are stored
    has_kinks: bool  # as ReLU has, where a rounding flips a derivative
    parameters: dict[str, Parameter] = field(default_factory=dict)  # all of them


_inspected: dict[tuple[Recipe, int | None, str], Facts] = {}


def facts_of(recipe: Recipe, context: int | None) -> Facts:
    """Also kept under the context that was found, which is how its config asks from then on."""
    version = fingerprint(recipe.path)
    if (recipe, context, version) not in _inspected:
        facts = _inspect(recipe, context)
        _inspected[recipe, context, version] = _inspected[recipe, facts.context, version] = facts
    return _inspected[recipe, context, version]


def _inspect(recipe: Recipe, asked: int | None) -> Facts:
    module = construct(recipe, seed=0)
    context = asked or _attribute(module, _CONTEXT_NAMES) or 0
    require(
        context >= 8,
        f"The longest sequence that the model in {recipe.path.name} takes cannot be told. Set own.context.",
    )
    with torch.random.fork_rng([]), torch.enable_grad():
        calling = _calling(recipe, module.eval(), context)
        with (
            torch.no_grad(),
            explained(recipe.path, f"on {context:,} tokens", "Set own.context to the most that it takes."),
        ):
            vocab_size = calling.logits(module, _tokens(context)[:1]).size(-1)
        with explained(recipe.path, "in a training step", _FORWARD_FIX):
            with _Watcher(recipe, calling.only_length or _LENGTHS[-1]) as watcher:
                calling.logits(module, _tokens(_LENGTHS[-1])).square().sum().backward()
            before = torch.get_rng_state()
            token_bytes = _token_bytes(module.train(), calling, context)
            is_random = not torch.equal(before, torch.get_rng_state())
    shapes = {name: parameter.shape for name, parameter in module.named_parameters() if parameter.grad is not None}
    width = next((part.embedding_dim for part in module.modules() if isinstance(part, nn.Embedding)), 64)
    heads, (blocks, layers) = _attribute(module, _HEAD_NAMES) or 1, _repeated(module)
    tables = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    tables -= {id(part.weight) for part in module.modules() if isinstance(part, nn.Linear)}
    multiplied = sum(
        p.numel() for p in module.parameters() if p.ndim == 2 and p.grad is not None and id(p) not in tables
    )
    found = (
        context,
        vocab_size,
        width,
        math.gcd(heads, width),
        blocks,
        layers,
        shapes,
        multiplied,
        token_bytes,
        is_random,
    )
    widest = [part for part in module.modules() if isinstance(part, nn.Linear) and part.out_features == vocab_size]
    roles = roles_in(module, widest[-1] if widest else None)
    parameters = {name: Parameter(p.shape, roles[name], name in shapes) for name, p in module.named_parameters()}
    return Facts(calling, *found, tuple(watcher.written_out), watcher.has_kinks, parameters)


def _tokens(length: int) -> Tensor:
    return 1 + torch.arange(2 * length).view(2, length) % 7


def _attribute(module: nn.Module, names: tuple[str, ...]) -> int | None:
    holders = (
        holder
        for part in module.modules()
        for holder in (part, getattr(part, "config", None), getattr(part, "cfg", None))
    )
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if type(value) is int), None)


@torch.no_grad()
def _calling(recipe: Recipe, module: nn.Module, context: int) -> Calling:
    tokens, problems = _tokens(_LENGTHS[0]), []
    for calling in (Calling(), Calling(passes_targets=True), Calling(only_length=context)):
        try:
            with explained(recipe.path, "in its forward pass", _FORWARD_FIX):
                shape = tuple(calling.logits(module, tokens).shape)
            require(
                len(shape) == 3 and shape[:2] == tokens.shape,
                f"Your model gives {shape} for tokens {tuple(tokens.shape)}. {_FORWARD_FIX}",
            )
            return calling
        except UserError as error:
            problems.append(error)
    raise problems[0]


class _Watcher(TorchDispatchMode):
    def __init__(self, recipe: Recipe, length: int) -> None:
        super().__init__()
        self.path, self.length = recipe.path, length
        self.written_out: dict[str, None] = {}
        self.has_kinks = False

    def __torch_dispatch__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.ops.aten._softmax.default and given[0].shape[-2:] == (self.length, self.length):
            self.written_out[place_in(self.path, traceback.extract_stack())] = None
        self.has_kinks |= function.overloadpacket.__name__.rstrip("_") in _KINKED
        return function(*given, **named or {})


def _token_bytes(module: nn.Module, calling: Calling, context: int) -> int:
    """What autograd keeps is a quadratic in the length, so three short runs give it."""
    stored = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}

    def kept(length: int) -> float:
        seen: dict[int, Tensor] = {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: seen.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
        ):
            calling.logits(module, _tokens(length))
        return sum(tensor.untyped_storage().nbytes() for address, tensor in seen.items() if address not in stored) / 2

    curve = np.polyfit(_LENGTHS, [kept(length) for length in _LENGTHS], 2)
    return max(1, round(float(np.polyval(curve, context)) / context))


def _repeated(module: nn.Module) -> tuple[str, int]:
    lists = {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, nn.ModuleList | nn.Sequential) and len({type(child) for child in part}) == 1
    }
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()), default="")
    return name, len(lists[name]) if name else 1
