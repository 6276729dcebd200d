"""Each stage as an experiment: find its inputs, run it in a cell, and note what it measured."""

import io
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from tenfold.backends.device import open_device
from tenfold.backends.interface import Precompiler, Shape, count_targets
from tenfold.backends.max import MaxBackend
from tenfold.console import progress_bar, say
from tenfold.errors import UnsupportedError, require
from tenfold.experiments.cell import RAW_SAMPLES, Cell
from tenfold.experiments.exporting import run_export
from tenfold.experiments.kernels import chosen_cases, run_kernels
from tenfold.experiments.ops import run_ops
from tenfold.experiments.plan import run_plan
from tenfold.experiments.profile import run_profile
from tenfold.experiments.timing import median_rate
from tenfold.model.config import ModelConfig
from tenfold.pipeline import infer, prepare, sft
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.evaluate import validation_set
from tenfold.pipeline.held_tokens import hold
from tenfold.pipeline.pretrain import DEFAULT_SEQUENCES, pretraining_job
from tenfold.pipeline.qa.reading import find_examples, held_examples_path
from tenfold.pipeline.training.fitting import _likely_shapes
from tenfold.pipeline.workdir import announce, run_folder

_STOCK_QUESTION, _STOCK_OPENING = "What is the capital of Velmora?", "The history of"


def run_prepare(cell: Cell) -> None:
    result, record = prepare.prepare(cell.settings.data, cell.workdir), cell.record
    manifest = result.tokens.manifest
    say(prepare.describe(result.tokens))
    record.device, record.provider = open_device("cpu").name, "The same for every backend"
    record.tokens_per_s = result.new_tokens / result.seconds if result.new_tokens else None
    record.metrics = {
        "data": manifest.source,
        "seconds": result.seconds,
        "documents": manifest.documents,
        "skipped": manifest.skipped,
        "train_tokens": manifest.tokens("train"),
        "validation_tokens": manifest.tokens("validation"),
        "vocab_size": result.tokens.tokenizer.size,
    }


def run_precompile(cell: Cell) -> None:
    config, backend = cell.chosen_model(), cell.backend
    if not isinstance(backend, Precompiler):
        raise UnsupportedError(f"backend={backend.name} cannot compile ahead of time. Use backend=max.")
    if cell.settings.kernels.precompile:
        on_gpu = backend.device.is_gpu or bool(cell.settings.backend_options.get("target"))
        for path in backend.precompile_kernels(chosen_cases(cell, config, on_gpu)):
            say(f"Ready for stage=kernels: {path}")
        cell.record.provider = "Kernels; compiled, not run"
        return
    for work in ("train", "decode"):
        started = time.perf_counter()
        say(f"Ready to {work}: {backend.precompile(config, work)}")
        cell.record.metrics[f"{work}_seconds"] = time.perf_counter() - started
    if cell.settings.optimizer.matrices == "muon" and isinstance(backend, MaxBackend):
        say(f"Ready for Muon: {backend.precompile_muon()}")
    cell.record.provider = f"{backend.provider(config, 'train')}; compiled, not run"


