"""Real processes under torchrun, on the CPU. The oracle is the same command in one process."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import GPT2_STYLE, ROOT, SMALL, needs_triton, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.hardware.ranks import Ranks, join, launched_ranks, leave
from tenfold.backends.interface import Parallelism, Shape, TrainerSpec, TrainState
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.experiments.records import load_records
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.pretrain import TextWindows
from tenfold.pipeline.tokens.current import current_dataset
from tenfold.pipeline.training.batches import Row, micro_batches
from tenfold.pipeline.workdir import RunFolder

# Five rows a step, two at a time: the ranks get unequal shares, and unequal numbers of micro-batches.
PRETRAIN = ["stage=pretrain", *SMALL, "train.tokens_per_step=240", "train.micro_batch=2", "train.decay=constant"]
PRETRAIN += ["train.warmup_steps=0", "train.eval_steps=1", "optimizer.eps=1e-4"]
FSDP = ["train.parallel=fsdp"]
RUN = RunFolder(Path("runs/pretrain/default"))
slow = pytest.mark.slow


def launch(count, *keys):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    return subprocess.Popen([*command, ROOT / "run.py", *keys], stderr=subprocess.PIPE, text=True)


def torchrun(count, *keys, jobs=1):
    """Run a job under torchrun, and return the one record that it leaves."""
    before, job = len(load_records(Path("results"))), launch(count, *keys)
    messages = job.communicate(timeout=600)[1]
    assert job.returncode == 0 and messages.count("Finished, and saved") == jobs, messages
    (record,) = load_records(Path("results"))[before:]
    assert record.world_size == count
    return record


def assert_same_state(first, second):
    ours, theirs = (Checkpoint.open(Path(record.metrics["checkpoint"])).train_state() for record in (first, second))
    torch.testing.assert_close(
        {**ours.weights, **ours.moments}, {**theirs.weights, **theirs.moments}, atol=2e-5, rtol=1e-3
    )


@slow
@pytest.mark.parametrize("rule", [pytest.param("adamw", marks=pytest.mark.exhaustive), "muon"])  # Muon runs both
def test_a_run_moves_between_engines_and_numbers_of_ranks_with_the_losses_of_one_process(cli, rule):
    keys = [*PRETRAIN, f"optimizer.matrices={rule}", f"model.tied_embeddings={rule == 'muon'}"]
    alone = cli(*keys, "train.steps=16", "workdir=alone").record
    sessions = [
        torchrun(2, *keys, "train.steps=4", "gate.enabled=true"),
        torchrun(2, *keys, "train.steps=8", *FSDP, "gate.enabled=true"),
        torchrun(3, *keys, "train.steps=12", *FSDP, "train.cpu_offload=true", "train.activation_checkpointing=true"),
        cli(*keys, "train.steps=16").record,
    ]
    assert [loss for record in sessions for loss in record.raw["losses"]] == pytest.approx(
        alone.raw["losses"], abs=1e-4
    )
    assert sessions[0].raw["validation"][0] == pytest.approx(alone.raw["validation"][0], abs=1e-5)
    assert_same_state(sessions[-1], alone)
    assert [record.gate for record in sessions[:2]] == ["pass", "pass"] and set(sessions[1].raw["step_tokens"]) == {240}
    assert "DDP" in sessions[0].provider and "FSDP2" in sessions[1].provider
    assert len(list((RUN.path / "tensorboard").iterdir())) == len(sessions)


@slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_fine_tuning_has_the_losses_and_scores_of_one_process(cli, pretrained, engine):
    keys = [
        "stage=sft",
        "device=cpu",
        "gate.enabled=false",
        "train.steps=12",
        "sft.scored_examples=2",
        "optimizer.eps=1e-4",
    ]
    alone, shared = cli(*keys, "run=alone").record, torchrun(2, *keys, f"train.parallel={engine}", jobs=2)
    assert shared.raw["losses"] == pytest.approx(alone.raw["losses"], abs=1e-4)
    for name in ("validation_loss", "f1", "last_step", "trained_f1"):
        assert shared.metrics[name] == pytest.approx(alone.metrics[name], abs=1e-4)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("keys", [["backend=compile"], ["backend=naive", "precision=fp16"]], ids=["compile", "fp16"])
def test_the_other_pytorch_paths_pass_the_gate(cli, engine, keys):
    assert (
        torchrun(2, *PRETRAIN, *keys, "train.steps=2", f"train.parallel={engine}", "gate.enabled=true").gate == "pass"
    )


def triton_steps(precision, path):
    """Each rank takes its share of the same five rows, and saves where it ends."""
    config, ranks = replace(GPT2_STYLE, layers=1), launched_ranks() or Ranks()
    backend = create_backend("triton", open_device("cpu"), precision)
    if ranks.size > 1:
        backend = backend.on_ranks(Parallelism(ranks))
        join(backend.device.torch)
    spec = TrainerSpec((Shape(2, 24),), OptimizerConfig(eps=1e-4))
    trainer, generator = backend.trainer(config, TrainState(random_weights(config)), spec), np.random.default_rng(0)
    steps = [[Row(tokens) for tokens in generator.integers(101, size=(5, 25))] for _ in range(2)]
    results = [trainer.step(micro_batches(rows[ranks.share], Shape(2, 24)), 1e-3) for rows in steps]
    save_file({**trainer.state().weights, "results": torch.tensor(results)}, f"{path}-{ranks.rank}")
    leave()


@slow
@needs_triton
@pytest.mark.parametrize(
    ("precision", "share"), [("fp32", 1e-4), pytest.param("fp8", 3e-2, marks=pytest.mark.exhaustive)]
)
def test_triton_on_two_ranks_follows_one_and_keeps_their_weights_the_same(tmp_path, precision, share):
    script = tmp_path / "steps.py"
    script.write_text(
        f"import runpy, sys; sys.path.append({str(ROOT / 'tests')!r})\n"
        f"runpy.run_path({__file__!r})['triton_steps']({precision!r}, {str(tmp_path / 'two')!r})"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script]
    subprocess.run(command, check=True, timeout=600)
    triton_steps(precision, tmp_path / "one")
    first, second, alone = (load_file(tmp_path / name) for name in ("two-0", "two-1", "one-0"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first["results"], alone["results"], atol=0, rtol=share)
    if precision == "fp32":
        torch.testing.assert_close(first, alone, atol=2e-5, rtol=share)


@slow
def test_a_users_own_model_trains_under_ddp(cli):
    keys = ["stage=pretrain", "device=cpu", f"own.file={ROOT / 'tests/stored/own-model/bigram.py'}", "own.context=64"]
    keys += ["data.vocab_size=260", "train.steps=4"]
    alone = cli(*keys, "run=alone").record
    assert torchrun(2, *keys).raw["losses"] == pytest.approx(alone.raw["losses"], abs=1e-4)


@slow
@pytest.mark.parametrize(("victim", "stop"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_when_a_rank_is_stopped_so_is_the_job_and_its_last_checkpoint_is_whole(cli, victim, stop):
    job = launch(2, *PRETRAIN, "train.steps=1000000", "train.save_every=2", *FSDP * victim)
    while len(RUN.checkpoint_folders()) < 2 and job.poll() is None:
        time.sleep(0.05)
    ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(job.pid).children()}
    os.kill(ranks[victim].pid, stop)
    messages = job.communicate(timeout=120)[1]
    assert job.returncode and not any(rank.is_running() for rank in ranks.values())
    if stop == signal.SIGTERM:
        assert "Stopped by request, and saved" in messages
    else:  # torchrun's own SIGTERM may reach the other rank before it has reported the lost one
        assert "cannot be reached" in messages or "Interrupted. What was finished is kept" in messages
    step = RUN.latest().progress.step
    resumed = cli(*PRETRAIN, f"train.steps={step + 1}").record
    assert resumed.first_step == step + 1
    assert_same_state(resumed, cli(*PRETRAIN, f"train.steps={step + 1}", "run=alone").record)


def test_the_ranks_shares_of_a_step_are_disjoint_and_leave_nothing_out(pretrained):
    data = TextWindows(current_dataset(Path(pretrained.parents[2])), 48, 240, seed=0)
    whole, *shares = (
        [tuple(row.tokens) for row in data.step_rows(5, share).rows]
        for share in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    assert sorted(whole) == sorted(shares[0] + shares[1]) and len(set(whole)) == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["backend=triton", *FSDP], "backend=triton cannot shard"),
        (["backend=max"], "backend=max trains in one process"),
        (["backend=onnx"], "backend=onnx trains in one process"),
        (["backend.attention=mojo"], "The Mojo attention trains in one process"),
        (["backend=auto"], "name backend=triton or compile or eager"),
        (["stage=infer"], "torchrun serves one stage=pretrain or stage=sft"),
        (["device=cuda:1"], "Each rank takes its own GPU"),
        (["train.cpu_offload=true"], "needs train.parallel=fsdp"),
    ],
)
def test_what_cannot_run_this_way_says_so_before_any_work(refused, monkeypatch, keys, message):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "0"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    assert message in refused("stage=pretrain", "device=cpu", *keys) and not Path("runs").exists()


def test_an_engine_without_torchrun_gets_the_command(refused):
    assert "torchrun --nproc-per-node" in refused("stage=pretrain", *FSDP)
