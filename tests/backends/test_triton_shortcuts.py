"""The options of recipe=fastest on backend=triton, with the blocks sharing what one block alone would not."""

from dataclasses import replace

import pytest
import torch

from support import DEVICES, SHORTCUT_STYLE, VASWANI_STYLE, needs_triton
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Shape
from tenfold.experiments.gate import run_gate
from tenfold.model.config import PRESETS
from tenfold.model.operations import CappedHead, summed_cross_entropy

pytestmark = [needs_triton, pytest.mark.slow]
SHORTCUTS = {"value_embeddings": 1, "embedding_skip": True, "previous_token": True, "logit_cap": 2.0}
SHARING = replace(SHORTCUT_STYLE, layers=2, value_embeddings=1, padding_token=3, vocab_size=12)
FUSED_MLP = {"fused_mlp": "always"}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("work", "precision", "config", "options", "checkpointing"),
    [
        ("train", "fp32", SHARING, {"recompute": True}, False),
        exhaustive("train", "fp32", replace(VASWANI_STYLE, **SHORTCUTS), {}, True),
        exhaustive("train", "fp16", SHARING, {"stream_bits": 16}, False),
        exhaustive("train", "fp8", replace(SHORTCUT_STYLE, layers=2, width=64), FUSED_MLP, False),
        exhaustive("train", "fp32", replace(SHARING, lora_rank=2), {}, False),
        exhaustive("decode", "fp16", replace(VASWANI_STYLE, **SHORTCUTS), {}, False),
        exhaustive("decode", "fp32", SHORTCUT_STYLE, {"int8": True}, False),
        exhaustive("evaluate", "fp16", SHORTCUT_STYLE, {}, False),
    ],
)
def test_passes_the_gate(device, work, precision, config, options, checkpointing):
    backend = create_backend("triton", open_device(device), precision, **options)
    result = run_gate(backend, config, work, shapes=[Shape(4, 24)], activation_checkpointing=checkpointing)
    assert result.passed, result.table()


@pytest.mark.gpu
@pytest.mark.parametrize(("work", "precision"), [("train", "bf16"), ("train", "fp8"), ("decode", "bf16")])
def test_passes_the_gate_at_full_width(work, precision):
    config = replace(PRESETS["314m-modern"], heads=8, **SHORTCUTS | {"logit_cap": 15.0})
    backend = create_backend("triton", open_device("cuda"), precision)
    result = run_gate(backend, config, work, quick=True, matrices="muon")
    assert result.passed, result.table()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [0.01, 5, 1e4])
def test_the_capped_loss_agrees_with_fp64_from_small_logits_to_ones_whose_exponential_overflows(device, size):
    from tenfold.backends.triton.kernels.loss import cross_entropy

    generator = torch.Generator().manual_seed(0)
    logits, targets = size * torch.randn(5, 64, generator=generator), torch.tensor([0, 7, -100, 60, 3])
    exact = logits.double().requires_grad_()
    expected = summed_cross_entropy(CappedHead(lambda x: x[None, :, :61], 15.0)(exact), targets[None])
    expected.backward()
    logits = logits.to(device)
    found = cross_entropy(logits, targets.to(device), 61, torch.ones((), device=device), cap=15.0).sum()
    assert float(found) == pytest.approx(float(expected.detach()), rel=1e-6)
    torch.testing.assert_close(logits.cpu().double(), exact.grad, rtol=0, atol=3e-6)
