"""The time-to-loss experiment: the recipe's gain, apart from the backend's."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenfold.experiments.records import Record
from tenfold.experiments.report.speeds import counts, label, speed, with_muon

EXPERIMENT = "time-to-loss"
_FIGURES = ("validation_loss", "stepping_seconds", "trained_tokens", "epochs", "lr")


def loss(record: Record) -> float:
    return record.metrics["validation_loss"]


def seconds(record: Record) -> float:
    return record.metrics["stepping_seconds"]


def tokens(record: Record) -> int:
    return record.metrics["trained_tokens"]


def learner(record: Record) -> str:
    return f"{record.model} with {'Muon' if with_muon(record) else 'AdamW'}"


def _is_whole_run(record: Record) -> bool:
    """Its schedule ended where its loss was taken. Nothing is read off the middle of a longer run."""
    metrics = record.metrics
    ended = record.first_step == 1 and metrics.get("last_step") == metrics.get("total_steps")
    return ended and all(metrics.get(name) for name in _FIGURES)


@dataclass(frozen=True)
class Trials:
    runs: list[Record]
    reference: Record  # the AdamW run with the lowest loss, which is the target
    naive: Record | None  # a benchmark of the reference's step

    def reaches(self, record: Record) -> bool:
        return loss(record) <= loss(self.reference)

    @property
    def winners(self) -> list[Record]:
        return [run for run in self.runs if with_muon(run) and self.reaches(run)]

    @property
    def naive_seconds(self) -> float | None:
        return tokens(self.reference) / speed(self.naive) if self.naive else None


def trials(records: Sequence[Record]) -> Trials | None:
    """Of the newest sweep that has a target."""
    own = [r for r in records if r.stage == "pretrain" and r.config.get("experiment") == EXPERIMENT and counts(r)]
    newest = max((r for r in own if _is_whole_run(r) and not with_muon(r)), key=lambda r: r.id, default=None)
    if newest is None:
        return None
    same = [r for r in own if (r.comparison, r.metrics.get("data")) == (newest.comparison, newest.metrics.get("data"))]
    runs = [record for record in same if _is_whole_run(record)]
    reference = min((run for run in runs if not with_muon(run)), key=loss)
    naive = (r for r in same if label(r) == "naive fp32" and r.config.get("model") == reference.config.get("model"))
    return Trials(runs, reference, next((r for r in naive if r.tokens_per_step == reference.tokens_per_step), None))


def target_text(found: Trials) -> str:
    best = found.reference
    rates = sorted({run.metrics["lr"] for run in found.runs if not with_muon(run) and tokens(run) == tokens(best)})
    text = (
        f"{learner(best)} reaches a validation loss of {loss(best):.3f} in {tokens(best):,} tokens, which is "
        f"{best.metrics['epochs']:.2g} passes over {best.metrics.get('data')}. "
        f"Its learning rate, {best.metrics['lr']:.2g}, is the best of {len(rates)}."
    )
    if best.metrics["lr"] in (rates[0], rates[-1]):
        text += " No learning rate was tried beyond it, so it may be untuned, and the recipe's gain too large."
    return f"{text} It says little about a much longer run."


def recipe_text(found: Trials) -> str:
    best = found.reference
    if not found.winners:
        tried = min(filter(with_muon, found.runs), key=loss, default=None)
        return f"None: {learner(tried)} got no lower than {loss(tried):.3f}." if tried else "Unmeasured."
    beside = min((run for run in found.winners if label(run) == label(best)), key=seconds, default=None)
    run = beside or min(found.winners, key=tokens)
    text = (
        f"{learner(run)} reaches {loss(run):.3f} in {tokens(run):,} tokens, {tokens(run) / tokens(best):.0%} as many."
    )
    if beside is None:
        return f"{text} Its time on {label(best)} is unmeasured."
    return (
        f"{text} On {label(best)} it takes {seconds(run):,.1f} s against {seconds(best):,.1f} s: a gain of "
        f"{seconds(best) / seconds(run):.2f}×, with Muon's own cost."
    )


def combined_text(found: Trials) -> str:
    best, naive = found.reference, found.naive_seconds
    if found.naive is None or naive is None:
        return "Unmeasured: it needs naive beside it."
    text = (
        f"naive would take {naive:,.0f} s, which is its measured step time multiplied by "
        f"{best.metrics['total_steps']:,} steps. The backend alone, {label(best)}, gains {naive / seconds(best):.1f}×."
    )
    if not found.winners:
        return text
    run = min(found.winners, key=seconds)
    starts = [record.metrics.get("startup_seconds", 0) for record in (found.naive, run)]
    return (
        f"{text} With the recipe, {label(run)} takes {seconds(run):,.1f} s, a gain of {naive / seconds(run):.1f}×; or "
        f"{(naive + starts[0]) / (seconds(run) + starts[1]):.1f}× with both start-ups counted."
    )
