"""A run remembers its keys. When it resumes, those that the user has set win, and the rest come from the run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tenfold import storage
from tenfold.backends import backend_module
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.registry import backend_info
from tenfold.console import say
from tenfold.errors import UserError, require
from tenfold.experiments.records import load_records
from tenfold.experiments.records.privacy import NOT_KEPT
from tenfold.experiments.running.models import auto_model_as, with_stored_heads
from tenfold.experiments.settings import Settings
from tenfold.model.config import ModelConfig
from tenfold.model.user.config import OpaqueConfig
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.training.config import LENGTHS, TrainConfig, warmup_steps
from tenfold.pipeline.workdir import RunFolder, run_folder

Keys = dict[str, Any]  # as on the command line, such as {"train.keep": 10}

_STARTED, _FORMAT_VERSION = "started.json", 1
_GENERAL = ("backend", "device", "precision", "memory_gib", "seed")
_BASE = ("checkpoint", "imported_context")
_SECTIONS = ("data", "train", "optimizer", "sft", "own")
_LENGTHS = tuple(f"train.{name}" for name in LENGTHS)
# A checkpoint has its tokenizer, and finds its data by a fingerprint, so it needs none of these.
_SOURCES = ("data.corpus", "data.mix", "data.qa", "data.tokenizer", "data.end_token")
_FORGOTTEN = (
    *("train.max_hours", "train.benchmark_seconds", "train.save", "train.parallel", "train.cpu_offload"),
    "data.workers",
    # A stored file never chooses code to run.
    *("own.file", "backend.gemm", "backend.attention_kernel", "backend.compiled_dir"),
)


def _flattened(config: Mapping[str, Any]) -> Keys:
    """Return the dotted keys of a `Settings` that has been converted to a dictionary."""
    keys = {name: config[name] for name in _GENERAL if name in config}
    keys |= {f"backend.{name}": value for name, value in config.get("backend_options", {}).items()}
    return keys | {f"{part}.{name}": value for part in _SECTIONS for name, value in config.get(part, {}).items()}


def keys_to_remember(settings: Settings) -> Keys:
    keys = _flattened(asdict(settings))
    return {key: value for key, value in keys.items() if key not in (*_FORGOTTEN, *_SOURCES)}


def note_start(settings: Settings, run: RunFolder) -> Path:
    """Write the keys into the run's folder, in case the process is killed before its first checkpoint."""
    keys = _flattened(asdict(settings)) | {name: getattr(settings, name) for name in _BASE}
    content = {"keys": keys, "model": settings.model and asdict(settings.model)}
    storage.write_versioned(run.path / _STARTED, "started", _FORMAT_VERSION, content)
    return run.path / _STARTED


def stored_keys(latest: Checkpoint, run: RunFolder, settings: Settings) -> Keys:
    """Return the keys of the session that saved the checkpoint."""
    return latest.progress.keys or _keys_before_version_4(latest, run, settings)


def resumed(settings: Settings) -> Settings:
    """Return the settings of a training stage, with the keys that the user has not set taken from its run."""
    run = run_folder(Path(settings.workdir).expanduser(), settings.stage, settings.run)
    if latest := run.latest():
        keys = {key: value for key, value in stored_keys(latest, run, settings).items() if key not in _SOURCES}
        if settings.names_checkpoint:
            keys["imported_context"] = latest.model.context
        own_file = latest.model.file if isinstance(latest.model, OpaqueConfig) else None
        model = latest.model if isinstance(latest.model, ModelConfig) else None
    elif (run.path / _STARTED).exists():
        keys, model = _started(run)
        own_file = keys.get("own.file")
    else:
        return settings
    require(
        own_file is None or settings.own.file is not None,
        f"{run.path} trains the model in {own_file}. Set own.file to that file, or start a new run with run=NAME.",
    )
    merged = _with_keys(settings, _applicable(keys, settings))
    before = _flattened(asdict(settings))
    taken = [f"{key}={value}" for key, value in _flattened(asdict(merged)).items() if before.get(key, value) != value]
    if taken:
        say(f"These keys come from {run.path}: {' '.join(taken)}")
    merged = replace(merged, model=_model(settings, model))
    # Compare the models now, before one of the run's keys is blamed for not fitting another model.
    if latest and model and merged.model:
        grown = replace(merged.model, vocab_size=max(merged.model.vocab_size, model.vocab_size))
        run.check_same(latest.lineage, replace(latest.lineage, model=grown))
    return merged


def _started(run: RunFolder) -> tuple[Keys, ModelConfig | None]:
    path, fix = run.path / _STARTED, "Delete it, and give the run's keys again."
    content = storage.read_versioned(path, "started", _FORMAT_VERSION, fix=fix)
    try:
        return dict(content["keys"]), content["model"] and ModelConfig(**content["model"])
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged. {fix}") from None


