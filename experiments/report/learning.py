"""Reports the time-to-loss experiment, with the recipe's speedup separated from the backend's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenfold.experiments.records import Record
from tenfold.experiments.report.names import spoken_name
from tenfold.experiments.report.speeds import counts, label, speed, with_muon
from tenfold.model.config import PRESETS

EXPERIMENT = "time-to-loss"
_REQUIRED_METRICS = ("validation_loss", "stepping_seconds", "trained_tokens", "epochs", "lr")


def loss(record: Record) -> float:
    return record.metrics["validation_loss"]


def seconds(record: Record) -> float:
    return record.metrics["stepping_seconds"]


def tokens(record: Record) -> int:
    return record.metrics["trained_tokens"]


def learner(record: Record) -> str:
    model, preset = record.config.get("model") or {}, PRESETS.get(record.model)
    heads = f"{model['heads']} heads and " if preset and model.get("heads", preset.heads) != preset.heads else ""
    return f"{record.model} with {heads}{'Muon' if with_muon(record) else 'AdamW'}"


def is_whole(record: Record) -> bool:
    """Return whether the run went from step 1 to the end of its schedule. A loss in mid-run is not comparable."""
    metrics = record.metrics
    ended = record.first_step == 1 and metrics.get("last_step") == metrics.get("total_steps")
    return ended and all(metrics.get(name) for name in _REQUIRED_METRICS)


def seed_of(record: Record) -> int:
    return record.config.get("seed", 0)


def _but_for_seed(record: Record) -> tuple[object, ...]:
    return label(record), *(record.config.get(key) for key in ("model", "optimizer", "train")), tokens(record)


@dataclass(frozen=True)
class Trials:
    runs: list[Record]
    reference: Record  # the AdamW run with the lowest loss, which is the target
    naive: Record | None  # a benchmark of the reference's step

    def reaches(self, record: Record) -> bool:
        return loss(record) <= loss(self.reference)

    def _repeats(self, record: Record) -> list[Record]:
        return [run for run in self.runs if _but_for_seed(run) == _but_for_seed(record)]

    def loss_in_words(self, record: Record) -> str:
        """Return the run's loss, or the highest if it was repeated with other seeds."""
        repeats = self._repeats(record) or [record]
        seeds = len(set(map(seed_of, repeats)))
        return f"{max(map(loss, repeats)):.3f}" + (f" or less with each of {seeds} seeds," if seeds > 1 else "")

    @property
    def winners(self) -> list[Record]:
        """Return the Muon runs that reached the target with every seed."""
        return [run for run in self.runs if with_muon(run) and all(map(self.reaches, self._repeats(run)))]

    @property
    def naive_seconds(self) -> float | None:
        return tokens(self.reference) / speed(self.naive) if self.naive else None


def trials(records: Sequence[Record]) -> Trials | None:
    """Return the sweep with the longest target among each corpus's newest, since it says most about a real run."""
    return max(_newest_sweeps(records), key=lambda sweep: (tokens(sweep.reference), sweep.reference.id), default=None)


def _newest_sweeps(records: Sequence[Record]) -> list[Trials]:
    in_experiment = [
        r for r in records if r.stage == "pretrain" and r.config.get("experiment") == EXPERIMENT and counts(r)
    ]
    targets = sorted((r for r in in_experiment if is_whole(r) and not with_muon(r)), key=lambda r: r.id)
    newest = {record.metrics.get("data"): record.comparison for record in targets}
    return [
        _sweep([r for r in in_experiment if (r.metrics.get("data"), r.comparison) == key]) for key in newest.items()
    ]


def _sweep(same: Sequence[Record]) -> Trials:
    runs = [record for record in same if is_whole(record)]
    reference = min((run for run in runs if not with_muon(run)), key=loss)
    naive = (r for r in same if label(r) == "naive fp32" and r.config.get("model") == reference.config.get("model"))
    return Trials(runs, reference, next((r for r in naive if r.tokens_per_step == reference.tokens_per_step), None))


