"""Dropout's masks: as random as independent draws, and the same however a step is cut up."""

from dataclasses import replace

import pytest
import torch

from support import DEVICES, VASWANI_STYLE, backends, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.experiments.gate import run_gate
from tenfold.model import dropout as definition
from tenfold.model.dropout import Dropout, channel_keys, token_keys

TOKENS = torch.randint(101, (4, 512), generator=torch.Generator().manual_seed(0))
WIDE = replace(VASWANI_STYLE, width=512)


def masks(rate, seed=0, updates=0):
    keys, channels, one = token_keys(TOKENS, seed, updates), channel_keys(WIDE, torch.device("cpu"))[0], torch.ones(())
    return Dropout(rate, keys, channels).of_channels(one), Dropout(rate, keys, channels[:3]).of_attention(one)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_it_drops_at_its_rate_and_keeps_the_mean(rate):
    for mask in masks(rate):
        assert float((mask == 0).double().mean()) == pytest.approx(rate, abs=4 * (2 * rate / mask.numel()) ** 0.5)
        assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])


def test_tokens_channels_heads_steps_and_seeds_are_as_unrelated_as_independent_draws():
    plain, attention = ((mask > 0).double() * 2 - 1 for mask in masks(0.5))
    for rows in (plain[0], plain[0].T, attention[0, 0]):
        correlations = (rows @ rows.T).triu(1) / 512**0.5  # each is then about standard normal
        assert float(correlations.square().sum() / (512 * 511 / 2)) == pytest.approx(1, abs=0.03)
        assert correlations.abs().max() < 6
    others = [(masks(0.5, **changed)[0] > 0).double() * 2 - 1 for changed in ({"seed": 1}, {"updates": 1})]
    for one, other in (
        (plain, others[0]),
        (plain, others[1]),
        (plain[0], plain[1]),
        (attention[:, 0], attention[:, 1]),
    ):
        assert abs(float((one * other).mean())) < 6 / one.numel() ** 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", backends("onnx", "compile", "triton", "max"))
def test_a_step_is_the_same_in_any_micro_batch_and_under_checkpointing_and_a_fixed_table_stays(name, device):
    weights, whole = random_weights(VASWANI_STYLE), Batch(TOKENS[:, :24], TOKENS[:, 1:25])

    def step(rows, **options):
        spec = TrainerSpec((Shape(rows, 24),), **options)
        trainer = create_backend(name, open_device(device), "fp32").trainer(VASWANI_STYLE, TrainState(weights), spec)
        batches = [Batch(*pair) for pair in zip(whole.inputs.split(rows), whole.targets.split(rows), strict=True)]
        plain, result = trainer.evaluate(batches), trainer.step(batches, 0.1)
        assert torch.equal(trainer.state().weights["position_embedding.weight"], weights["position_embedding.weight"])
        assert abs(plain - result.loss) > 1e-3
        return result

    assert step(4) == pytest.approx(step(1, activation_checkpointing=True), rel=1e-5)
    assert step(4) != pytest.approx(step(4, seed=1), rel=1e-4)


@pytest.mark.parametrize("fault", ["no dropout", "the same masks in every step"])
def test_the_gate_sees_wrong_masks(monkeypatch, fault):
    def keys(inputs, seed, updates):
        return definition.token_keys(inputs, seed, 0) * (fault != "no dropout")

    monkeypatch.setattr("tenfold.backends.optim.step_loop.token_keys", keys)
    assert not run_gate(create_backend("eager", open_device("cpu")), VASWANI_STYLE, "train").passed
