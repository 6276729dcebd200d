"""A config and a map of weights for a user's model, from the values at its linear layers. Names play no part.

This is a guess, which says where the model stops being ours. `proof` decides.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tenfold.errors import UserError
from tenfold.model.config import ModelConfig
from tenfold.model.operations import ACTIVATIONS
from tenfold.model.recognition.attention import ROUNDED, read_layout
from tenfold.model.recognition.stages import EXACT, Stage, stages_of
from tenfold.model.recognition.trace import Event, MismatchError, Subject, Trace, difference, expect
from tenfold.model.recognition.weight_map import POSITIONS, Recognition, Source

LENGTH = 7


class Site(NamedTuple):
    """Where one of their dropout's draws acts in our model."""

    place: str
    layer: int
    heads: slice  # of attention's weights


class Proposal(NamedTuple):
    recognition: Recognition
    tokens: Tensor
    stages: list[Stage]
    sites: dict[int, Site]  # by the draw's number. A second draw at one site is left out, and its rate merged


class _Reader:
    """Follows the residual stream through their trace, and notes each switch as it shows."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.weights, self.tokens = subject, subject.weights, subject.tokens(1, LENGTH)
        subject.run(self.tokens, trace := Trace(subject, records=True))
        self.rates, (self.opening, self.stages) = trace.rates, stages_of(trace.events)
        self.switches: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        self.sites: dict[int, Site] = {}
        outside = [self.opening, *(stage for index, stage in enumerate(self.stages) if index % 4)]
        self.norm_parameters = [event for stage in outside for event in stage.of("gain", "shift")]

    def agree(self, key: str, value: object, place: str) -> None:
        held = self.switches.setdefault(key, value)
        expect(held == value, f"its layers differ in {key}: {held}, and then {value}", place)

    def linear(self, name: str, stage: Stage, bias_switch: str, order: tuple[int, ...] = ()) -> None:
        order = () if order == tuple(range(len(order))) else order
        self.sources[f"{name}.weight"] = stage.weight._replace(order=order)
        self.agree(bias_switch, stage.bias is not None, stage.place)
        if stage.bias:
            self.sources[f"{name}.bias"] = stage.bias._replace(order=order)

    def norm(self, name: str, x: Tensor, reader: Stage, is_read: bool = True) -> Tensor:
        """Unless `is_read`, another norm comes before the reader, and this one is taken to be as the earlier ones."""
        waiting = self.norm_parameters
        expect(waiting and waiting[0].kind == "gain", "a layer has no norm with a weight of its own", reader.place)
        gain = waiting.pop(0)
        shift = waiting.pop(0) if waiting and waiting[0].kind == "shift" else None
        own = [self.weights[event.name] if event else x.new_zeros(x.size(1)) for event in (gain, shift)]
        expect(own[0].shape == own[1].shape == x.shape[1:], "a weight scales something that is no norm", gain.place)
        self.sources |= {f"{name}.{leaf}": Source((e.name,)) for leaf, e in (("weight", gain), ("bias", shift)) if e}
        for kind in ("layernorm", "rmsnorm") if is_read else (self.switches["norm"],):
            centred = x - x.mean(dim=1, keepdim=True) * (kind == "layernorm")
            guesses = [self.switches.get("norm_eps", 1e-5)]
            if is_read and reader.input.shape == x.shape:
                variance, unit = centred[0].square().mean(), (reader.input[0] - own[1]) / own[0]
                eps = float(variance / unit.square().mean() - variance)
                guesses += [float(f"{eps:.{digits}g}") for digits in (1, 2, 8) if eps > 0]
            for eps in guesses:
                normed = F.rms_norm(centred, x.shape[1:], own[0], eps) + own[1]
                if not is_read or difference(reader.input, normed) < EXACT:
                    expect(kind == "layernorm" or not shift, "its RMSNorm has a bias", gain.place)
                    for key, value in (("norm", kind), ("norm_eps", eps), ("norm_bias", bool(shift))):
                        self.agree(key, value, gain.place)
                    return normed
        raise MismatchError("a layer's input is not the LayerNorm or RMSNorm of the residual stream", gain.place)

    def dropout(self, stage: Stage, place: str, layer: int, values: list[Tensor]) -> None:
        """`values` are all that ours could drop in this stage: one tensor, or the weights of each softmax."""
        waiting, first = stage.of("dropout"), 0
        for value in values:
            found = [event for event in waiting if difference(event.values[0], value) < EXACT]
            waiting = [event for event in waiting if event.detail not in {own.detail for own in found}]
            rate = round(1 - math.prod(1 - self.rates[event.detail] for event in found), 12)
            heads = value.shape[:-2].numel()
            self.agree(f"{place}_dropout", rate, found[0].place if found else stage.place)
            self.sites |= {event.detail: Site(place, layer, slice(first, first + heads)) for event in found[:1]}
            first += heads
        expect(not waiting, "its dropout acts where ours has none", waiting[0].place if waiting else "")

    def mlp(self, prefix: str, up: Stage, down: Stage) -> None:
        made, width = up.output(self.weights), down.input.size(1)
        self.agree("mlp_width", width, down.place)
        swapped = (*range(width, 2 * width), *range(width))
        for kind, activation in ACTIVATIONS.items():
            fits = made.size(1) == width * (1 + (kind == "swiglu"))
            for order in ((), swapped)[: fits * (1 + (kind == "swiglu"))]:
                if difference(activation(made[:, order] if order else made), down.input) < ROUNDED:
                    self.agree("mlp", kind, down.place)
                    self.linear(f"{prefix}.up", up, "mlp_bias", order)
                    self.linear(f"{prefix}.down", down, "mlp_bias")
                    return
        raise MismatchError(f"the MLP's activation is none of {', '.join(ACTIVATIONS)}", down.place)

    def entry(self) -> tuple[Tensor, int]:
        """The stream that enters the first block, and which side of the first residual add it is."""
        out = self.stages[1]
        adds, branch = out.of("add"), out.output(self.weights)
        sides = [side for side in (0, 1) if adds and difference(adds[0].values[1 - side], branch) < EXACT]
        expect(
            sides,
            "attention's output is not added to the residual stream as it is",
            adds[0].place if adds else out.place,
        )
        return adds[0].values[sides[0]].reshape(branch.shape), sides[0]

    def stream(self, x: Tensor) -> None:
        post = self.switches["post_norm"] = difference(self.stages[0].input, x) < EXACT
        layers, head = len(self.stages) // 4, self.stages[-1]
        self.dropout(self.opening, "embedding", -1, [x])
        for layer in range(layers):
            (qkv, out, up, down, after), prefix = self.stages[4 * layer : 4 * layer + 5], f"blocks.{layer}"
            if not post:
                self.norm(f"{prefix}.attention_norm", x, qkv)
            self.dropout(qkv, "attention", layer, [event.values[1] for event in qkv.of("softmax")])
            x = self.added(x, out, "attention_out", layer)
            self.linear(f"{prefix}.attention.out", out, "attention_out_bias")
            normed = self.norm(f"{prefix}.{'attention' if post else 'mlp'}_norm", x, up)
            self.mlp(f"{prefix}.mlp", up, down)
            self.dropout(up, "mlp", layer, [down.input])
            x = self.added(normed if post else x, down, "mlp_out", layer)
            if post:
                norms_left = sum(event.kind == "gain" for event in self.norm_parameters)
                x = self.norm(f"{prefix}.mlp_norm", x, after, is_read=after is not head or norms_left < 2)
        self.switches["final_norm"] = bool(self.norm_parameters)
        x = self.norm("final_norm", x, head) if self.norm_parameters else x
        expect(difference(head.input, x) < EXACT, "the head does not read the residual stream as ours does", head.place)

    def added(self, x: Tensor, stage: Stage, place: str, layer: int) -> Tensor:
        branch = stage.output(self.weights)
        expect(branch.shape == x.shape, "a block has a linear layer that ours lacks", stage.place)
        self.dropout(stage, place, layer, [branch])
        return x + branch

    def embedding(self, side: int) -> Tensor | None:
        """Gives the fixed table of positions, if there is no learned one. Two whole contexts tell it from the scale."""
        subject, tables = self.subject, self.opening.of("tokens")
        expect(len(tables) == 1, "it does not start from one table of tokens", tables[-1].place if tables else "")
        (table,) = tables
        self.sources["embedding.weight"], self.switches["padding_token"] = Source((table.name,)), table.detail
        streams, rows = [], []
        for seed in (1, 2):
            tokens, trace = (
                subject.tokens(1, subject.config.context, seed),
                Trace(subject, until=self.stages[1].weight.names[0]),
            )
            subject.run(tokens, trace, training=False)
            rows.append(self.weights[table.name][tokens[0]])
            expect(
                trace.events and trace.events[-1].values[side].numel() == rows[-1].numel(),
                "its embedding is not as wide as its blocks",
                table.place,
            )
            streams.append(trace.events[-1].values[side].reshape(rows[-1].shape))
        scale = float((streams[0] - streams[1]).norm() / (rows[0] - rows[1]).norm())
        self.switches["embedding_scale"] = float(f"{scale:.12g}")
        positions = streams[0] - scale * rows[0]
        is_sum = difference(positions + scale * rows[1], streams[1]) < EXACT
        expect(is_sum, "its first block does not get the tokens' embedding plus the positions'", table.place)
        learned: list[Event] = self.opening.of("table")
        if not learned:
            return positions.masked_fill(positions.abs() < EXACT, 0).float()
        self.sources[POSITIONS] = Source((learned[0].name,))
        is_added = difference(self.sources[POSITIONS].stack(self.weights), positions) < EXACT
        expect(is_added, "its learned positions are scaled, or are more than own.context", learned[0].place)
        return None

    def head(self) -> None:
        head = self.stages[-1]
        expect(
            head.output(self.weights).size(1) == self.subject.config.vocab_size,
            "its logits are not its head's",
            head.place,
        )
        self.linear("head", head, "head_bias")
        self.switches["tied_embeddings"] = self.sources["head.weight"] == self.sources["embedding.weight"]
        if self.switches["tied_embeddings"]:
            del self.sources["head.weight"]
            self.sources |= {"tied_bias": self.sources.pop("head.bias")} if head.bias else {}

    def attention(self, config: ModelConfig) -> None:
        layout = read_layout(self.subject, self.tokens, self.stages[0], self.stages[1], config)
        self.switches |= layout.switches
        for layer, qkv in enumerate(self.stages[:-1:4]):
            prefix, norms = f"blocks.{layer}.attention", qkv.of("gain")
            is_alike = len(norms) == len(layout.gains) and qkv.output(self.weights).size(1) == len(layout.rows)
            expect(is_alike, "its layers differ in their attention", qkv.place)
            self.linear(f"{prefix}.qkv", qkv, "qkv_bias", layout.rows)
            for side, (which, order) in zip(("query", "key"), layout.gains, strict=False):
                self.sources[f"{prefix}.{side}_norm.weight"] = Source((norms[which].name,), order=order)

    def config(self, width: int) -> ModelConfig:
        """With only the switches that it needs, so that it shares a preset's builds."""
        theirs = self.subject.config
        switches: dict[str, Any] = {"heads": 1, **self.switches}
        biases = {key: value for key, value in switches.items() if key.endswith("_bias") and key != "head_bias"}
        bias = switches["mlp_bias"]
        switches |= {key: None if value == bias else value for key, value in biases.items()} | {"bias": bias}
        switches |= {"norm_bias": None} if switches["norm"] == "rmsnorm" else {}
        switches |= {
            key: value or None for key, value in switches.items() if key.endswith("_dropout") and key != "mlp_dropout"
        }
        switches |= {"width": width, "context": theirs.context, "vocab_size": theirs.vocab_size}
        try:
            config = ModelConfig(theirs.name, len(self.stages) // 4, **switches)
        except UserError as error:
            raise MismatchError(f"it has no config of ours: {error}") from None
        usual = replace(config, mlp_width=None)
        return usual if usual.hidden_width == config.hidden_width else config


@torch.no_grad()
def propose(subject: Subject) -> Proposal:
    reader = _Reader(subject)
    stages = reader.stages
    expect(len(stages) > 4, "it has no block of attention and an MLP", stages[0].place if stages else "")
    x, side = reader.entry()
    table = reader.embedding(side)
    for index, stage in enumerate(stages):
        is_in_step = bool(stage.of("softmax")) == (index % 4 == 0 and index < len(stages) - 1)
        expect(
            is_in_step and (stage is not stages[-1] or index % 4 == 0),
            "its linear layers do not come as ours do",
            stage.place,
        )
    reader.stream(x)
    reader.head()
    reader.attention(reader.config(x.size(1)))
    if reader.switches.get("positions") == "rotary":
        expect(table is not None and not table.any(), "it has both rotary and added positions", stages[0].place)
        table = None
    elif table is not None:
        reader.switches["positions"] = "fixed"
    recognition = Recognition(subject.config, reader.config(x.size(1)), reader.sources, table)
    return Proposal(recognition, reader.tokens, stages, reader.sites)
