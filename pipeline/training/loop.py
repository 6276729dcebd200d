"""The training loop. Pretraining and fine-tuning differ only in the job that they hand it."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from tenfold import storage
from tenfold.backends.interface import Backend, Shape, TrainState
from tenfold.backends.parallel import ranks_of
from tenfold.backends.ranks import Ranks
from tenfold.backends.update import OptimizerConfig
from tenfold.console import progress_bar, say
from tenfold.errors import require
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, parameter_count
from tenfold.pipeline.checkpoint import Lineage, Progress, save_checkpoint
from tenfold.pipeline.interrupts import StopRequest, deferred_signals
from tenfold.pipeline.tokenizer import Tokenizer
from tenfold.pipeline.training.batches import Rows, TrainingData
from tenfold.pipeline.training.config import TrainConfig, learning_rate
from tenfold.pipeline.training.curves import Curves, NoCurves
from tenfold.pipeline.training.fitting import FittedTrainer, fit_trainer, require_room_for_state
from tenfold.pipeline.workdir import RunFolder

_STEPS_BEFORE_ESTIMATE = 3
_FEWEST_BENCHMARK_STEPS = 5  # two to warm up, and three for an interval
_BUSY_FIX = "Wait for it, stop it, or give this one another name with run=NAME."


@dataclass(frozen=True)
class Job:
    run: RunFolder
    lineage: Lineage
    tokenizer: Tokenizer
    data: TrainingData
    starting_weights: Callable[[], Weights]  # not called on resuming
    train: TrainConfig
    optimizer: OptimizerConfig
    default_epochs: float
    default_lr: float

    @property
    def model(self) -> ModelConfig:
        return self.lineage.model


@dataclass
class TrainResult:
    first_step: int  # the first step of this sitting, from 1
    last_step: int
    total_steps: int
    checkpoint: Path | None = None
    stopped_by: str | None = None  # "time limit" or "signal"
    signal: int | None = None
    micro_shapes: list[Shape] = field(default_factory=list)
    startup_seconds: float = 0.0  # building the trainer: compiling, capturing and warming up
    step_seconds: list[float] = field(default_factory=list)  # whole steps, with their data loading
    step_tokens: list[int] = field(default_factory=list)  # without padding
    padded_tokens: int = 0
    losses: list[float] = field(default_factory=list)
    validation: list[tuple[int, float]] = field(default_factory=list)  # step and loss
    stepping: tuple[float, float] = (0.0, 0.0)  # from the first step's end to the last's, by `time.perf_counter`


def train(job: Job, backend: Backend, before_start: Callable[[], None] = lambda: None) -> TrainResult:
    """Start, resume or extend the job's run. `before_start` is called once it is certain that there is work to do."""
    deadline = time.monotonic() + 3600 * (job.train.max_hours or math.inf)
    backend.check("train")
    ranks = ranks_of(backend)
    with storage.locked(job.run.path, busy_fix=_BUSY_FIX) if ranks.leads else nullcontext():
        if ranks.leads:
            storage.remove_unfinished(job.run.path)
        ranks.wait_for_all()
        latest = job.run.latest()
        require(
            len(set(ranks.gather(latest.progress.step if latest else 0))) == 1,
            f"The ranks see different checkpoints in {job.run.path}. Put workdir on a disk that they all share.",
        )
        if latest:
            job.run.check_same(latest.lineage, job.lineage)
        progress = latest.progress if latest else Progress()
        result = TrainResult(progress.step + 1, progress.step, _total_steps(job, progress))
        result.checkpoint = latest.folder if latest else None
        require_room_for_state(backend, job.model)
        state = latest.train_state() if latest else TrainState(job.starting_weights())
        if progress.step >= result.total_steps:
            if ranks.leads:
                job.run.prune(job.train.keep)  # a kill may have come between the last save and its pruning
            say(
                f"{job.run.path} has already finished, at step {progress.step:,}. "
                "Raise train.steps to extend it, or start another with run=NAME."
            )
            return result
        before_start()
        if latest:
            say(f"Resuming from {latest.folder}.")
        say(
            f"Getting {backend.name} ready: {job.model.name}, {parameter_count(job.model):,} parameters, "
            f"{backend.precision} on {backend.device.name}."
        )
        started = time.perf_counter()
        fitted = fit_trainer(
            backend, job.model, state, job.data.step_shapes, job.train, job.optimizer, job.lineage.seed
        )
        del state
        result.startup_seconds, result.micro_shapes = time.perf_counter() - started, list(fitted.shapes.values())
        curves = Curves(job.run.path / "tensorboard", progress.step + 1 if latest else 0) if ranks.leads else NoCurves()
        with closing(curves), deferred_signals() as stop:
            lineage = latest.lineage if latest else job.lineage
            _Sitting(job, lineage, fitted, curves, result, progress.position, ranks).run(stop, deadline)
        return result


