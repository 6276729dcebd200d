"""Reports the benchmarks that hold tenfold against another program: a user's own loop, nanochat and peft."""

from collections.abc import Sequence

import pandas as pd

from tenfold.experiments.records import Record
from tenfold.experiments.report import learning
from tenfold.experiments.report.names import spoken_name
from tenfold.experiments.report.speeds import Ratio, counts, speed
from tenfold.experiments.report.tables import Table, against_baseline
from tenfold.experiments.report.verdict import Finding

_LOOPS = {
    "plain": "As it is written, in fp32",
    "stock": "With autocast, fused attention and torch.compile",
    "stock-captured": "With those and CUDA graphs",
    "accelerate": "With accelerate",
    "accelerate-fp8": "With accelerate in FP8",
    "accelerate-unrecognized": "With accelerate, if the model is not recognised",
}
OWN_LOOP_TABLE, NANOCHAT_TABLE = "own-loop", "nanochat"


def _beside_newest(records: Sequence[Record], backend: str) -> list[Record]:
    """Return the correct records of the newest comparison in which this backend was correct, oldest first."""
    right = sorted(filter(counts, records), key=lambda record: record.id)
    newest = next((record for record in reversed(right) if record.backend == backend), None)
    return [record for record in right if newest and record.comparison == newest.comparison]


def _own_loops(records: Sequence[Record]) -> dict[str, Record]:
    loops = {record.backend: record for record in _beside_newest(records, "accelerate") if not record.variant}
    return loops if "plain" in loops else {}


def own_loop(records: Sequence[Record]) -> Finding:
    topic, loops = "One line in your own script", _own_loops(records)
    if not loops:
        return Finding(topic, "Unmeasured.")
    ours, stock = loops["accelerate"], [record for name, record in loops.items() if name.startswith("stock")]
    beside = f", and {Ratio(ours, max(stock, key=speed))} against the best stock PyTorch" if stock else ""
    return Finding(
        topic,
        f"With tenfold.accelerate, a home-written training loop runs at {speed(ours):,.0f} tokens/s: "
        f"{Ratio(ours, loops['plain'])} against the loop as it is written{beside}.",
    )


def own_loop_table(records: Sequence[Record]) -> list[Table]:
    loops = _own_loops(records)
    rows = [
        {
            "The loop": title,
            "Tokens/s": f"{speed(record):,.0f}",
            "Against as written": against_baseline(record, loops["plain"]),
            "Rows at once": str(record.metrics.get("rows_at_once", "")),
        }
        for name, title in _LOOPS.items()
        if (record := loops.get(name))
    ]
    return [Table(OWN_LOOP_TABLE, "A user's own training loop", pd.DataFrame(rows))] if rows else []


def _scored_on(record: Record) -> tuple[object, ...]:
    """Return what decides the validation text, which two runs must share for their losses to be compared."""
    steps = record.config.get("train", {}).get("eval_steps")
    return record.comparison, record.metrics.get("data"), record.context, record.tokens_per_step, steps


def _nanochat_trials(records: Sequence[Record]) -> list[learning.Trials]:
    """Return nanochat's newest run for each text and size, with our runs that were scored on the same text."""
    whole = [record for record in sorted(records, key=lambda r: r.id) if counts(record) and learning.is_whole(record)]
    newest = {(r.metrics.get("data"), r.model): r for r in whole if r.backend == "nanochat"}
    ours = [record for record in whole if record.backend != "nanochat"]
    return [
        learning.Trials([run for run in ours if _scored_on(run) == _scored_on(theirs)], theirs, None)
        for theirs in newest.values()
    ]


def _soonest(trials: learning.Trials) -> Record | None:
    return min(trials.winners, key=learning.seconds, default=None)


def _nanochat_outcome(trials: learning.Trials) -> str:
    if ours := _soonest(trials):
        gain = learning.seconds(trials.reference) / learning.seconds(ours)
        return f"{gain:.2f}× sooner" if gain > 1 else f"{1 / gain:.2f}× later"
    return "not with every seed" if any(map(trials.reaches, trials.runs)) else "in no run"


def nanochat(records: Sequence[Record]) -> Finding:
    topic, compared = "Against nanochat", [trials for trials in _nanochat_trials(records) if trials.runs]
    if not compared:
        return Finding(topic, "Unmeasured.")
    outcomes = "; ".join(
        f"{_nanochat_outcome(trials)} for {trials.reference.model} on {trials.reference.metrics.get('data')}"
        for trials in compared
    )
    longest = max(learning.seconds(trials.reference) for trials in compared)
    return Finding(
        topic,
        f"On the same batches, we reach nanochat's final validation loss {outcomes}. "
        f"Its runs last at most {longest:,.0f} s, and say little about one of days.",
    )


def nanochat_table(records: Sequence[Record]) -> list[Table]:
    rows = []
    for trials in _nanochat_trials(records):
        ours = _soonest(trials) or min(trials.runs, key=learning.loss, default=None)
        rows += [
            {
                "Text": str(run.metrics.get("data")),
                "Model": "{layers} × {width}".format_map(run.config["model"]),
                "Backend": spoken_name(run),
                "Tokens": f"{learning.tokens(run):,}",
                "Validation loss": trials.loss_in_words(run).removesuffix(","),
                "Seconds": f"{learning.seconds(run):,.1f}",
                "Reaches nanochat's loss": _nanochat_outcome(trials) if run is ours else "",
            }
            for run in filter(None, (trials.reference, ours))
        ]
    return [Table(NANOCHAT_TABLE, "Against nanochat", pd.DataFrame(rows))] if rows else []


def _beside_peft(ours: Sequence[Record], peft: Sequence[Record]) -> Ratio | None:
    """Return our gain in the comparison where peft was fastest, since the host makes its speed vary widely.

    peft must have matched our losses once. A faster run of it counts even if it did not, as that only lowers our gain.
    """
    pairs = [Ratio(run, theirs) for theirs in peft for run in ours if run.comparison == theirs.comparison]
    return max(pairs, key=lambda pair: speed(pair.to)) if any(counts(pair.to) for pair in pairs) else None


def lora(records: Sequence[Record]) -> Finding:
    runs = sorted((r for r in records if (r.config.get("model") or {}).get("lora_rank")), key=lambda r: r.id)
    sentences = []
    for model in dict.fromkeys(run.model for run in runs):
        ours = [run for run in runs if run.model == model and run.backend != "peft" and counts(run)]
        if not ours:
            continue
        gain = _beside_peft(ours, [run for run in runs if (run.model, run.backend) == (model, "peft")])
        shown = gain.of if gain else ours[-1]
        text = f"On the shape of {model}, {spoken_name(shown)} trains at {speed(shown):,.0f} tokens/s"
        text += f" in {shown.peak_gib:.1f} GiB" if shown.peak_gib else ""
        text += f": {gain} against peft under torch.compile" if gain else ""
        sentences.append(f"{text}.")
    return Finding("Fine-tuning with LoRA", " ".join(sentences) or "Unmeasured.")
