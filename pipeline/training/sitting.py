"""The steps between one start and the next stop, with their validation and checkpoints."""

import math
import statistics
import time
from dataclasses import dataclass

from tenfold.backends.ranks import Ranks
from tenfold.console import progress_bar, say
from tenfold.errors import require
from tenfold.pipeline.checkpoint import Lineage, Progress, save_checkpoint
from tenfold.pipeline.interrupts import StopRequest
from tenfold.pipeline.training.batches import Rows
from tenfold.pipeline.training.config import learning_rate
from tenfold.pipeline.training.curves import Curves, NoCurves
from tenfold.pipeline.training.fitting import FittedTrainer
from tenfold.pipeline.training.job import Job, TrainResult

_STEPS_BEFORE_ESTIMATE = 3
_FEWEST_BENCHMARK_STEPS = 5  # two to warm up, and three for an interval


@dataclass
class Sitting:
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
                rate = self.step()
                step = result.last_step
                bar.set_postfix_str(f"loss {result.losses[-1]:.3f}, {rate:,.0f} tokens/s", refresh=False)
                bar.update()
                if len(result.losses) == min(_STEPS_BEFORE_ESTIMATE, result.total_steps - result.first_step + 1):
                    self._estimate()
                due = step == result.total_steps or step % config.save_every == 0
                validates = (due or step % config.eval_every == 0) and not self._signal(stop)
                loss = self._validate() if validates else None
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
                self.step()
                bar.update()
                if (
                    len(result.losses) >= _FEWEST_BENCHMARK_STEPS
                    and max(self.ranks.gather(sum(result.step_seconds))) > seconds
                ):
                    break
        result.signal, result.checkpoint = self._signal(stop), None
        say(f"Steps timed: {len(result.losses):,}. A benchmark saves nothing; unset train.benchmark_seconds to train.")

    def step(self) -> float:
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
