"""Draws one device's records as SVG plots."""

import io
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from tenfold.experiments.records import Record
from tenfold.experiments.report import learning
from tenfold.experiments.report.names import display_name, spoken_name
from tenfold.experiments.report.speeds import Ratio, interval, is_cpu, leading, rung_name, speed
from tenfold.experiments.report.tables import newest_profiles, newest_races
from tenfold.experiments.report.verdict import longest_ladder, training_race
from tenfold.experiments.stages import stages_that

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#999999", "#d55e00", "#000000"]
_COMPARED = ("compile", "triton", "max")
_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tenfold",  # the same records give the same file
    "text.parse_math": False,  # labels are the user's text
}


class Plot(NamedTuple):
    name: str
    title: str
    svg: str


def _figure(height: float) -> Figure:
    return Figure(figsize=(6.4, height), layout="constrained")


def _bars(axes: Any, names: Sequence[str], records: Sequence[Record], notes: Sequence[str]) -> None:
    speeds = [speed(record) for record in records]
    below = [speed(r) - interval(r)[0] for r in records]
    above = [interval(r)[1] - speed(r) for r in records]
    bars = axes.barh(range(len(names)), speeds, xerr=[below, above], tick_label=[_plain(name) for name in names])
    axes.bar_label(bars, notes, padding=4)
    axes.invert_yaxis()
    _format_speed_axis(axes)


def _format_speed_axis(axes: Any) -> None:
    axes.margins(x=0.2)
    axes.locator_params(axis="x", nbins=3)  # long names leave the axis little room
    axes.xaxis.set_major_formatter("{x:,.10g}")


def _plain(text: str, max_length: int = 48) -> str:
    """Return the text cut to fit a margin, without the characters that XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text[:max_length])


def _backends(records: Sequence[Record]) -> Figure | None:
    """Draw each backend's training speed. On a GPU, a path that has not been measured keeps its place, and says so."""
    race = training_race(records)
    if race is None or race.naive is None:
        return None
    paths = {(r.backend, r.precision): r for r in race.counted if not r.variant and r.backend != "naive"}
    paths |= {("compile", "fp8"): paths.pop(("torchao", "fp8"))} if ("torchao", "fp8") in paths else {}
    expected = [] if is_cpu(race.first.device) else list(itertools.product(_COMPARED, ("bf16", "fp8")))
    rank = {name: index for index, name in enumerate(("eager", *_COMPARED))}
    places = sorted({*paths, *expected}, key=lambda path: (rank.get(path[0], len(rank)), *path))
    figure = _figure(1.5 + 0.32 * len(places))
    axes, shown = figure.subplots(), [(("naive", "fp32"), race.naive), *((path, paths.get(path)) for path in places)]
    for index, ((_, precision), record) in enumerate(shown):
        if record is None:
            axes.annotate("not measured", (0, index), (4, 0), textcoords="offset points", va="center", color="#666")
            continue
        (low, high), colour = interval(record), _COLOURS[{"fp8": 1, "fp32": 5}.get(precision, 0)]
        bar = axes.barh(index, speed(record), xerr=[[speed(record) - low], [high - speed(record)]], color=colour)
        axes.bar_label(bar, [f"{Ratio(record, race.naive).value:.1f}×"], padding=4)
    names = [display_name(record or Record("", "", "", backend=name, precision=kind)) for (name, kind), record in shown]
    axes.set_yticks(range(len(names)), map(_plain, names))
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="Training tokens/s, with 95% intervals")
    _format_speed_axis(axes)
    figure.suptitle(_plain(race.first.device) + "\n" + _plain(race.work, 72), fontsize="medium")
    return figure


def _ladder(records: Sequence[Record]) -> Figure | None:
    race = longest_ladder(records)
    if race is None or race.naive is None or len(race.ladder) < 2:
        return None
    figure = _figure(1.1 + 0.34 * len(race.ladder))
    axes, notes = figure.subplots(), [f"{Ratio(record, race.naive).value:.2f}×" for record in race.ladder]
    _bars(axes, [rung_name(record) for record in race.ladder], race.ladder, notes)
    figure.suptitle(_plain(race.first.device) + "\n" + _plain(race.work, 72), fontsize="medium")
    axes.set_xlabel("Training tokens/s, with 95% intervals")
    return figure