def _applicable(keys: Keys, settings: Settings) -> Keys:
    """Leave out the keys that the user has set, and those that would contradict them."""
    overruled = set(_FORGOTTEN)
    for alternatives in (_LENGTHS, ("data.corpus", "data.mix")):
        if any(map(settings.is_typed, alternatives)):
            overruled.update(alternatives)
    if "train.hours" in overruled and settings.train.hours is None:
        overruled.add("train.max_epochs")
    if settings.is_typed("backend") and settings.backend != keys.get("backend"):
        overruled.update(key for key in keys if key.startswith("backend."))
        if keys.get("precision") not in backend_info(settings.backend).precisions:
            overruled.add("precision")
    if settings.ranks and ":" in keys.get("device", ""):  # each rank takes its own GPU
        overruled.add("device")
    return {key: value for key, value in keys.items() if key not in overruled and not settings.is_typed(key)}


def _with_keys(settings: Settings, keys: Keys) -> Settings:
    def part(section: str, config: Any) -> Keys:
        return {item.name: keys[key] for item in fields(config) if (key := f"{section}.{item.name}") in keys}

    if keys.get("backend", settings.backend) != settings.backend:
        require(
            not any(settings.is_typed(f"backend.{name}") for name in settings.backend_options),
            f"The run has backend={keys['backend']}. Set backend too, to say whose keys these are.",
        )
        settings = settings.on_backend(keys["backend"])
    options = settings.backend_options | part("backend", backend_module(settings.backend).Options)
    sections = {name: getattr(settings, name) for name in _SECTIONS if name != "own" or settings.own.file}
    changed = {name: replace(config, **part(name, config)) for name, config in sections.items()}
    general = {name: keys[name] for name in (*_GENERAL, *_BASE) if name in keys}
    general["backend_is_unset"] = settings.backend_is_unset and "backend" not in keys
    return replace(settings, backend_options=options, **changed, **general)


def _model(settings: Settings, remembered: ModelConfig | None) -> ModelConfig | None:
    """Return the model to resume with.

    Single model keys override the run's model, while a preset is kept as it is, to be compared with the run's.
    """
    if remembered is None or settings.own.file:
        return settings.model
    if settings.model is None:
        return None if settings.names_checkpoint else remembered
    if settings.has_auto_model:
        return auto_model_as(settings, remembered)
    names = [key.removeprefix("model.") for key in settings.typed if key.startswith("model.")]
    if "model" in settings.typed or not names:
        return with_stored_heads(settings, remembered)
    return replace(remembered, **{name: getattr(settings.model, name) for name in names})


def _keys_before_version_4(latest: Checkpoint, run: RunFolder, settings: Settings) -> Keys:
    """Gather what the checkpoint, its run's folder and the record of its last session say."""
    lineage, progress, model = latest.lineage, latest.progress, latest.model
    keys: Keys = {"train.keep": max(TrainConfig.keep, len(run.checkpoint_folders()))}
    # Before checkpoint version 4 the recipes left these at their defaults, so an old run must not take the new values.
    keys |= {f"optimizer.{name}": getattr(OptimizerConfig, name) for name in ("beta2", "weight_decay")}
    if lineage.stage == "pretrain" and progress.step and progress.position % progress.step == 0:
        keys["train.tokens_per_step"] = progress.position // progress.step * model.context
    if isinstance(model, OpaqueConfig):
        keys |= {f"own.{name}": getattr(model, name) or None for name in ("factory", "arguments", "context")}
    keys |= _recorded_keys(latest, Path(settings.results_dir).expanduser())
    if progress.settings:
        keys |= dict.fromkeys(_LENGTHS) | progress.settings
        if keys["train.warmup_steps"] == warmup_steps(keys["train.steps"], TrainConfig()):
            keys["train.warmup_steps"] = None
    return keys | {"seed": lineage.seed, "optimizer.matrices": lineage.matrices}


def _recorded_keys(latest: Checkpoint, results_dir: Path) -> Keys:
    loss = latest.progress.validation_loss
    with suppress(OSError):
        for record in reversed(load_records(results_dir)):
            saved = Path(record.metrics.get("checkpoint", ""))
            if record.first_step is None or saved.parts[-3:] != latest.folder.parts[-3:]:
                continue
            # The loss identifies the checkpoint even if the workdir has moved.
            if record.metrics.get("validation_loss") == loss if loss else saved.resolve() == latest.folder.resolve():
                keys = _flattened(record.config) | {"train.lr": record.metrics.get("lr")}
                return {key: value for key, value in keys.items() if value != NOT_KEPT}
    return {}
