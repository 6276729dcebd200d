"""model=auto, and the step size of a run of hours. Where a choice depends on the speed, the tests give the speed."""

import re
from pathlib import Path

import pytest

from tenfold.backends import create_backend
from tenfold.backends.hardware.device import Device, open_device
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.conf.arguments import parse_arguments
from tenfold.conf.compose import make_plan
from tenfold.conf.keywords import settings_from
from tenfold.errors import UserError
from tenfold.experiments.running import sizing, speed
from tenfold.experiments.running.cell import Cell, Placement
from tenfold.experiments.running.recording import start_record
from tenfold.model.config import ModelConfig
from tenfold.pipeline.pretrain import pretraining_job
from tenfold.pipeline.tokens.current import current_dataset
from tenfold.pipeline.training.config import TrainConfig
from tenfold.pipeline.workdir import RunFolder

QUICK = ["device=cpu", "gate.enabled=false", "train.sample_tokens=0", "train.eval_steps=1"]
AUTO = ["model=auto", "model.context=16", *QUICK]
ONE_STEP = "train.max_hours=1e-9"
RUN = RunFolder(Path("runs/pretrain/default"))


def cell_for(*keys):
    (settings,) = make_plan(parse_arguments(["stage=pretrain", *keys])).cells
    return Cell(settings, Placement(), start_record(settings))


@pytest.fixture
def sized(monkeypatch, pretrained_once, tmp_path):
    """Return what model=auto chooses on a device of 50 TFLOP/s, for a corpus and free memory of these sizes."""
    monkeypatch.chdir(tmp_path)

    def choose(*keys, corpus_tokens=10**11, free_gib=80):
        monkeypatch.setattr(Device, "free_bytes", lambda self: free_gib * 2**30)
        monkeypatch.setattr(sizing, "epoch_tokens", lambda tokens, context: corpus_tokens)
        monkeypatch.setattr(sizing._Sizer, "measure", lambda self: 50e12)
        cell, backend = cell_for("model=auto", *keys), create_backend("eager", open_device("cpu"), "fp32")
        return sizing.with_model_sized(cell, backend, current_dataset(pretrained_once)).settings

    return choose


def test_more_hours_give_a_larger_model_with_larger_steps_and_about_12_tokens_a_parameter(sized):
    short, long = sized("train.hours=1"), sized("train.hours=24")
    for settings in (short, long):
        tokens = 50e12 * 3600 * settings.train.hours / settings.model.flops_per_token()
        assert 8 < tokens / settings.model.block_parameters < 18
    assert long.train.tokens_per_step > short.train.tokens_per_step
    assert long.optimizer.weight_decay < short.optimizer.weight_decay


def test_a_length_in_tokens_sizes_the_model_without_a_speed(sized):
    assert sized("train.tokens=1e9").model.block_parameters == pytest.approx(1e9 / 12, rel=0.15)


def test_too_little_memory_gives_a_smaller_model_and_says_so(sized, capfd):
    assert 16 * sized("train.hours=24", free_gib=2).model.matmul_parameters < 2 * 2**30
    assert "does not fit in memory" in capfd.readouterr().err
    with pytest.raises(UserError, match="the smallest model needs"):
        sized("train.hours=24", "model.width=4096", "model.layers=2", free_gib=2)


def test_too_little_text_ends_the_run_after_four_epochs_and_says_so(sized, capfd):
    settings = sized("train.hours=24", corpus_tokens=10**7)
    assert settings.train.max_epochs == 4
    assert settings.model.block_parameters < 10**7
    assert "The text runs out" in capfd.readouterr().err


def test_typed_keys_win_even_at_their_defaults(sized):
    keys = ["model.layers=2", "model.heads=6", "model.vocab_size=4096", "train.tokens_per_step=2048", "train.lr=1e-5"]
    settings = sized("train.hours=8", *keys, "optimizer.weight_decay=0.1", "train.max_epochs=null")
    model, train = settings.model, settings.train
    assert (model.layers, model.heads, model.vocab_size) == (2, 6, 4096)
    assert (train.tokens_per_step, train.lr, train.max_epochs) == (2048, 1e-5, None)
    assert settings.optimizer.weight_decay == 0.1