def target_text(sweep: Trials) -> str:
    best = sweep.reference
    learning_rates = sorted(
        {run.metrics["lr"] for run in sweep.runs if not with_muon(run) and tokens(run) == tokens(best)}
    )
    text = (
        f"{learner(best)} reaches a validation loss of {loss(best):.3f} in {tokens(best):,} tokens, which is "
        f"{best.metrics['epochs']:.2g} passes over {best.metrics.get('data')}. "
        f"Its learning rate, {best.metrics['lr']:.2g}, is the best of {len(learning_rates)}."
    )
    if best.metrics["lr"] in (learning_rates[0], learning_rates[-1]):
        text += " No learning rate was tried beyond it, so it may be untuned, and the recipe's gain too large."
    return f"{text} It says little about a much longer run."


def recipe_text(sweep: Trials) -> str:
    best = sweep.reference
    if not sweep.winners:
        tried = min(filter(with_muon, sweep.runs), key=loss, default=None)
        if tried and sweep.reaches(tried):
            return (
                f"None that is reliable: {learner(tried)} reached the target with one seed, and missed it with another."
            )
        return f"None: {learner(tried)} got no lower than {loss(tried):.3f}." if tried else "Unmeasured."
    beside = min((run for run in sweep.winners if label(run) == label(best)), key=seconds, default=None)
    run = beside or min(sweep.winners, key=tokens)
    reached = sweep.loss_in_words(run)
    text = f"{learner(run)} reaches {reached} in {tokens(run):,} tokens, {tokens(run) / tokens(best):.0%} as many."
    if beside is None:
        return f"{text} Its time on {spoken_name(best)} is unmeasured."
    return (
        f"{text} On {spoken_name(best)} it takes {seconds(run):,.1f} s against {seconds(best):,.1f} s: a gain of "
        f"{seconds(best) / seconds(run):.2f}×, with Muon's own cost."
    )


def combined_text(sweep: Trials) -> str:
    best, naive = sweep.reference, sweep.naive_seconds
    if sweep.naive is None or naive is None:
        return "Unmeasured: it needs plain PyTorch beside it."
    text = (
        f"Plain PyTorch would take {naive:,.0f} s, which is its measured step time multiplied by "
        f"{best.metrics['total_steps']:,} steps. "
        f"The backend alone, {spoken_name(best)}, gains {naive / seconds(best):.1f}×."
    )
    if not sweep.winners:
        return text
    run = min(sweep.winners, key=seconds)
    starts = [record.metrics.get("startup_seconds", 0) for record in (sweep.naive, run)]
    return (
        f"{text} With the recipe, {spoken_name(run)} takes {seconds(run):,.1f} s, a gain of "
        f"{naive / seconds(run):.1f}×; or {(naive + starts[0]) / (seconds(run) + starts[1]):.1f}× with both start-ups "
        "counted."
    )


def _by_length(records: Sequence[Record]) -> list[Trials]:
    """Return each corpus's newest sweep once for each length of its AdamW runs, with that length as the target."""
    targets = []
    for sweep in _newest_sweeps(records):
        adamw = sorted((run for run in sweep.runs if not with_muon(run)), key=loss, reverse=True)
        targets += [replace(sweep, reference=best) for best in {tokens(run): run for run in adamw}.values()]
    return sorted(targets, key=lambda one: (str(one.reference.metrics.get("data")), tokens(one.reference)))


def length_text(records: Sequence[Record]) -> str:
    """Describe the recipe's speedup at each target length. The text is empty unless there are several."""

    def sentence(sweep: Trials) -> str:
        best, fewest = sweep.reference, min(map(tokens, sweep.winners), default=0)
        is_gain = 0 < fewest < tokens(best)
        result = f"the recipe did as well on {fewest / tokens(best):.0%}" if is_gain else "no shorter run did as well"
        if is_gain and sweep.naive_seconds:
            result += f", {sweep.naive_seconds / min(map(seconds, sweep.winners)):.0f}× sooner than plain PyTorch"
        return f"Against AdamW on {tokens(best):,} tokens of {best.metrics.get('data')}, {result}."

    targets = _by_length(records)
    return " ".join(map(sentence, targets)) if len(targets) > 1 else ""
