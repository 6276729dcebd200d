"""The benchmarks of other libraries train the same model on the same batches as we do."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tenfold.backends.hardware.device import open_device
from tenfold.errors import UnavailableError
from tenfold.experiments.benchmarks import lora_peer, nanochat_peer, peer
from tenfold.experiments.records import load_records
from tenfold.experiments.report import peers
from tenfold.model.weights import build_model

pytestmark = pytest.mark.slow


def test_a_missing_library_is_named_with_the_extra_that_brings_it():
    with pytest.raises(UnavailableError, match=r"needs absent-library\. Run: pip install 'tenfold\[peers\]'"):
        peer.version_of("absent-library")


@pytest.mark.exhaustive
def test_torchaos_fp8_follows_eagers_losses_with_more_than_fp32s_rounding(tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(peer, "_STEPS", 8)
    assert peer.main("tiny", "precision=fp8", "device=cpu") == 0
    (record,) = load_records(Path("results"))
    assert (record.backend, record.precision, record.gate) == ("torchao", "fp8", "pass")
    assert record.raw["first_losses"] != pytest.approx(record.raw["eager_losses"], rel=1e-5)


def test_peft_follows_our_losses_on_the_same_examples_and_adapters(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # the next test compiles
    assert_peft_follows()


@pytest.mark.exhaustive
def test_peft_does_so_under_torch_compile(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    assert_peft_follows()


def test_rounding_does_not_decide_what_the_deep_random_model_says():
    sizes = {"width": 128, "heads": 2, "kv_heads": 1, "mlp_width": 128, "vocab_size": 256, "lora_rank": 16}
    config, device = replace(lora_peer.SHAPES["qwen2.5-1.5b"], **sizes), open_device("cpu")
    model = build_model(config, lora_peer.random_weights(config, device), device.torch).float()
    tokens = torch.randint(256, (1, 64), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        exact = model(tokens)
        with torch.autocast("cpu", torch.bfloat16):
            assert (model(tokens) - exact).norm() < 0.05 * exact.norm()


def test_nanochats_schedules_have_the_values_of_its_training_script():
    found = nanochat_peer.schedules(2000)
    assert found["lr"][[0, 39, 700, 1350]] == pytest.approx([1 / 40, 1, 1, 0.525])
    assert found["momentum"][[0, 200, 500, 1350]] == pytest.approx([0.85, 0.91, 0.97, 0.935])
    assert found["weight_decay"][[0, 1000]] == pytest.approx([1, 0.5])


@pytest.mark.skipif("NANOCHAT" not in os.environ, reason="NANOCHAT names no clone of nanochat")
def test_nanochat_learns_the_sample_and_is_held_against_our_run(cli, tmp_path):
    keys = ["model.context=32", "train.tokens_per_step=512", "train.steps=30", "train.eval_steps=32", "comparison=one"]
    cli("stage=pretrain", "device=cpu", "optimizer.matrices=muon", *keys)
    options = ["--layers=1", "--context=32", "--steps=30", "--device=cpu", "--comparison=one"]
    assert nanochat_peer.main(os.environ["NANOCHAT"], *options) == 0
    text = peers.nanochat(load_records(tmp_path / "results")).text
    assert "for nanochat-1x128 on" in text


def assert_peft_follows():
    Path("qa.csv").write_text("question,answer\n" + "".join(f"What follows {n}?,It is {n + 1}.\n" for n in range(40)))
    assert lora_peer.main("tiny", "qa.csv", "--backend=eager", "--device=cpu", "--steps=4", "--rank=4") == 0
    ours, theirs = load_records(Path("results"))
    assert (ours.backend, theirs.backend, theirs.comparison) == ("eager", "peft", ours.comparison)
    assert theirs.raw["first_losses"][0] == pytest.approx(ours.raw["first_losses"][0], rel=1e-5)
    assert theirs.raw["first_losses"] == pytest.approx(ours.raw["first_losses"], rel=1e-3)