@pytest.mark.parametrize("recipe", sorted(path.stem for path in Path(__file__).parents[2].glob("conf/recipe/*.yaml")))
def test_the_recipe_gives_the_block_and_the_optimiser_but_not_the_size(sized, recipe):
    plain, settings = cell_for(f"recipe={recipe}").settings, sized("train.hours=0.1", f"recipe={recipe}")
    assert settings.model.switches() == plain.model.switches()
    assert (settings.optimizer.matrices, settings.train.decay) == (plain.optimizer.matrices, plain.train.decay)
    assert settings.model.width < plain.model.width
    assert settings.optimizer.beta2 == plain.optimizer.beta2
    assert settings.optimizer.weight_decay != plain.optimizer.weight_decay


def test_without_a_recipe_it_takes_the_fast_one_in_the_library_too():
    named = cell_for("model=auto", "recipe=fast", "model.context=64").settings
    assert settings_from({"stage": "pretrain", "model": {"name": "auto", "context": 64}}) == named


def test_the_plans_choice_is_the_runs_and_a_resumed_run_keeps_it(cli, refused, monkeypatch):
    def choice(ran):
        return re.search(r"model=auto takes .*\n.*", ran.err)[0]

    monkeypatch.setattr(speed, "_PROBE_SECONDS", 0.01)
    planned = cli("stage=plan", *AUTO, "train.hours=1", "plan.seconds=0.01")
    monkeypatch.setattr(sizing, "tokens_per_second", None)  # nothing is measured again
    started = cli("stage=pretrain", *AUTO, "train.hours=1", "train.decay=linear", ONE_STEP)
    assert choice(started) == choice(planned)
    first = started.record.config
    for keys in ([], ["model=auto", "train.hours=100"]):
        record = cli("stage=pretrain", *QUICK, *keys, ONE_STEP).record
        for section in ("model", "optimizer"):
            assert record.config[section] == first[section]
        assert record.config["train"] | {"hours": 1} == first["train"]
    assert RUN.latest().progress.step == 3
    cli("stage=evaluate", *AUTO, "recipe=fast")
    assert "model.layers is 1, not 5" in refused("stage=pretrain", *AUTO, "model.layers=5")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "model.name is tiny, not auto"),
        (["stage=infer"], "model.name is tiny, not auto"),
        (["run=new", "checkpoint=latest"], "a checkpoint has its size"),
        (["stage=verify"], "has no size until stage=pretrain or stage=plan"),
        (["model.name=mine"], "names its own choice"),
        (["run=new", "model.context=8192"], "shorter than one sequence"),
    ],
)
def test_what_cannot_be_sized_is_refused(refused, pretrained, keys, message):
    assert message in refused("stage=pretrain", "model=auto", *QUICK, *keys)


def test_any_model_takes_its_step_from_the_tokens_that_fit_into_its_hours(cli, pretrained, monkeypatch):
    monkeypatch.setattr(sizing, "tokens_per_second", lambda *_: 1e5 / 3600)
    keys = [*QUICK, "model.width=16", "model.context=8", "train.hours=1", "run=new"]
    assert cli("stage=pretrain", *keys, ONE_STEP).record.tokens_per_step == 1024
    planned = cli("stage=plan", *keys, "plan.seconds=0.01").record
    assert planned.tokens_per_step == 1024
    assert planned.metrics["hours"] - planned.metrics["startup_seconds"] / 3600 == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_a_speed_can_be_measured_in_another_process_which_leaves_no_run(pretrained, tmp_path):
    cell, model = cell_for(*AUTO, f"workdir={tmp_path / 'runs'}"), ModelConfig(layers=1, width=16, context=16)
    train = TrainConfig(hours=1, benchmark_seconds=0.01)
    job = pretraining_job(RunFolder(tmp_path / "new"), model, current_dataset(cell.workdir), train, OptimizerConfig())
    assert speed._in_another_process(cell, job) > 0
    assert [path.name for path in pretrained.parents[1].iterdir()] == ["default"]
