"""stage=evaluate: a checkpoint's validation loss."""

import math
import time

from tenfold.backends.interface import count_targets
from tenfold.console import progress_bar, say
from tenfold.errors import require
from tenfold.experiments.records.timing import median_rate
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.stages import Stage
from tenfold.pipeline.evaluate import validation_set


def run_evaluate(cell: Cell) -> None:
    settings, record = cell.settings, cell.record
    checkpoint = cell.checkpoint(("pretrain", "sft"), settings.run)
    cell.note_model(checkpoint.model)
    cell.backend.check("evaluate")
    validation = validation_set(checkpoint, settings.data, settings.sft, cell.workdir, settings.train.eval_steps)
    cell.gate(checkpoint.model, "evaluate", [validation.batches[0].shape])
    cell.backend.device.reset_peak()
    evaluator, seconds, summed = cell.backend.evaluator(checkpoint.model, checkpoint.weights()), [], 0.0
    with cell.meter.running():
        for batch in progress_bar(iterable=validation.batches, desc="evaluate"):
            started = time.perf_counter()
            summed += evaluator.evaluate([batch]) * count_targets([batch])
            seconds.append(time.perf_counter() - started)
        ended = time.perf_counter()
    loss, sizes = summed / validation.targets, [batch.inputs.numel() for batch in validation.batches]
    require(math.isfinite(loss), "The loss is NaN or infinite. Try precision=fp32, or an earlier checkpoint.")
    cell.note_peak()
    record.set_rate(median_rate(sizes, seconds))
    record.tokens_per_step = max(sizes)
    record.metrics |= {"data": validation.name, "targets": validation.targets, "validation_loss": loss}
    cell.note_sensors(ended - sum(seconds), ended, record.tokens_per_s)
    say(f"Validation loss {loss:.4f}, on {validation.targets:,} tokens of {validation.name}.")


STAGE = Stage(run_evaluate, order=90, starts_from=("sft", "pretrain"), is_timed=True, needs_record=False)
