"""What a user's model is, found by running it on a few tokens."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tenfold import storage
from tenfold.errors import UserError, require
from tenfold.model.own.arguments import parsed
from tenfold.model.own.remembering import behaviour, constants_digest, recall, remember
from tenfold.model.own.sizes import context_of, heads_of, repeated_layers
from tenfold.model.own.source import Recipe, construct, explained, fingerprint
from tenfold.model.own.watching import _Watcher
from tenfold.model.parameters import Parameter, Role, roles_in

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
    name: str = ""  # of its class
    fault: str = ""  # that makes it no language model: a token's logits depend on what they must not see
    compares_tokens: bool = False  # as for a padding mask
    draws_only_weights: bool = False  # so that it can be made without drawing
    signature: str = ""  # which changes with its code and with what that does
    runs_by_block: bool = False  # attention lies inside several blocks, each of which it calls


_inspected: dict[tuple[Recipe, int | None, str], Facts] = {}


def facts_of(recipe: Recipe, context: int | None) -> Facts:
    """Also kept under the context that was found, which is how its config asks from then on."""
    version = fingerprint(recipe.path)
    if (recipe, context, version) not in _inspected:
        facts = _inspect(recipe, context)
        _inspected[recipe, context, version] = _inspected[recipe, facts.context, version] = facts
    return _inspected[recipe, context, version]


def _inspect(recipe: Recipe, asked: int | None) -> Facts:
    module, (given, named) = construct(recipe, seed=0, undrawn=True), parsed(recipe.arguments)
    constants = constants_digest(module)
    context = asked or context_of(module, named | {str(index): value for index, value in enumerate(given)})
    require(
        context >= 8,
        f"The longest sequence that the model in {recipe.path.name} takes cannot be told. Set own.context.",
    )
    with torch.random.fork_rng([]):
        calling = _calling(recipe, module.eval(), context)
        torch.manual_seed(0)
        with explained(recipe.path, "in a training step", _FORWARD_FIX):
            does = behaviour(module.train(), lambda: calling.logits(module, _tokens(_LENGTHS[0])))
        signature = storage.digest([fingerprint(recipe.path), recipe.path.name, *recipe[1:], context, does])
        if stored := recall(signature, "facts"):
            return _from_json(stored)
        module = construct(recipe, seed=0)
        is_alike = constants_digest(module) == constants
        facts = _measured(recipe, module.eval(), calling, context, is_alike, signature)
    parameters = {name: (tuple(shape), *rest) for name, (shape, *rest) in facts.parameters.items()}
    remember(signature, "facts", asdict(replace(facts, shapes={}, parameters={})) | {"parameters": parameters})
    return facts


def _from_json(stored: dict[str, Any]) -> Facts:
    parameters = {name: Parameter(torch.Size(shape), *rest) for name, (shape, *rest) in stored["parameters"].items()}
    shapes = {name: parameter.shape for name, parameter in parameters.items() if parameter.is_trained}
    typed: dict[str, Any] = {"calling": Calling(**stored["calling"]), "written_out": tuple(stored["written_out"])}
    return replace(Facts(**stored | typed), parameters=parameters, shapes=shapes)


@torch.enable_grad()
def _measured(
    recipe: Recipe, module: nn.Module, calling: Calling, context: int, is_alike: bool, signature: str
) -> Facts:
    fix = "Set own.context to the most that it takes."
    with torch.no_grad(), explained(recipe.path, f"on {context:,} tokens", fix):
        vocab_size = calling.logits(module, _tokens(context)[:1]).size(-1)
    with explained(recipe.path, "in a training step", _FORWARD_FIX):
        with _Watcher(recipe, calling.only_length or _LENGTHS[-1]) as watcher, watcher.entering(module):
            logits = calling.logits(module, _tokens(_LENGTHS[-1]))
        logits.square().sum().backward()
        fault = _fault(module, calling, watcher.attends_at)
        before = torch.get_rng_state()
        token_bytes = _token_bytes(module.train(), calling, context)
        is_random = not torch.equal(before, torch.get_rng_state())
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.grad is not None}
    width = next((part.embedding_dim for part in module.modules() if isinstance(part, nn.Embedding)), 64)
    tables = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    tables -= {id(part.weight) for part in module.modules() if isinstance(part, nn.Linear)}
    roles = _roles(module, list(watcher.multiplied), vocab_size)
    return Facts(
        calling,
        context,
        vocab_size,
        width,
        math.gcd(heads_of(module), width),
        *repeated_layers(module),
        {name: parameter.shape for name, parameter in trained.items()},
        sum(parameter.numel() for parameter in trained.values() if parameter.ndim == 2 and id(parameter) not in tables),
        token_bytes,
        is_random,
        tuple(watcher.written_out),
        watcher.has_kinks,
        {name: Parameter(p.shape, roles[name], name in trained) for name, p in module.named_parameters()},
        type(module).__name__,
        fault,
        watcher.compares_tokens,
        is_alike and len(trained) == len(roles),
        signature,
        len(watcher.attending_blocks) > 1,
    )


def _roles(module: nn.Module, multiplied: list[int], vocab_size: int) -> dict[str, Role]:
    """A matrix that no matmul takes is a table, and the last with a row for each token is the head."""
    roles, named = roles_in(module, None), dict(module.named_parameters())
    by_address = {parameter.untyped_storage().data_ptr(): name for name, parameter in named.items()}
    names = [by_address[address] for address in multiplied if address in by_address]
    roles |= {name: "embedding" for name, role in roles.items() if role == "matrix" and name not in names}
    if names and roles[names[-1]] == "matrix" and max(named[names[-1]].shape) >= vocab_size:
        roles[names[-1]] = "head"
    return roles


@torch.no_grad()
def _fault(module: nn.Module, calling: Calling, place: str) -> str:
    """It draws the matrices that start at zero, which would hide attention."""
    for parameter in module.parameters():
        if parameter.ndim == 2 and not parameter[-1].any():
            parameter.normal_(0, 0.02)
    tokens = _tokens(_LENGTHS[1])
    logits = calling.logits(module, tokens).float()

    def moves(changed: tuple[int, int], watched: tuple[int, slice]) -> bool:
        other = tokens.clone()
        other[changed] = other[changed] % 7 + 1
        return bool((calling.logits(module, other) - logits)[watched].abs().max() > 1e-5 * logits.std())

    where = f" at {place}" * bool(place)
    if moves((0, 0), (1, slice(None))):
        return (
            f"Your model attends across the batch{where}: one row's tokens change another's logits. "
            "Give nn.TransformerEncoderLayer or nn.MultiheadAttention batch_first=True."
        )
    if moves((0, -1), (0, slice(-1))):
        return (
            f"Your model sees the future{where}: a token changes the logits before it, so its loss would fall "
            "and its text be noise. Give attention a causal mask."
        )
    return ""


def _tokens(length: int) -> Tensor:
    return 1 + torch.arange(2 * length).view(2, length) % 7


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
