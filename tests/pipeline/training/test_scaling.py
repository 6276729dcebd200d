"""The scaling rules, and the defaults that follow a run's length."""

from dataclasses import replace
from pathlib import Path

import pytest

from tenfold.backends.optim.update import OptimizerConfig
from tenfold.model.config import PRESETS, ModelConfig
from tenfold.pipeline.pretrain import default_step, pretraining_job
from tenfold.pipeline.tokens.current import current_dataset
from tenfold.pipeline.training import scaling
from tenfold.pipeline.training.config import TrainConfig
from tenfold.pipeline.workdir import RunFolder

BLOCK = PRESETS["314m-modern"]


def chosen(flops, corpus_tokens=10**12):
    models = scaling.candidates(BLOCK)
    return scaling.best_size(models, lambda model: flops / model.flops_per_token(), corpus_tokens)


@pytest.mark.parametrize(("tokens", "step"), [(1e5, 2**14), (49e6, 2**14), (1e8, 2**15), (6e9, 2**18), (2e10, 2**19)])
def test_the_default_step_grows_with_the_run(tokens, step):
    assert default_step(tokens, 1024) == step


@pytest.mark.parametrize(("layers", "width"), [(6, 384), (12, 768), (20, 1280)])
def test_the_budget_of_one_of_nanochats_models_chooses_its_shape(layers, width):
    in_blocks = 12 * layers * width**2
    model = chosen(12 * in_blocks * (6 * (in_blocks + 30_000 * width) + 12 * layers * width * 1024))
    assert (model.layers, model.width, model.head_dim) == (layers, width, 128)


def test_a_small_corpus_limits_the_model_however_much_time_there_is():
    assert chosen(1e24, corpus_tokens=10**8).block_parameters == pytest.approx(4e8 / 6, rel=0.2)


@pytest.mark.parametrize("fixed", [{"layers": 3}, {"width": 320}, {"width": 100}, {"heads": 3}])
def test_a_fixed_size_is_kept_while_the_others_vary(fixed):
    models = scaling.candidates(replace(BLOCK, **{"width": 384, "heads": 1} | fixed), fixed)
    assert all(replace(model, **fixed) == model for model in models)
    assert len(models) > 30


def test_heads_have_a_size_that_the_fused_attention_takes():
    assert {model.head_dim for model in scaling.candidates(BLOCK)} == {64, 128}


def test_every_candidate_keeps_the_block():
    block = replace(BLOCK, kv_heads=2, mlp="swiglu")
    assert {replace(model, layers=20, width=1024, heads=16) for model in scaling.candidates(block)} == {block}


def test_the_weight_decay_has_the_published_timescale():
    tokens, lr = 20 * BLOCK.matmul_parameters, 2e-3
    timescale = 2**18 / (lr * scaling.weight_decay(BLOCK, tokens, 2**18, lr) * tokens)
    assert timescale == pytest.approx(0.22, abs=0.005)  # at 20 tokens a parameter


@pytest.mark.parametrize(
    ("keys", "step"),
    [
        ({"tokens": 1e3}, 16 * 8),
        ({"tokens": 1e5}, 1024),
        ({"epochs": 30}, 1024),
        ({"steps": 10**6}, 16 * 8),
        ({"tokens": 1e5, "benchmark_seconds": 1}, 16 * 8),
        ({"tokens": 1e5, "tokens_per_step": 64}, 64),
    ],
)
def test_only_a_real_run_of_tokens_or_epochs_gets_a_larger_step(pretrained_once, tmp_path, keys, step):
    model, tokens = ModelConfig(context=8), current_dataset(pretrained_once)
    job = pretraining_job(RunFolder(tmp_path), model, tokens, TrainConfig(**keys), OptimizerConfig())
    assert job.data.tokens_per_step == step


@pytest.mark.parametrize(("context", "step", "factor"), [(1024, 2**18, 2), (256, 2**13, 1), (4096, 2**16, 1)])
def test_the_learning_rate_follows_only_a_step_above_the_usual_one(pretrained_once, tmp_path, context, step, factor):
    train, tokens = TrainConfig(tokens_per_step=step, benchmark_seconds=1), current_dataset(pretrained_once)
    job = pretraining_job(RunFolder(tmp_path), ModelConfig(context=context), tokens, train, OptimizerConfig())
    assert job.peak_lr == pytest.approx(factor * 0.4 / 128)


def test_a_run_keeps_its_step_when_it_is_extended(cli):
    keys = ["stage=pretrain", "device=cpu", "gate.enabled=false", "train.max_hours=1e-9", "train.sample_tokens=0"]
    cli(*keys, "model.width=16", "model.context=8", "train.tokens=1000")
    assert cli(*keys, "train.tokens=1e6").record.tokens_per_step == 16 * 8


def test_a_run_that_stored_no_keys_keeps_the_defaults_that_it_began_with(pretrained, monkeypatch):
    run = RunFolder(Path(pretrained.parent))
    old = replace(latest := run.latest(), progress=replace(latest.progress, keys={}, settings={}))
    monkeypatch.setattr(RunFolder, "latest", lambda self: old)
    job = pretraining_job(run, old.model, current_dataset(run.workdir), TrainConfig(tokens=1e9), OptimizerConfig())
    assert job.data.samples_per_step == 16
