"""Several cells side by side, each in its own process and its own folder."""

import multiprocessing
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tenfold.console import say
from tenfold.experiments.cell import Placement
from tenfold.experiments.records import Record, new_id
from tenfold.experiments.runner import results_dir, run_cell, save, start_record
from tenfold.experiments.settings import STAGES, Settings
from tenfold.experiments.summary import comparison_text
from tenfold.pipeline.interrupts import deferred_signals, exit_with_parent, raise_on_sigterm

_TRAINED = ["sft", "pretrain"]


def run_sweep(cells: Sequence[Settings]) -> int:
    """Returns the exit status: 1 if a cell failed or was incorrect, but 0 if it was unsupported or unavailable."""
    sweep_id = new_id()
    # Later stages all take the first checkpoint that this sweep made of their model, so they start from the same.
    sources: dict[tuple[object, str], Path] = {}
    records, ordered = [], _in_stage_order(cells)
    with deferred_signals() as stop:
        for number, settings in enumerate(ordered, start=1):
            settings = replace(settings, comparison=settings.comparison or sweep_id)
            record = start_record(settings)
            say(f"\n[{number}/{len(ordered)}] {settings.stage} {record.backend} {record.variant}".rstrip())
            folder = Path(settings.workdir).expanduser() / "sweeps" / sweep_id
            wanted = {"prepare": [], "precompile": [], "verify": [], "pretrain": [], "sft": ["pretrain"]}.get(
                settings.stage, _TRAINED
            )
            source = next(filter(None, (sources.get((settings.model, stage)) for stage in wanted)), None)
            placement = Placement(
                folder / f"{number}-{settings.stage}-{record.backend}".rstrip("-"), source, unattended=True
            )
            process = multiprocessing.get_context("spawn").Process(target=_cell, args=(settings, placement, record))
            process.start()
            while process.is_alive():
                process.join(0.2)
                if stop.signal:
                    process.terminate()  # it saves first
                    process.join()
            records.append(record := _collect(record, settings, process.exitcode))
            if stop.signal:
                return 128 + stop.signal
            if record.status == "ok" and "checkpoint" in record.metrics:
                sources.setdefault((settings.model, settings.stage), Path(record.metrics["checkpoint"]))
    say(f"\n{comparison_text(records)}\nAll records are in {results_dir(cells[0]) / 'summary.csv'}.")
    return int(any(record.status in ("failed", "incorrect") for record in records))


def _in_stage_order(cells: Sequence[Settings]) -> list[Settings]:
    """Work that no backend affects is done once."""
    kept: dict[object, Settings] = {}
    for index, cell in enumerate(sorted(cells, key=lambda cell: STAGES.index(cell.stage))):
        work: object = index
        if cell.stage == "prepare":
            work = (cell.data, cell.workdir)
        elif cell.stage == "export":
            work = (cell.workdir, cell.model, cell.checkpoint, cell.export, cell.export.weight_format(cell.precision))
        kept.setdefault(work, cell)
    return list(kept.values())


def _cell(settings: Settings, placement: Placement, record: Record) -> None:
    exit_with_parent()
    raise_on_sigterm()
    sys.exit(run_cell(settings, placement, record).exit_status)


def _collect(record: Record, settings: Settings, exit_code: int | None) -> Record:
    path = record.path(results_dir(settings))
    if path.exists():
        return Record.load(path)
    record.status, record.reason = "failed", f"The process ended with code {exit_code} and left no record."
    save(record, settings)
    return record
