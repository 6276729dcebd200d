"""A user's model against ours with the proposed config, in fp64: logits at several lengths, and every gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tenfold.model.dropout import Keys, block_dropouts, channel_keys, embedding_dropout, token_keys
from tenfold.model.operations import Operations, unfused_attention
from tenfold.model.own.remembering import plain_attributes
from tenfold.model.recognition.attention import ROUNDED
from tenfold.model.recognition.proposal import Proposal
from tenfold.model.recognition.trace import Subject, Trace, difference, expect
from tenfold.model.transformer import Transformer
from tenfold.model.weights import _skeleton, parameter_shapes

_PLACES = ("attention", "attention_out", "mlp", "mlp_out")


def _ours(subject: Subject, proposal: Proposal) -> Transformer:
    """It shares their weights wherever they lie alike."""
    recognition, theirs = proposal.recognition, {name: weight.detach() for name, weight in subject.weights.items()}
    used = sorted(name for source in recognition.sources.values() for name in source.names)
    spare = theirs.keys() - set(used)
    expect(not spare, f"{min(spare, default='')} has no place in our model")
    expect(len(used) == len(theirs), "its layers share weights")
    weights = recognition.to_ours(theirs)
    shapes = {name: weight.shape for name, weight in weights.items()}
    expect(shapes == parameter_shapes(recognition.config), "its weights have other shapes than ours")
    model = _skeleton(recognition.config)
    model.load_state_dict(weights, assign=True)
    return model


def _masks(proposal: Proposal, keys: Tensor) -> dict[int, Tensor]:
    """What ours multiplies by at the site of each of their draws."""
    config, masks = proposal.recognition.config, {}
    first, *channels = channel_keys(config, keys.device)
    for draw, site in proposal.sites.items():
        if site.layer < 0:
            dropout = embedding_dropout(config, Keys(keys, first))
        else:
            dropout = block_dropouts(config, Keys(keys, channels[site.layer]))[_PLACES.index(site.place)]
        assert dropout is not None
        one = torch.ones((), dtype=torch.float64)
        masks[draw] = (
            dropout.of_attention(one)[:, site.heads] if site.place == "attention" else dropout.of_channels(one)
        )
    return masks


def _limit(model: Transformer, length: int) -> float:
    """Their constants may be rounded to fp32, and in a rotary angle that grows with the position."""
    return ROUNDED + 2**-23 * length * (model.config.positions == "rotary")


@torch.no_grad()
def _attention(model: Transformer, proposal: Proposal) -> None:
    """Layer by layer, to name the line."""
    length = len(proposal.stages[0].input)
    positions = torch.arange(length)[None]
    rotary = model.embed(torch.zeros_like(positions), positions)[1]
    block: Any
    for block, qkv, out in zip(model.blocks, proposal.stages[::4], proposal.stages[1::4], strict=False):
        mixed = block.attention.mix(block.attention.qkv(qkv.input[None]), positions, rotary, None)
        is_same = difference(out.input, mixed) < _limit(model, length)
        expect(is_same, "its attention is not our causal one", qkv.of("softmax")[0].place)


@torch.no_grad()
def _logits(subject: Subject, model: Transformer, proposal: Proposal) -> None:
    context, head, attention = model.config.context, proposal.stages[-1], proposal.stages[0].of("softmax")[0]
    for rows, length, training in ((2, 3, False), (3, min(context, 19), True), (1, context, False)):
        tokens = subject.tokens(rows, length, seed=length)
        found = difference(subject.run(tokens, Trace(subject), training), model(tokens))
        place = head.place if length == 3 else attention.place  # a short one has passed, so it is a matter of positions
        expect(
            found < _limit(model, length), f"on {length:,} tokens, its logits differ from ours by {found:.0e}", place
        )


@torch.enable_grad()
def _gradients(subject: Subject, model: Transformer, proposal: Proposal) -> None:
    """In training, with our masks in place of their draws."""
    recognition, length = proposal.recognition, len(proposal.stages[0].input)
    tokens = subject.tokens(1, length, seed=3)
    tokens[0, 1] = recognition.config.padding_token or 0
    keys = token_keys(tokens, 0, 0)
    theirs = subject.run(tokens, Trace(subject, records=True, masks=_masks(proposal, keys)))
    model = model.using(Operations(unfused_attention))
    ours = model.logits(model.hidden(tokens, token_keys=keys))
    limit = _limit(model, length)
    dropouts = [event.place for stage in proposal.stages for event in stage.of("dropout")]
    expect(
        difference(theirs.detach(), ours.detach()) < limit,
        "in training, it drops other values than ours",
        "".join(dropouts[:1]),
    )
    direction = torch.randn(ours.shape, dtype=ours.dtype, generator=torch.Generator().manual_seed(0))
    found = dict(
        zip(
            subject.weights,
            torch.autograd.grad(theirs, list(subject.weights.values()), direction, materialize_grads=True),
            strict=True,
        )
    )
    places = {event.name: event.place for stage in proposal.stages for event in stage.events}

    def compare(name: str, parameter: Tensor) -> None:
        source, gradient, parameter.grad = recognition.sources[name], parameter.grad, None
        if gradient is not None and not difference(source.stack(found), gradient) < 10 * limit:
            wrong.append(source.names[0])

    wrong: list[str] = []
    for name in recognition.sources:  # one at a time, so that ours are never all held
        model.get_parameter(name).register_post_accumulate_grad_hook(partial(compare, name))
    ours.backward(direction)
    expect(not wrong, f"the gradient of {''.join(wrong[:1])} differs from ours", places.get("".join(wrong[:1]), ""))


def prove(subject: Subject, proposal: Proposal) -> None:
    model = _ours(subject, proposal)
    _attention(model, proposal)
    _logits(subject, model, proposal)
    before = plain_attributes(subject.module.train())  # its caches are full by now
    _gradients(subject, model, proposal)
    changed = [key for key, value in plain_attributes(subject.module).items() if before.get(key) != value]
    expect(not changed, f"it changes {''.join(changed[:1]).lstrip('.')} as it runs")