def _pretraining_shapes(cell: Cell, config: ModelConfig) -> list[Shape]:
    """The micro-batch that stage=pretrain would take with the same keys. An interpreter takes only a typed one."""
    train = cell.settings.train
    if getattr(cell.backend, "interpreted", False) and not train.micro_batch:
        return []
    rows = max(1, train.tokens_per_step // config.context) if train.tokens_per_step else DEFAULT_SEQUENCES
    return _likely_shapes(cell.backend, config, [Shape(rows, config.context)], train)


def run_verify(cell: Cell) -> None:
    config = cell.chosen_model()
    cell.backend.device.reset_peak()
    try:
        cell.backend.check("train")
    except UnsupportedError:
        say(f"{cell.backend.name} does not train, so its evaluation and decoding are checked.")
        cell.gate(config, "evaluate")
    else:
        cell.gate(config, "train", _pretraining_shapes(cell, config))
    cell.gate(config, "decode")
    cell.note_peak()
    say(f"{cell.backend.name} passes the gate in {cell.backend.precision} on {cell.backend.device.name}.")


def run_pretrain(cell: Cell) -> None:
    settings, data = cell.settings, cell.settings.data
    cell.backend.check("train")  # before hours of preparing
    start: ModelConfig | Checkpoint = settings.new_model
    if settings.checkpoint in ("latest", "best") and (own := cell.run.latest()):
        start = own.model  # the run resumes; what was latest when it began no longer is
    elif settings.checkpoint:
        start = cell.checkpoint(("pretrain",))
        data = replace(data, tokenizer=data.tokenizer or str(start.tokenizer_source))
    with cell.ranks.one_at_a_time():
        tokens = prepare.find_tokens(data, cell.workdir)
    say(prepare.describe(tokens))
    job = pretraining_job(cell.run, start, tokens, settings.train, settings.optimizer, settings.seed)
    cell.train(job, hold_data=lambda: hold(tokens, cell.workdir))


def run_sft(cell: Cell) -> None:
    settings, record = cell.settings, cell.record
    cell.backend.check("train")
    examples = find_examples(settings.data, cell.workdir)
    # A run that has begun goes on from itself, even if pretraining has moved on since.
    own = cell.run.latest() if settings.checkpoint in (None, "latest", "best") else None
    if own:
        announce(own, settings.asked_model, settings.data.tokenizer)
    namesake = settings.run if settings.run and run_folder(cell.workdir, "pretrain", settings.run).latest() else None
    base = own or cell.checkpoint(("pretrain",), namesake)
    tuning = sft.fine_tuning(cell.run, base, examples, settings.sft, settings.train, settings.optimizer, settings.seed)
    record.metrics["skipped"] = tuning.skipped
    if settings.sft.score_before and not own and (scores := _score(cell, base, tuning, "_before")):
        say(f"Before fine-tuning: {scores}.")
    result = cell.train(tuning.job, hold_data=lambda: examples.save(held_examples_path(cell.workdir)))
    if result.stopped_by or result.checkpoint is None:
        return
    tuned = Checkpoint.open(result.checkpoint)
    if scores := _score(cell, tuned, tuning):
        loss = tuned.progress.validation_loss
        say(f"Held out: loss {'unmeasured' if loss is None else f'{loss:.4f}'}; {scores}.")


def _score(cell: Cell, checkpoint: Checkpoint, tuning: sft.FineTuning, suffix: str = "") -> str:
    """Notes the scores in the record, and gives them in words. Empty if there is nothing to score."""
    if not cell.ranks.leads:
        return ""
    if tuning.held_out and cell.settings.sft.scored_examples:
        cell.note_provider(checkpoint.model, "train")
        cell.gate(checkpoint.model, "decode")
    if not (scores := sft.score(cell.backend, checkpoint, tuning.held_out, cell.settings.sft)):
        return ""
    cell.record.metrics |= {
        "scored_examples": scores.examples,
        f"exact_match{suffix}": scores.exact_match,
        f"f1{suffix}": scores.f1,
    }
    return f"exact match {scores.exact_match:.1%} and F1 {scores.f1:.1%} on {scores.examples} questions"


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
    record.metrics = {"data": validation.name, "targets": validation.targets, "validation_loss": loss}
    cell.note_sensors(ended - sum(seconds), ended, record.tokens_per_s)
    say(f"Validation loss {loss:.4f}, on {validation.targets:,} tokens of {validation.name}.")


def run_infer(cell: Cell) -> None:
    settings, record, config = cell.settings, cell.record, cell.settings.infer
    checkpoint = cell.checkpoint(("pretrain", "sft"), settings.run)
    cell.note_model(checkpoint.model)
    responder = infer.Responder(cell.backend, checkpoint, config, settings.seed)
    if cell.placement.unattended and config.prompt is None and config.prompt_file is None:
        config = replace(config, prompt=_STOCK_QUESTION if responder.template else _STOCK_OPENING)
        say(f"Prompt: {config.prompt}")
    if (prompt := infer.given_prompt(config)) is not None:
        responder.encode(prompt)  # refuse a bad prompt before the gate and the compiler take their time
    cell.gate(checkpoint.model, "decode")
    cell.backend.device.reset_peak()
    with cell.meter.running():
        out = io.StringIO() if cell.placement.silent else sys.stdout
        replies = responder.chat(out) if prompt is None else [responder.reply(prompt, out)]
        ended = time.perf_counter()
    cell.note_peak()
    seconds = [taken for reply in replies for taken in reply.token_seconds[1:]]
    record.set_rate(median_rate([1] * len(seconds), seconds))
    record.tokens_per_step = 1
    record.metrics = {
        "checkpoint": str(checkpoint.folder),
        "startup_seconds": responder.startup_seconds,
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "new_tokens": sum(len(reply.token_seconds) for reply in replies),
    }
    if record.tokens_per_s and prompt is not None:
        cold, warm = replies[0].token_seconds[0], responder.warm_first_token_seconds(prompt)
        record.metrics |= {
            "first_token_ms": 1e3 * cold,
            "warm_first_token_ms": 1e3 * warm,
            "token_ms": 1e3 / record.tokens_per_s,
            "reply_tokens_per_s": (1 + len(seconds)) / (warm + sum(seconds)),
            "cold_reply_tokens_per_s": (1 + len(seconds)) / (cold + sum(seconds)),
        }
        cell.note_sensors(ended - sum(seconds), ended, record.tokens_per_s)
    record.raw = {
        "first_token_seconds": [taken for reply in replies for taken in reply.token_seconds[:1]],
        "token_seconds": [round(taken, 7) for taken in seconds[:RAW_SAMPLES]],
    }
    if record.tokens_per_s:
        count, taken = record.metrics["new_tokens"], sum(sum(reply.token_seconds) for reply in replies)
        rates = f"{count / taken:,.0f} tokens/s with the prefill, and {record.tokens_per_s:,.0f} after it"
        say(f"{count:,} tokens, at {rates}.")


def run_doctor(cell: Cell) -> None:
    from tenfold.experiments import doctor  # which runs cells of its own

    doctor.run_doctor(cell)


RUNNERS: dict[str, Callable[[Cell], None]] = {
    "doctor": run_doctor,
    "ops": run_ops,
    "plan": run_plan,
    "prepare": run_prepare,
    "precompile": run_precompile,
    "verify": run_verify,
    "pretrain": run_pretrain,
    "sft": run_sft,
    "evaluate": run_evaluate,
    "infer": run_infer,
    "export": run_export,
    "profile": run_profile,
    "kernels": run_kernels,
}