def _total_steps(job: Job, progress: Progress) -> int:
    """Counted from the data position, so that tokens per step may change between sittings."""
    config, data = job.train, job.data
    if config.steps:
        return config.steps
    epochs = config.tokens / data.tokens_per_epoch if config.tokens else config.epochs or job.default_epochs
    samples = math.ceil(round(epochs * data.samples_per_epoch, 6))
    return max(1, progress.step + math.ceil((samples - progress.position) / data.samples_per_step))


@dataclass
class _Sitting:
    """The steps between one start and the next stop."""

    job: Job
    lineage: Lineage
    fitted: FittedTrainer
    curves: Curves | NoCurves
    result: TrainResult
    position: int
    ranks: Ranks

    def run(self, stop: StopRequest, deadline: float) -> None:
        config, result = self.job.train, self.result
        shapes = ", ".join(f"{shape.rows} x {shape.length}" for shape in result.micro_shapes)
        epochs = result.total_steps * self.job.data.samples_per_step / self.job.data.samples_per_epoch
        say(
            f"{result.total_steps:,} steps of {self.job.data.tokens_per_step:,} tokens ({epochs:.3g} epochs), "
            f"in micro-batches of {shapes}."
        )
        if config.benchmark_seconds:
            self._benchmark(stop, config.benchmark_seconds)
            return
        if result.last_step == 0:
            self._validate()
        with progress_bar(
            desc=self.lineage.stage, total=result.total_steps, initial=result.last_step, unit="step"
        ) as bar:
            while result.last_step < result.total_steps and not result.stopped_by:
                rate = self._step()
                step = result.last_step
                bar.set_postfix_str(f"loss {result.losses[-1]:.3f}, {rate:,.0f} tokens/s", refresh=False)
                bar.update()
                if len(result.losses) == min(_STEPS_BEFORE_ESTIMATE, result.total_steps - result.first_step + 1):
                    self._estimate()
                due = step == result.total_steps or step % config.save_every == 0
                signal = self._signal(stop)
                loss = self._validate() if (due or step % config.eval_every == 0) and not signal else None
                signal, is_late = self._signal(stop), any(self.ranks.gather(time.monotonic() > deadline))
                if step < result.total_steps and (signal or is_late):
                    result.stopped_by = "signal" if signal else "time limit"
                if config.save and (due or result.stopped_by):
                    self._save(loss)
        result.signal = self._signal(stop)
        if not config.save:
            result.checkpoint = None
            say(f"Ended at step {result.last_step:,}. With train.save=false, nothing was saved.")
        elif result.stopped_by:
            cause = "train.max_hours" if result.stopped_by == "time limit" else "request"
            say(f"Stopped by {cause}, and saved {result.checkpoint}. The same command resumes.")
        else:
            say(f"Finished, and saved {result.checkpoint}.")

    def _signal(self, stop: StopRequest) -> int | None:
        """Any rank's: they must all stop at the same step."""
        return int(max(self.ranks.gather(stop.signal or 0))) or None

    def _benchmark(self, stop: StopRequest, seconds: float) -> None:
        result = self.result
        with progress_bar(desc="benchmark", total=result.total_steps, initial=result.last_step, unit="step") as bar:
            while result.last_step < result.total_steps and not self._signal(stop):
                self._step()
                bar.update()
                if (
                    len(result.losses) >= _FEWEST_BENCHMARK_STEPS
                    and max(self.ranks.gather(sum(result.step_seconds))) > seconds
                ):
                    break
        result.signal, result.checkpoint = self._signal(stop), None
        say(f"Steps timed: {len(result.losses):,}. A benchmark saves nothing; unset train.benchmark_seconds to train.")

    def _step(self) -> float:
        """Returns tokens per second."""
        job, result, started = self.job, self.result, time.perf_counter()
        step = result.last_step + 1
        lr = learning_rate(step, result.total_steps, job.train.lr or job.default_lr, job.train)
        rows = (
            job.data.step_rows(self.position, self.ranks.share)
            if self.ranks.size > 1
            else job.data.step_rows(self.position)
        )
        batches = self.fitted.batches([rows])
        loss, grad_norm = self.fitted.trainer.step(batches, lr)
        self._require_finite(loss + grad_norm, f"The loss or its gradient is NaN or infinite at step {step:,}")
        tokens = int(sum(self.ranks.gather(rows.tokens)))
        rate = tokens / (time.perf_counter() - started)
        scalars = {"train/loss": loss, "train/lr": lr, "train/grad_norm": grad_norm, "train/tokens_per_s": rate}
        self.curves.add(step, scalars)
        self.position += job.data.samples_per_step
        result.last_step = step
        result.losses.append(loss)
        result.step_tokens.append(tokens)
        result.padded_tokens += int(sum(self.ranks.gather(sum(batch.inputs.numel() for batch in batches))))
        result.step_seconds.append(time.perf_counter() - started)
        result.stepping = result.stepping[0] or time.perf_counter(), time.perf_counter()
        return rate

    def _require_finite(self, value: float, problem: str) -> None:
        kept = f"{self.result.checkpoint} is intact" if self.result.checkpoint else "Nothing was saved"
        require(
            math.isfinite(value),
            f"{problem}. {kept}. Run again with a lower train.lr, or with precision=bf16 or fp32 instead of fp16.",
        )

    def _estimate(self) -> None:
        result = self.result
        seconds = statistics.median(result.step_seconds)
        hours = seconds * (result.total_steps - result.first_step + 1) / 3600
        minutes = f" ({60 * hours:.1f} minutes)" if hours < 1 else ""
        rate = statistics.mean(result.step_tokens) / seconds
        say(f"Expect about {hours:,.2f} hours{minutes}, at {rate:,.0f} tokens/s.")

    def _validate(self) -> float | None:
        groups = self.job.data.validation_rows(self.job.train.eval_steps)
        if not any(group.rows for group in groups):
            return None
        batches = self.fitted.batches([Rows(rows[self.ranks.share], length) for rows, length in groups])
        step, loss = self.result.last_step, self.fitted.trainer.evaluate(batches)
        self._require_finite(loss, f"The validation loss is NaN or infinite at step {step:,}")
        self.result.validation.append((step, loss))
        self.curves.add(step, {"validation/loss": loss})
        say(f"Step {step:,}: validation loss {loss:.4f}")
        return loss

    def _save(self, validation_loss: float | None) -> None:
        job, step = self.job, self.result.last_step
        folder, progress = job.run.folder_for(step), Progress(step, self.position, validation_loss, time.time())
        state = self.fitted.trainer.state()
        if self.ranks.leads:
            save_checkpoint(folder, self.lineage, progress, state, job.tokenizer)
            job.run.prune(job.train.keep)
        self.ranks.wait_for_all()
        self.result.checkpoint = folder