def _speeds(records: Sequence[Record]) -> Figure | None:
    chosen = [
        leading([race for race in newest_races(records, stage) if len(race.counted) > 1])
        for stage in stages_that(lambda stage: stage.is_timed)
    ]
    if not (shown := [race for race in chosen if race]):
        return None
    heights = [len(race.counted) + 1 for race in shown]
    figure = _figure(0.5 * len(shown) + 0.3 * sum(heights))
    for axes, race in zip(figure.subplots(len(shown), squeeze=False, height_ratios=heights)[:, 0], shown, strict=True):
        _bars(
            axes,
            list(map(display_name, race.counted)),
            race.counted,
            [f"{speed(record):,.0f}" for record in race.counted],
        )
        axes.set_title(f"{race.first.stage}: {_plain(race.work, 72)}", fontsize="small", loc="right")
    figure.supxlabel("Tokens/s", fontsize="medium")
    return figure


def _losses(records: Sequence[Record]) -> Figure | None:
    race = training_race(records)
    if not (curves := [record for record in (race.counted if race else ()) if record.raw.get("losses")]):
        return None
    figure = _figure(3.4 + 0.12 * len(curves))
    axes = figure.subplots()
    for index, record in enumerate(curves):
        seconds = [record.raw.get("stride", 1) * total for total in itertools.accumulate(record.raw["step_seconds"])]
        axes.plot(
            seconds, record.raw["losses"], "--" if index >= len(_COLOURS) else "-", label=_plain(display_name(record))
        )
    axes.set(xlabel="Seconds of training", ylabel="Training loss")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    return figure


def _learning(records: Sequence[Record]) -> Figure | None:
    if (sweep := learning.trials(records)) is None:
        return None
    figure = _figure(3.8)
    series: dict[str, list[Record]] = {}
    for run in sweep.runs:
        series.setdefault(_plain(f"{learning.learner(run)}, {spoken_name(run)}", 88), []).append(run)
    axes = figure.subplots()
    for name, runs in series.items():
        axes.plot(list(map(learning.seconds, runs)), list(map(learning.loss, runs)), "o", label=name)
    axes.axhline(learning.loss(sweep.reference), color=_COLOURS[5], linestyle=":", label="The target")
    axes.set(xlabel="Seconds in steps; each point is a whole run", ylabel="Final validation loss", xlim=(0, None))
    figure.legend(loc="outside lower center", fontsize="small")
    return figure


def _profile(records: Sequence[Record]) -> Figure | None:
    if not (profiles := newest_profiles(records)):
        return None
    figure, starts = _figure(1.4 + 0.4 * len(profiles)), [0.0] * len(profiles)
    axes, names = figure.subplots(), [_plain(f"{record.model}, {spoken_name(record)}") for record in profiles]
    for part in dict.fromkeys(part for record in profiles for part in record.raw["parts"]):
        widths = [1e3 * record.raw["parts"].get(part, 0) for record in profiles]
        axes.barh(range(len(names)), widths, left=starts, label=_plain(part), tick_label=names)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("Milliseconds a step")
    figure.legend(loc="outside lower center", ncols=4, fontsize="small", columnspacing=1, handlelength=1)
    return figure


_PLOTS: dict[str, tuple[str, Callable[[Sequence[Record]], Figure | None]]] = {
    "backends": ("Training speed on each backend", _backends),
    "ladder": ("Training speed after each change", _ladder),
    "speeds": ("Speed by stage and backend", _speeds),
    "loss": ("Loss against time", _losses),
    "learning": ("Time to a validation loss", _learning),
    "profile": ("A step's time by kind of work", _profile),
}


def plots(records: Sequence[Record]) -> list[Plot]:
    drawn = []
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's browser draws the text
        for name, (title, draw) in _PLOTS.items():
            if figure := draw(records):
                figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
                drawn.append(Plot(name, title, svg.getvalue()))
    return drawn
