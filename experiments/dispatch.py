"""From settings to work: one stage, every stage in turn, the summary, or a sweep."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tenfold.console import say
from tenfold.errors import require
from tenfold.experiments.cell import Placement
from tenfold.experiments.runner import results_dir, run_cell
from tenfold.experiments.settings import Settings
from tenfold.experiments.sweep import run_sweep
from tenfold.pipeline.qa.reading import read_examples

_COMPARED_BACKENDS = ("naive", "eager", "compile")
_COMPARED_STEPS = 20


def dispatch(cells: Sequence[Settings], sweep: bool) -> int:
    """Returns the exit status."""
    require(
        cells[0].ranks is None or (not sweep and cells[0].stage in ("pretrain", "sft")),
        "torchrun serves one stage=pretrain or stage=sft. Run other stages, and sweeps, without it.",
    )
    if sweep:
        for cell in cells:
            require(
                cell.stage not in ("all", "report"),
                f"A sweep cannot run stage={cell.stage}. Name its stages, as in stage=pretrain,sft,infer.",
            )
        return _sweep_and_report(cells) if cells[0].experiment else run_sweep(cells)
    (settings,) = cells
    if settings.stage == "all":
        return run_all(settings)
    if settings.stage == "report":
        return report(results_dir(settings))
    return run_cell(settings).exit_status


def run_all(settings: Settings) -> int:
    """Every stage, each from the one before, and then a short comparison of the backends."""
    if settings.data.qa:
        read_examples(Path(settings.data.qa).expanduser(), settings.data)  # a bad file must not wait for pretraining
    source = None
    # Pretraining from a checkpoint prepares the corpus itself, with that checkpoint's tokenizer.
    for stage in ("prepare", "verify", "pretrain", "sft", "infer", "export")[bool(settings.checkpoint) :]:
        say(f"\n[{stage}]")
        checkpoint = None if source else settings.checkpoint
        gate = replace(settings.gate, quick=True) if settings.gate.quick is None else settings.gate
        cell = replace(settings, stage=stage, checkpoint=checkpoint, gate=gate)
        if stage == "export":  # the precision was meant for training, and there is no bf16 export
            cell = replace(cell, precision="auto")
        record, exit_status = run_cell(cell, Placement(source=source, unattended=True))
        if stage == "export" and record.status == "unavailable":
            break  # ONNX is an extra, and the message has said how to install it
        if exit_status or record.metrics.get("last_step", 0) < record.metrics.get("total_steps", 0):
            return exit_status
        source = Path(record.metrics["checkpoint"]) if "checkpoint" in record.metrics else None
    short = replace(settings.train, steps=_COMPARED_STEPS, tokens=None, epochs=None, eval_steps=1)
    compared = replace(settings, stage="pretrain", backend_options={}, train=short)
    return _sweep_and_report([replace(compared, backend=name) for name in _COMPARED_BACKENDS])


def _sweep_and_report(cells: Sequence[Settings]) -> int:
    status = run_sweep(cells)
    if status <= 1:
        report(results_dir(cells[0]))
    return status


def report(folder: Path) -> int:
    from tenfold.experiments.report import write_report  # matplotlib takes a second to import

    say(f"The report is {write_report(folder)}.")
    return 0
