"""Builds the command that trains the measured model with the winning backend."""

import shlex
from dataclasses import asdict

from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.registry import all_backends
from tenfold.experiments.records import Record
from tenfold.experiments.report.speeds import Race, Ratio, speed
from tenfold.model.config import PRESETS

_MEMORY_KEYS = ("micro_batch", "activation_checkpointing")


def advised_record(race: Race) -> Record:
    """Return the record to recommend. Of those that tie for fastest, it is the one that needs the least set-up."""
    order = [info.name for info in sorted(all_backends(), key=lambda info: info.is_baseline)]
    ours = [record for record in race.counted if record.backend in order] or race.counted  # a peer has no command
    best = max(ours, key=speed)
    tied = [record for record in ours if Ratio(best, record).is_tie]

    def effort(record: Record) -> tuple[bool, int, bool, float]:
        place = order.index(record.backend) if record.backend in order else 0
        return bool(record.variant), place, record.precision == "fp8", -speed(record)

    return min(tied, key=effort)


def _key(name: str, value: object) -> str:
    return f"{name}={'null' if value is None else str(value).lower() if isinstance(value, bool) else value}"


def _model_keys(record: Record) -> list[str]:
    """Return the keys that select the record's model.

    A user's YAML file is spelled out, as its path is not recorded.
    """
    if (own := record.config.get("own") or {}).get("file"):
        typed = {key: value for key, value in own.items() if value is not None and (key, value) != ("recognize", True)}
        return [_key(f"own.{key}", value) for key, value in typed.items()]
    preset, recorded = record.model if record.model in PRESETS else "314m", record.config.get("model") or {}
    changed = (key for key, usual in asdict(PRESETS[preset]).items() if recorded.get(key, usual) != usual)
    return [f"model={preset}", *(_key(f"model.{key}", recorded[key]) for key in changed)]


def backend_keys(record: Record) -> list[str]:
    options, changed = record.config.get("backend_options", {}), (w.partition("=")[0] for w in record.variant.split())
    keys = [_key(f"backend.{key}", options[key]) for key in changed if key in options]
    return [f"backend={record.backend}", f"precision={record.precision}", *keys]


def training_command(record: Record) -> str:
    words, train = ["stage=pretrain", *_model_keys(record), *backend_keys(record)], record.config.get("train", {})
    words += [f"memory_gib={cap:g}"] if (cap := record.config.get("memory_gib")) else []
    recorded, usual = record.config.get("optimizer", {}), asdict(OptimizerConfig())
    words += [_key(f"optimizer.{key}", recorded[key]) for key in usual if recorded.get(key, usual[key]) != usual[key]]
    if train.get("tokens_per_step"):  # the benchmark may have rounded it up, and training does not
        words.append(_key("train.tokens_per_step", record.tokens_per_step))
    words += [_key(f"train.{key}", train[key]) for key in _MEMORY_KEYS if train.get(key)]
    return shlex.join(["tenfold", *words])
