"""Running one cell in this process, and turning however it ends into a record and an exit status."""

from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from tenfold.backends import backend_module
from tenfold.backends.device import is_out_of_memory
from tenfold.backends.ranks import Ranks, leave
from tenfold.console import mute, say, say_anyway
from tenfold.errors import UnavailableError, UnsupportedError, UserError, WrongResultError, describe_os_error, require
from tenfold.experiments import provenance
from tenfold.experiments.cell import Cell, GateFailedError, Placement
from tenfold.experiments.records import Record, new_id
from tenfold.experiments.settings import BACKEND_FREE_STAGES, Settings
from tenfold.experiments.stages import RUNNERS
from tenfold.experiments.summary import write_summary
from tenfold.pipeline.export.checks import WrongExportError
from tenfold.pipeline.interrupts import StoppedError

_STATUSES: dict[type[Exception], str] = {
    GateFailedError: "incorrect",
    WrongResultError: "incorrect",
    WrongExportError: "incorrect",
    UnsupportedError: "unsupported",
    UnavailableError: "unavailable",
}
_READING_STAGES = ("infer", "evaluate")  # their answer is printed, so they can do without a record
_OUT_OF_MEMORY = (
    "Out of memory. Saved checkpoints are intact. Close other programs or raise memory_gib, then run the same command; "
    "in training, a lower train.micro_batch or train.activation_checkpointing=true needs less."
)


class Outcome(NamedTuple):
    record: Record
    exit_status: int  # 0; 1 if the gate failed; 2 for a user's error; 128 + a signal's number


def start_record(settings: Settings) -> Record:
    record_id, config = new_id(), asdict(settings)
    config["infer"]["prompt"] = None if settings.infer.prompt is None else "(not kept)"  # records get shared
    record = Record(record_id, settings.comparison or record_id, settings.stage, config=config)
    record.commit, record.source = provenance.commit(), provenance.source_fingerprint()
    record.versions = provenance.versions()
    if settings.stage not in BACKEND_FREE_STAGES:
        defaults = asdict(backend_module(settings.backend).Options())
        changed = {key: value for key, value in settings.backend_options.items() if value != defaults.get(key)}
        changed.pop("compiled_dir", None)  # a place, which changes no result
        changed |= (
            {"fuse_attention": True}
            if settings.own.fuse_attention and settings.backend in ("eager", "compile", "triton")
            else {}
        )
        label = " ".join(key if value is True else f"{key}={value}" for key, value in changed.items())
        record.backend, record.variant = settings.backend, settings.variant or label
        record.model = settings.model.name if settings.model else ""
    return record


def results_dir(settings: Settings) -> Path:
    return Path(settings.results_dir).expanduser()


def _make_results_dir(settings: Settings, needed: bool) -> bool:
    """Whether it takes a record. Where one is `needed`, this fails now, and not after days."""
    folder = results_dir(settings) / "records"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        if needed:
            raise OSError(error.errno, error.strerror, str(folder)) from None
        return False
    return True


def run_cell(settings: Settings, placement: Placement | None = None, record: Record | None = None) -> Outcome:
    """A user's error is printed and recorded, not raised. A bug is recorded and raised."""
    record = record or start_record(settings)
    _make_results_dir(settings, needed=settings.stage not in _READING_STAGES)
    exit_status, ranks = 0, settings.ranks or Ranks()
    if not ranks.leads:
        mute()
    try:
        _check_launch(settings)
        RUNNERS[settings.stage](_with_backend_chosen(Cell(settings, placement or Placement(), record)))
    except KeyboardInterrupt as stop:
        exit_status = stop.exit_status if isinstance(stop, StoppedError) else 130
        if record.first_step is None:
            record.status, record.reason = "failed", "Interrupted."
            say("Interrupted. What was finished is kept, and the same command goes on from there.")
    except BrokenPipeError:
        record.reason = "Standard output was closed."
        raise
    except Exception as error:
        record.status, record.reason = _STATUSES.get(type(error), "failed"), _explain(error)
        if not record.reason:
            record.reason = repr(error)[:2000]
            raise
        say_anyway(f"Error{'' if ranks.leads else f' on rank {ranks.rank}'}: {record.reason}")
        exit_status = 1 if record.status == "incorrect" else 2
    finally:
        if ranks.leads:
            save(record, settings)
    if settings.ranks and not exit_status:  # after a failure, leaving would wait for the ranks that are lost
        leave()
    return Outcome(record, exit_status)


def _check_launch(settings: Settings) -> None:
    require(
        settings.ranks is not None or not settings.train.parallel,
        "train.parallel needs torchrun. Start this as: torchrun --nproc-per-node gpu -m tenfold.run KEY=VALUE ...",
    )
    require(
        settings.ranks is None or settings.backend != "auto",
        "backend=auto races in one process. Under torchrun, name backend=compile or eager.",
    )


def _with_backend_chosen(cell: Cell) -> Cell:
    if cell.settings.backend != "auto" or cell.settings.stage in BACKEND_FREE_STAGES:
        return cell
    from tenfold.experiments.auto import resolved  # which runs cells of its own

    settings, record = resolved(cell), cell.record
    record.backend, record.variant = settings.backend, start_record(settings).variant
    return replace(cell, settings=settings)


def _explain(error: Exception) -> str:
    """Empty if it is not something that a user can put right."""
    if isinstance(error, UserError):
        return str(error)
    if is_out_of_memory(error):
        return _OUT_OF_MEMORY
    return describe_os_error(error) if isinstance(error, OSError) else ""


def save(record: Record, settings: Settings) -> None:
    try:
        record.save(results_dir(settings))
        write_summary(results_dir(settings))
    except OSError as error:  # it must not hide how the run itself ended
        say(f"The record or summary could not be written: {describe_os_error(error)}")
