"""The export stage as an experiment."""

import shlex
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tenfold.backends.hardware.device import open_device
from tenfold.console import say
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.stages import Stage
from tenfold.pipeline.checkpoint import MODEL
from tenfold.pipeline.evaluate import validation_set
from tenfold.pipeline.export import export
from tenfold.pipeline.export.huggingface import export_to_transformers
from tenfold.pipeline.export.own import export_to_own


def run_export(cell: Cell) -> None:
    settings, record, started = cell.settings, cell.record, time.perf_counter()
    to_onnx = settings.export.format == "onnx"
    weight_format = settings.export.weight_format(settings.precision) if to_onnx else "fp32"
    record.backend = {"huggingface": "transformers"}.get(settings.export.format, settings.export.format)
    record.variant = settings.variant or ("int8" if weight_format == "int8" else "")
    record.precision = "fp16" if weight_format == "fp16" else "fp32"
    record.device = open_device("cpu").name
    record.provider = "ONNX Runtime, CPUExecutionProvider" if to_onnx else f"{record.backend}, on the CPU"
    checkpoint = cell.checkpoint(("pretrain", "sft"), settings.run)
    cell.note_model(checkpoint.model)
    default = cell.placement.folder or cell.workdir / "export" / (weight_format if to_onnx else settings.export.format)
    folder = Path(settings.export.dir).expanduser() if settings.export.dir else default
    if to_onnx:
        validation = partial(validation_set, checkpoint, settings.data, settings.sft, cell.workdir, steps=1)
        report = export(checkpoint, folder, weight_format, settings.export, settings.infer, validation)
        advice = f"Try it with: python {shlex.quote(str(folder / 'generate.py'))}"
    elif settings.export.format == "own":
        report, path = export_to_own(checkpoint, folder), str(folder / MODEL)
        advice = f"Load it with: model.load_state_dict(safetensors.torch.load_file({path!r}))"
    else:
        report, advice = export_to_transformers(checkpoint, folder, settings.infer), "Its README shows how to load it."
    record.gate, record.gate_scope = "pass", "export"
    record.metrics |= {
        "folder": str(folder),
        "seconds": time.perf_counter() - started,
        "bytes": sum(path.stat().st_size for path in folder.iterdir()),
        "differences": [asdict(difference) for difference in report.differences],
    }
    if loss := report.loss:
        record.metrics |= {"data": loss.data, "targets": loss.targets, "pytorch_loss": loss.pytorch}
        record.metrics |= {"validation_loss": loss.exported, "loss_change": loss.change}
    say(f"{report.text()}\nExported to {folder}. {advice}")


STAGE = Stage(
    run_export,
    order=110,
    uses_backend=False,
    starts_from=("sft", "pretrain"),
    same_work=lambda cell: (
        cell.workdir,
        cell.model,
        cell.checkpoint,
        cell.export,
        cell.export.weight_format(cell.precision),
    ),
)
