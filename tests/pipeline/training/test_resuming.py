"""A run remembers how it was started, and its best checkpoint is its best validation."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

from support import ROOT, SMALL, tensor_bytes
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Shape
from tenfold.experiments.running.resuming import keys_to_remember
from tenfold.experiments.running.runner import run_cell
from tenfold.experiments.settings import GateConfig, Settings
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.history import run_histories
from tenfold.pipeline.tokens.current import current_dataset
from tenfold.pipeline.training.batches import Row, micro_batches
from tenfold.pipeline.training.config import TrainConfig
from tenfold.pipeline.training.curves import read_curves
from tenfold.pipeline.training.session import Session
from tenfold.pipeline.workdir import RunFolder

PRETRAIN = ["stage=pretrain", *SMALL, "train.sample_tokens=0"]
RESUME = ["stage=pretrain", "gate.enabled=false"]
ONE_STEP = "train.max_hours=1e-9"
RUN = RunFolder(Path("runs/pretrain/default"))


def kept():
    return [int(folder.name[5:]) for folder in RUN.checkpoint_folders()]


def learning_rates():
    return list(read_curves(RUN.path / "tensorboard").curves["train/lr"].values())


def write_corpus(name, start=0):
    Path(name).write_text(" ".join(map(str, range(start, start + 1500))))


def test_a_recipe_gives_a_new_model_heads_of_128_and_leaves_a_stored_model_its_own(cli, refused):
    keys = [*RESUME, "device=cpu", "recipe=fast", "model.layers=1", "model.width=256", "model.context=16"]
    keys += ["model.vocab_size=512", "train.tokens_per_step=16", "train.sample_tokens=0", "train.eval_steps=1"]
    assert cli(*keys, "train.steps=1", "run=new").record.config["model"]["heads"] == 2
    cli(*keys, "train.steps=1", "model.heads=16")
    assert cli(*keys, "train.steps=2").record.config["model"]["heads"] == 16
    assert cli(*keys, "stage=evaluate").record.config["model"]["heads"] == 16
    assert "model.heads is 16, not 2" in refused(*keys, "train.steps=3", "model.heads=2")
    assert "314m-modern, not 314m-shortcuts" in refused(*keys, "train.steps=3", "recipe=fastest")


def test_a_recipe_leaves_a_run_the_optimiser_settings_that_it_began_with(cli):
    def settings(*more):
        optimizer = cli(*keys, *more).record.config["optimizer"]
        return optimizer["beta2"], optimizer["weight_decay"]

    keys = [*RESUME, "device=cpu", "recipe=fast", "model.layers=1", "model.width=32", "model.context=16"]
    keys += ["model.vocab_size=512", "train.tokens_per_step=16", "train.sample_tokens=0", "train.eval_steps=1"]
    assert settings("train.steps=1", "run=new") == (0.995, 0.05)
    assert settings("train.steps=1", "optimizer.beta2=0.95", "optimizer.weight_decay=0.1") == (0.95, 0.1)
    assert settings("train.steps=2") == (0.95, 0.1)


def test_the_runs_name_alone_resumes_it_to_the_bits_of_an_unbroken_run(cli):
    write_corpus("a.txt")
    write_corpus("b.txt", 5000)
    keys = [*PRETRAIN, "data.corpus=a.txt", "data.vocab_size=300", "recipe=fast", "model.layers=1", "model.heads=2"]
    keys += ["model.vocab_size=320", "seed=5", "backend=naive", "precision=bf16", "memory_gib=9", "train.lr=1e-5"]
    keys += ["train.tokens=1500", "train.keep=10", "train.save_every=1", "optimizer.weight_decay=0.3"]
    unbroken = cli(*keys, "run=unbroken").record
    cli(*keys, ONE_STEP)
    cli("stage=prepare", "data.corpus=b.txt", "data.vocab_size=300")
    Path("a.txt").unlink()
    record = cli(*RESUME).record
    assert kept() == list(range(1, 9))
    assert tensor_bytes(RUN.folder_for(8)) == tensor_bytes(Path(unbroken.metrics["checkpoint"]))
    assert (record.backend, record.precision, record.config["memory_gib"]) == ("naive", "bf16", 9)
    assert current_dataset(Path("runs")).manifest.source == "b.txt"


def test_the_corpus_can_be_named_again_without_the_keys_that_prepared_it(cli):
    write_corpus("a.txt")
    write_corpus("b.txt", 5000)
    cli("stage=prepare", "data.corpus=a.txt", "data.vocab_size=300")
    cli(*PRETRAIN, "train.steps=1")
    cli("stage=prepare", "data.corpus=b.txt", "data.vocab_size=300")
    assert cli(*RESUME, "train.steps=2", "data.corpus=a.txt").record.first_step == 2


def test_a_typed_key_wins_even_at_its_default_and_is_then_remembered(cli):
    cli(*PRETRAIN, "train.epochs=0.25", "train.save_every=1", "train.keep=10", "train.lr=1e-3", "backend=naive")
    record = cli(*RESUME, "train.steps=7", "train.keep=3", "train.lr=null", "backend=eager", "model.width=32").record
    assert (record.backend, record.metrics["lr"], kept()) == ("eager", 0.4 / 32, [5, 6, 7])
    record = cli(*RESUME, "train.steps=8").record
    assert (record.backend, record.metrics["lr"], kept()) == ("eager", 0.4 / 32, [6, 7, 8])


def test_a_key_from_a_chosen_file_counts_as_typed(cli, refused):
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/plain.yaml").write_text("# @package _global_\ntrain:\n  decay: cosine\n")
    cli(*PRETRAIN, "train.steps=1", "train.decay=linear", "train.keep=7")
    train = cli(*RESUME, "--config-dir", "conf", "recipe=plain", "train.steps=2").record.config["train"]
    assert (train["decay"], train["keep"]) == ("cosine", 7)
    assert "model.width is 32, not 128" in refused(*RESUME, "model=tiny", "train.steps=3")
    assert "model.name is tiny, not 314m-modern" in refused(*RESUME, "recipe=fast", "train.steps=3")


def test_settings_built_in_python_resume_in_the_same_way(cli):
    def resumed(steps, **changes):
        settings = Settings("pretrain", train=TrainConfig(steps=steps), gate=GateConfig(enabled=False), **changes)
        train = run_cell(settings).record.config["train"]
        return train["steps"], train["lr"], train["keep"]

    cli(*PRETRAIN, "train.steps=1", "train.lr=1e-5", "train.keep=10")
    assert resumed(2) == (2, 1e-5, 10)
    assert resumed(3, typed=("train.keep",)) == (3, 1e-5, 3)


def test_only_the_file_of_a_users_model_is_typed_again(cli, refused):
    file = f"own.file={ROOT / 'tests/stored/own-model/bigram.py'}"
    keys = ["own.arguments=width=6", "own.context=16", "data.vocab_size=260", "train.steps=2", "device=cpu"]
    cli(*RESUME, file, *keys, ONE_STEP)
    assert "Set own.file" in refused(*RESUME)
    assert cli(*RESUME, file).record.metrics["last_step"] == 2


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again_as_it_was(cli, monkeypatch):
    real = Session.run

    def run(self, *arguments):
        shutil.copytree("runs", "killed")  # what a kill at this moment leaves
        real(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "run", run)
        cli(*PRETRAIN, "train.steps=2", "train.lr=1e-4", "seed=3")
    again = cli(*RESUME, "workdir=killed").record
    assert tensor_bytes(Path(again.metrics["checkpoint"])) == tensor_bytes(RUN.folder_for(2))


def test_a_start_that_failed_is_not_remembered(cli, refused):
    refused(*PRETRAIN, "train.steps=9", "train.lr=1e30")
    assert cli(*PRETRAIN, "train.steps=1").record.metrics["lr"] == 0.4 / 32


@pytest.mark.parametrize("decay", ["cosine", "linear", "wsd"])
def test_an_extended_run_warms_up_again(cli, decay):
    cli(*PRETRAIN, "train.steps=4", "train.lr=0.01", f"train.decay={decay}")
    cli(*RESUME, "train.steps=30")
    fractions = [rate / 0.01 for rate in learning_rates()[3:]]
    assert fractions[:5] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5])
    assert max(later - earlier for earlier, later in itertools.pairwise(fractions)) < 0.1001
    assert fractions[-1] == pytest.approx(0.1)


def test_a_stop_within_the_second_warm_up_changes_nothing(cli):
    cli(*PRETRAIN, "train.steps=4")
    shutil.copytree(RUN.path, RUN.path.with_name("unbroken"))
    cli(*RESUME, "train.steps=12", "run=unbroken")
    cli(*RESUME, "train.steps=12", ONE_STEP)
    cli(*RESUME)
    assert tensor_bytes(RUN.folder_for(12)) == tensor_bytes(Path("runs/pretrain/unbroken/step-0000012"))


def test_trained_weights_get_the_lower_learning_rate_and_keep_it(cli, pretrained):
    further = [*RESUME, "device=cpu", "run=further", "train.sample_tokens=0"]
    assert cli(*further, f"checkpoint={pretrained}", "train.steps=1").record.metrics["lr"] == 0.02 / 32
    shutil.rmtree(pretrained.parent)
    assert cli(*further, "train.steps=2").record.metrics["lr"] == 0.02 / 32


def test_the_best_checkpoint_is_the_best_validation_between_saves_and_across_sessions(cli, monkeypatch):
    evaluate = Session._evaluate

    def best_at_step_20(session, groups):
        """Real losses this close together are ranked differently on different CPUs."""
        return evaluate(session, groups) + (0 if session.result.last_step == 20 else 2)

    monkeypatch.setattr(Session, "_evaluate", best_at_step_20)
    keys = ["train.eval_every=2", "train.keep=1", "train.decay=constant"]
    seen = cli(*PRETRAIN, *keys, "train.steps=7").record.raw["validation"]
    seen += cli(*RESUME, "train.steps=25").record.raw["validation"]
    seen += cli(*RESUME, "train.steps=41").record.raw["validation"]
    step, loss = min(seen, key=lambda pair: pair[1])
    assert step == 20
    assert kept() == [step, 41]
    found = cli("stage=evaluate", "checkpoint=best", "device=cpu", "gate.enabled=false").record
    assert found.metrics["validation_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("change", ["train.eval_steps=3", "train.tokens_per_step=144"])
def test_the_best_is_ranked_on_one_text_when_the_validation_changes(cli, change):
    keys = ["train.tokens_per_step=48", "train.eval_steps=1", "train.eval_every=1", "train.save_every=1"]
    cli(*PRETRAIN, *keys, "train.steps=2", "train.keep=99", "train.decay=constant", "train.lr=0.02")
    cli(*RESUME, change, "train.steps=5")
    cli(*RESUME, "train.steps=8")
    backend, stream = (
        create_backend("eager", open_device("cpu"), "fp32"),
        current_dataset(Path("runs")).stream("validation"),
    )
    batches = micro_batches([Row(stream.read(0, 49))], Shape(1, 48))
    checkpoints = [Checkpoint.open(folder) for folder in RUN.checkpoint_folders()]
    losses = {c.progress.step: backend.evaluator(c.model, c.weights()).evaluate(batches) for c in checkpoints}
    assert RUN.latest().progress.validation_loss != pytest.approx(losses[8], rel=1e-3)  # the text did change
    assert RUN.best().progress.step == min(losses, key=losses.get)
    assert RUN.best_loss() == pytest.approx(min(losses.values()), rel=1e-5)
    assert run_histories(Path("runs"))[0].best_loss == pytest.approx(min(losses.values()), rel=1e-5)


def test_saves_for_the_best_do_not_crowd_out_the_regular_ones(cli):
    cli(*PRETRAIN, "train.steps=12", "train.eval_every=1", "train.save_every=4", "train.lr=1e-3")
    assert kept() == [4, 8, 12]


@pytest.mark.parametrize("first_session", [[], [ONE_STEP]])
def test_the_best_is_the_starting_model_if_training_only_harmed_it(cli, pretrained, first_session):
    further = [*RESUME, "device=cpu", "run=further"]
    cli(*further, f"checkpoint={pretrained}", "train.steps=3", "train.lr=0.05", *first_session)
    cli(*further)
    best = RunFolder(Path("runs/pretrain/further")).best()
    assert best.progress.step == 0
    torch.testing.assert_close(best.weights(), Checkpoint.open(pretrained).weights(), atol=0, rtol=0)


def test_a_damaged_checkpoint_is_not_passed_over_for_the_second_best(refused, pretrained):
    (pretrained.with_name("step-0000020") / "state.json").write_text("{")
    assert "step-0000020/state.json is damaged" in refused("stage=evaluate", "checkpoint=best")


def test_a_checkpoint_that_holds_a_users_file_is_not_pruned(cli, pretrained):
    (RUN.folder_for(10) / "notes.json").write_text(json.dumps("mine"))
    cli(*RESUME, "train.steps=31", "train.keep=1")
    assert kept()[0] == 10
    assert 20 not in kept()


def test_a_run_remembers_no_key_that_names_code():
    options = {"gemm": "mine.mojo", "attention_kernel": "mine.mojo", "compiled_dir": "mine", "matmul": "auto"}
    remembered = keys_to_remember(Settings(backend="max", backend_options=options))
    assert [key for key in remembered if key.startswith("backend.")] == ["backend.matmul"]
