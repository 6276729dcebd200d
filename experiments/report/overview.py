"""The report's first screen: both answers, one command, and then a few lines on all else that a reader came for."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from tenfold.backends.registry import all_backends
from tenfold.experiments.records import Record
from tenfold.experiments.report import peers
from tenfold.experiments.report.advice import advised_record, backend_keys
from tenfold.experiments.report.names import display_name, spoken_name
from tenfold.experiments.report.speeds import Race, Ratio, leading, races, speed
from tenfold.experiments.report.tables import Table, against_baseline
from tenfold.experiments.report.verdict import Finding, command_line, mojo_gain, ten_times, training_race

_STAGES = {"pretrain": "Pretraining", "sft": "Fine-tuning", "infer": "Decoding"}
_CLEAR_GAIN = 1.2  # a smaller one hardly pays for a second toolchain and its compile times


class Overview(NamedTuple):
    setting: str
    answers: list[Finding]
    advice: Finding
    backends: Table
    share: list[Finding]
    comparisons: list[Finding]
    stages: Table


def _best_stock(race: Race, precision: str) -> Record | None:
    """Return the fastest path that needs none of our kernels. An FP8 run is also held against torchao's FP8."""
    names = ("eager", "compile", "torchao") if precision == "fp8" else ("eager", "compile")
    return max(filter(None, map(race.default, names)), key=speed, default=None)


def _share(race: Race) -> list[Finding]:
    """Return how the recommended path's gain divides between stock PyTorch and our kernels."""
    choice = advised_record(race)
    if race.naive is None or (stock := _best_stock(race, choice.precision)) is None:
        return []
    text = f"Stock PyTorch gets to {Ratio(stock, race.naive)}, with {spoken_name(stock)}."
    if choice.backend not in ("naive", "eager", "compile"):
        text += f" Our kernels add {Ratio(choice, stock)}, which makes {Ratio(choice, race.naive)}."
    return [Finding("How much of the gain is ours?", text)]


def _speed_cells(record: Record, race: Race) -> dict[str, str]:
    stock = _best_stock(race, record.precision)
    baselines = {"plain": race.naive, "eager": race.default("eager"), "the best stock": stock}
    ratios = {f"Against {name} PyTorch": against_baseline(record, baseline) for name, baseline in baselines.items()}
    return {"Tokens/s": f"{speed(record):,.0f}"} | ratios


def _backends(race: Race) -> Table:
    """Return a table of each backend with default options, and in FP8. Other `naive` precisions are in the ladder."""
    shown = [r for r in race.counted if not r.variant and (r.backend != "naive" or r is race.naive)]
    ours = {info.name for info in all_backends()}
    rows = [
        {"Backend": display_name(r)}
        | _speed_cells(r, race)
        | {"Keys": " ".join(backend_keys(r)[: 1 + (r.precision == "fp8")]) if r.backend in ours else ""}
        for r in sorted(shown, key=speed)
    ]
    return Table("backends", "Training on each backend", pd.DataFrame(rows))


def _stages(quoted: Race, records: Sequence[Record]) -> Table:
    rows = []
    for stage, name in _STAGES.items():
        candidates = [race for race in races(records, stage) if race.naive and len(race.counted) > 1]
        same_model = [race for race in candidates if race.first.model == quoted.first.model]
        for cap in dict.fromkeys(race.cap for race in [quoted, *same_model]):
            capped = [race for race in same_model if race.cap == cap]
            # A race with eager can fill every column.
            race = leading([race for race in capped if race.default("eager")] or capped)
            if race and (best := race.best):
                work = name + (f" within {cap:g} GiB" if cap and cap != quoted.cap else "")
                if quoted.cap and not cap:
                    work += " with no memory cap"
                rows.append({"Stage": work, "Fastest": display_name(best)} | _speed_cells(best, race))
    return Table("stages", "Every stage", pd.DataFrame(rows))


def _is_mojo_worth_it(records: Sequence[Record]) -> Finding:
    topic, result = "Is Mojo worth it?", mojo_gain(records, lambda record: record.backend == "max")
    if result is None:
        return Finding(topic, "Unmeasured: MAX has not trained beside PyTorch here.")
    race, gain = result
    stock = race.default("compile", gain.of.precision)
    beside = f", and {Ratio(gain.of, stock)} against {spoken_name(stock)}" if stock and stock is not gain.to else ""
    answer = "Yes" if gain.value >= _CLEAR_GAIN else "A little" if gain.value > 1 else "Not for speed"
    answer = "It is as fast, and no faster" if gain.is_tie else answer
    work = f" ({race.work})" if (quoted := training_race(records)) and quoted.work != race.work else ""
    return Finding(
        topic,
        f"{answer}. Training the whole model on {spoken_name(gain.of)}{work} is {gain} against "
        f"{spoken_name(gain.to)}{beside}.",
    )


def _own_model(records: Sequence[Record]) -> Finding:
    topic, user_records = (
        "Your own model in our pipeline",
        [r for r in records if (r.config.get("own") or {}).get("file")],
    )
    race = leading([race for race in races(user_records, "pretrain") if race.naive and len(race.counted) > 1])
    if race is None or race.naive is None:
        return Finding(topic, "Unmeasured.", "tenfold experiment=verdict own.file=mine.py")
    best = advised_record(race)
    return Finding(
        topic,
        f"A model given as a PyTorch file ({race.work}) trains at {speed(best):,.0f} tokens/s on {spoken_name(best)}: "
        f"{Ratio(best, race.naive)} against its own code as it is written.",
    )


def make_overview(device: str, records: Sequence[Record]) -> Overview | None:
    if (race := training_race(records)) is None:
        return None
    answers = [ten_times(race)._replace(topic="Can you get 10×?"), _is_mojo_worth_it(records)]
    setting = f"Measured on {device}: {race.work}. Plain PyTorch is fp32 with unfused attention."
    comparisons = [peers.own_loop(records), _own_model(records), peers.nanochat(records), peers.lora(records)]
    return Overview(
        setting, answers, command_line(race), _backends(race), _share(race), comparisons, _stages(race, records)
    )
