"""What is particular to backend=triton. The shared contract covers its results."""

import math
from dataclasses import replace

import pytest

from support import DEVICES, GPT2_STYLE, OTHER_STYLE, SMALL, needs_triton
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.experiments.gate import run_gate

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
