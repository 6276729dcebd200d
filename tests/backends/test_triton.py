"""What is particular to backend=triton. The shared contract covers its results."""

import math
from dataclasses import replace

import pytest
import torch

from support import DEVICES, GPT2_STYLE, OTHER_STYLE, SMALL, needs_triton, random_weights
from tenfold.backends import create_backend
from tenfold.backends.device import open_device
from tenfold.experiments.gate import run_gate
from tenfold.model.weights import build_model

pytestmark = [needs_triton, pytest.mark.slow]
every_device = pytest.mark.parametrize("device", DEVICES)
ONE_LAYER = replace(GPT2_STYLE, layers=1)


@every_device
def test_passes_the_gate_on_its_own_product_and_attention(device):
    backend = create_backend("triton", open_device(device), "fp32", matmul="triton", attention="triton")
    result = run_gate(backend, replace(OTHER_STYLE, layers=1, bias=True), "train")
    assert result.passed, result.table()


@every_device
@pytest.mark.parametrize("work", ["evaluate", "decode"])
def test_int8_weights_pass_their_bar(device, work):
    result = run_gate(create_backend("triton", open_device(device), "fp32", int8=True), OTHER_STYLE, work)
    assert result.passed and result.checks[0].error > 1e-4, result.table()


@every_device
def test_prompts_of_unequal_length_each_go_on_from_their_own_end(device):
    weights, lengths = random_weights(OTHER_STYLE), torch.tensor([9, 1, 5])
    tokens, rows = torch.randint(101, (3, 11), generator=torch.Generator().manual_seed(0)), torch.arange(3)
    decoder = create_backend("triton", open_device(device), "fp32").decoder(OTHER_STYLE, weights, batch=3)
    padded = tokens[:, :9].masked_fill(torch.arange(9) >= lengths[:, None], 0)
    found = [decoder.prefill(padded, lengths).cpu()]
    found += [decoder.decode(tokens[rows, lengths + step]).to("cpu", copy=True) for step in range(2)]
    whole = build_model(OTHER_STYLE, weights)(tokens)
    torch.testing.assert_close(found, [whole[rows, lengths + step - 1] for step in range(3)], atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="between 1 and 9"):
        decoder.prefill(padded, lengths + 1)


def test_the_interpreter_verifies_and_reports_no_speed(cli):
    small = [*SMALL, "model.layers=1", "backend=triton"]
    verified = cli("stage=verify", *small).record
    assert verified.gate == "pass" and "interpreter" in verified.provider and verified.tokens_per_s is None
    refused = cli("stage=pretrain", *small, status=2).record
    assert (refused.status, refused.tokens_per_s) == ("unsupported", None) and "stage=verify" in refused.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precision=bf16", "Use precision=fp32 or fp16"),
        ("precision=fp8 model.width=40", "multiples of 16"),
        ("precision=fp8 backend=eager", "Only backend=triton"),
        ("precision=tf32", "no TF32"),
        ("backend.attention=triton model.width=256 model.heads=1", "at most 128"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(refused, arguments, message):
    assert message in refused("stage=verify", "backend=triton", "device=cpu", *arguments.split())


def test_the_fastest_kernel_is_timed_once_and_remembered():
    from tenfold.backends.triton.choices import Choices

    device = open_device("cpu")
    timers = {"refuses": lambda: math.inf, "fast": lambda: 1.0, "as fast": lambda: 0.99, "slow": lambda: 2.0}
    assert Choices(device).fastest("work", timers) == "fast"
    assert Choices(device).fastest("work", dict.fromkeys(timers, pytest.fail)) == "fast"
    Choices(device).path.write_text("{")
    assert Choices(device).fastest("work", timers | {"slow": lambda: 0.5}) == "slow"
