"""A trace cut at its linear layers: in our model, four stages make a block, and one more is the head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.model.recognition.trace import Event, difference, expect
from tenfold.model.recognition.weight_map import Source
from tenfold.model.weights import Weights

EXACT = 1e-10  # for values that fp64 alone rounds


@dataclass(frozen=True)
class Stage:
    """Linear layers that read the same input, and all that happens until the next ones."""

    events: list[Event]

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    @property
    def place(self) -> str:
        return self.events[0].place

    @property
    def input(self) -> Tensor:
        return self.events[0].values[0]

    @property
    def weight(self) -> Source:
        linears = self.of("linear")
        expect(len({event.detail for event in linears}) == 1, "its matrices lie both ways", self.place)
        return Source(tuple(dict.fromkeys(event.name for event in linears)), linears[0].detail)

    @property
    def bias(self) -> Source | None:
        biases, names = {event.detail: event.name for event in self.of("bias")}, self.weight.names
        expect(
            not biases or biases.keys() == set(names), "of layers that ours fuses, only some have a bias", self.place
        )
        return Source(tuple(biases[name] for name in names)) if biases else None

    def output(self, weights: Weights) -> Tensor:
        weight = self.weight.stack(weights)
        expect(weight.size(1) == self.input.size(1), "a layer takes only a part of its matrix", self.place)
        return F.linear(self.input, weight, self.bias and self.bias.stack(weights))


def stages_of(events: list[Event]) -> tuple[Stage, list[Stage]]:
    """What comes before the first linear layer, and the rest."""
    groups: list[list[Event]] = [[]]
    last = torch.empty(0)
    for event in events:
        if event.kind == "linear" and difference(event.values[0], last) > EXACT:
            last = event.values[0]
            groups.append([])
        groups[-1].append(event)
    return Stage(groups[0]), [Stage(group) for group in groups[1:]]
