"""A short real run of all that a long one does: start, steps, a validation and a checkpoint."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tenfold.backends.device import GIB
from tenfold.backends.interface import TrainState
from tenfold.experiments.cell import Cell
from tenfold.experiments.timing import Rate, median_rate
from tenfold.pipeline.checkpoint import Progress, save_checkpoint
from tenfold.pipeline.training.fitting import fit_trainer, require_room_for_state
from tenfold.pipeline.training.loop import Job

_FEWEST_STEPS = 5


@dataclass(frozen=True)
class Sample:
    rate: Rate  # tokens a second
    startup_seconds: float
    validation_seconds: float
    save_seconds: float
    memory_gib: float | None
    micro_batch: int
    watts: float | None


def _timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def take_sample(cell: Cell, job: Job) -> Sample:
    backend, data = cell.backend, job.data
    seconds: list[float] = []
    require_room_for_state(backend, job.model)
    cell.gate(job.model, "train")
    backend.device.reset_peak()
    started = time.perf_counter()
    state = TrainState(job.starting_weights())
    fitted = fit_trainer(backend, job.model, state, data.step_shapes, job.train, job.optimizer)
    del state
    stepping = time.perf_counter()

    def step() -> None:
        fitted.trainer.step(fitted.batches([data.step_rows(len(seconds) * data.samples_per_step)]), job.default_lr / 10)

    with cell.meter.running():
        while len(seconds) < _FEWEST_STEPS or sum(seconds) < cell.settings.plan.seconds:
            seconds.append(_timed(step))
    rate = median_rate([data.tokens_per_step] * len(seconds), seconds)
    assert rate is not None
    sensed = cell.meter.figures((stepping + time.perf_counter()) / 2, time.perf_counter(), rate.median)
    batches = fitted.batches([data.step_rows(0)])
    validation = job.train.eval_steps * _timed(lambda: fitted.trainer.evaluate(batches))
    with TemporaryDirectory(dir=cell.workdir) as scratch:  # on the disk that the real run will write to
        folder = Path(scratch, "checkpoint")
        save = _timed(lambda: save_checkpoint(folder, job.lineage, Progress(), fitted.trainer.state(), job.tokenizer))
    in_torch = None if backend.device.outside_torch else backend.device.peak_bytes() / GIB
    memory, rows = sensed.get("device_peak_gib", in_torch), fitted.shapes[job.model.context].rows
    return Sample(rate, stepping - started, validation, save, memory, rows, sensed.get("watts"))
