"""The way between a user's weights and ours. It only moves values, so it serves gradients and moments too."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.weights import Weights, initial_weights

POSITIONS = "position_embedding.weight"


class Source(NamedTuple):
    """One of our tensors is theirs, stacked, with the rows then put in an order."""

    names: tuple[str, ...]
    transposed: bool = False  # they keep matrices as (in, out)
    order: tuple[int, ...] = ()  # empty if it is theirs

    def stack(self, theirs: Weights) -> Tensor:
        parts = [theirs[name].T if self.transposed else theirs[name] for name in self.names]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        whole = whole.flatten(0, -2) if whole.ndim > 2 else whole
        return (whole[torch.tensor(self.order)] if self.order else whole).contiguous()

    def unstack(self, ours: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        whole = ours[torch.tensor(self.order).argsort()] if self.order else ours
        own = [shapes[name][::-1] if self.transposed else shapes[name] for name in self.names]
        flat = whole.flatten().split([shape.numel() for shape in own])
        parts = (part.view(shape) for part, shape in zip(flat, own, strict=True))
        return {
            name: part.T.contiguous() if self.transposed else part for name, part in zip(self.names, parts, strict=True)
        }


@dataclass(frozen=True, eq=False)
class Recognition:
    """A user's model that computes what `config` does."""

    theirs: OpaqueConfig
    config: ModelConfig
    sources: Mapping[str, Source]  # by our name
    fixed_table: Tensor | None = None  # of positions, which their model makes itself

    def to_ours(self, weights: Weights) -> dict[str, Tensor]:
        ours = {name: source.stack(weights) for name, source in self.sources.items()}
        return ours | ({} if self.fixed_table is None else {POSITIONS: self.fixed_table.to(ours["embedding.weight"])})

    def to_theirs(self, weights: Weights) -> dict[str, Tensor]:
        """Of those that are given. A fixed table is left out."""
        shapes = self.theirs.facts.shapes
        parts = (source.unstack(weights[name], shapes) for name, source in self.sources.items() if name in weights)
        return {name: tensor for part in parts for name, tensor in part.items()}

    def first_weights(self, seed: int) -> dict[str, Tensor]:
        """As their own code draws them."""
        return self.to_ours(initial_weights(self.theirs, seed))

    def moments_to_ours(self, moments: Weights) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for kind, own in _by_kind(moments).items():
            held = {name: source for name, source in self.sources.items() if source.names[0] in own}
            found |= {f"{kind}/{name}": source.stack(own) for name, source in held.items()}
            found |= {} if self.fixed_table is None else {f"{kind}/{POSITIONS}": torch.zeros_like(self.fixed_table)}
        return found

    def moments_to_theirs(self, moments: Weights) -> dict[str, Tensor]:
        kinds = _by_kind(moments).items()
        return {f"{kind}/{name}": moment for kind, own in kinds for name, moment in self.to_theirs(own).items()}


def _by_kind(moments: Weights) -> dict[str, dict[str, Tensor]]:
    kinds: dict[str, dict[str, Tensor]] = {}
    for key, moment in moments.items():
        kind, name = key.split("/", 1)
        kinds.setdefault(kind, {})[name] = moment
    return kinds
