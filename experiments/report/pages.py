"""Renders the report as Markdown and as one HTML page. Text from a record is escaped in both."""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tenfold.experiments.report.overview import Overview
from tenfold.experiments.report.plots import Plot
from tenfold.experiments.report.tables import Table
from tenfold.experiments.report.verdict import Finding

RADEON, _WARNINGS = "RX 9070 XT", ("Wrong results", "A fault in fp32")
TITLE = "Is Mojo worth it, and can you get 10×?"
METHOD = (
    "Made by stage=report from the records alone. A speed counts only where the backend passed the gate. Ranges are "
    "95% intervals within a run, widened by the machine's drift where the baseline ran again at the end. Two speeds "
    "whose ranges overlap are a tie."
)
# The long tables are only linked.
_SHOWN_TABLES = ("ladder", "own-loop", "nanochat", "scaling", "profile", "projected", "not-run")
_STYLE = """
:root { color-scheme: light dark; --faint: #f0f3f6; --line: #d8dde2 }
body { font: 16px/1.45 system-ui, sans-serif; max-width: 60rem; margin: auto; padding: 1rem }
h1 { font-size: 1.6rem; line-height: 1.2; margin: 0 }
h2 { margin-top: 2rem; padding-top: .7rem; border-top: 2px solid #0072b2; font-size: 1.25rem }
p, h2, code, summary { overflow-wrap: anywhere }
p { margin: .6rem 0 }
code { display: block; width: fit-content; margin-top: .3rem; padding: .3rem .5rem; background: var(--faint) }
img { display: block; width: 100%; max-width: 36rem; margin: .6rem 0 }
summary { cursor: pointer; padding: .3rem 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
th { min-width: 6rem }
td { white-space: nowrap }
.not-run td:last-child { white-space: normal; min-width: 20rem }
@media (prefers-color-scheme: dark) {
  :root { --faint: #262b30; --line: #3a4046 }
  img { filter: invert(.93) hue-rotate(180deg) }
}
"""


@dataclass(frozen=True)
class Section:
    """Everything that was measured on one device."""

    title: str
    slug: str
    provenance: str
    findings: list[Finding]
    tables: list[Table]
    plots: list[Plot]
    overview: Overview | None = None  # the first section that has one opens the report

    @property
    def is_shown(self) -> bool:
        """Return whether the pages have anything to say about it. Its tables are in the CSV files in any case."""
        has_table = any(table.name in _SHOWN_TABLES for table in self.tables)
        return has_table or bool(self.plots) or any(finding.is_measured for finding in self.findings)


def _text(text: str) -> str:
    """Escape the text for Markdown. An underscore inside a word is left alone, since it marks nothing there."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _topic(finding: Finding) -> str:
    return finding.topic if finding.topic.endswith("?") else f"{finding.topic}."


class _Markdown:
    def heading(self, text: str, anchor: str = "") -> str:
        target = f'<a id="{anchor}"></a>\n\n' if anchor else ""
        return f"{target}## {_text(text)}"

    def paragraph(self, text: str) -> str:
        return _text(text)

    def finding(self, finding: Finding) -> str:
        command = f"\n\n{_code(finding.command)}" if finding.command else ""
        return f"**{_topic(finding)}** {_text(finding.text)}{command}"

    def plot(self, section: Section, plot: Plot) -> str:
        return f"![{plot.title}](plots/{section.slug}-{plot.name}.svg)"

    def table(self, table: Table) -> str:
        rows = [list(table.frame.columns), ["---"] * table.frame.shape[1], *table.frame.to_numpy().tolist()]
        return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)

    def links(self, targets: Mapping[str, str]) -> str:
        return "\n".join(f"- [{_text(title)}]({target})" for target, title in targets.items())


class _Html(_Markdown):
    def heading(self, text: str, anchor: str = "") -> str:
        return f'<h2 id="{anchor}">{escape(text)}</h2>' if anchor else f"<h2>{escape(text)}</h2>"

    def paragraph(self, text: str) -> str:
        return f"<p>{escape(text)}</p>"

    def finding(self, finding: Finding) -> str:
        command = f"<code>{escape(finding.command)}</code>" if finding.command else ""
        return f"<p><b>{_topic(finding)}</b> {escape(finding.text)}{command}</p>"

    def plot(self, section: Section, plot: Plot) -> str:
        data = base64.b64encode(plot.svg.encode()).decode()
        return f'<img alt="{escape(plot.title)}" src="data:image/svg+xml;base64,{data}">'

    def table(self, table: Table) -> str:
        return f'<div class="table {table.name}" tabindex="0">{table.frame.to_html(index=False, border=0)}</div>'

    def links(self, targets: Mapping[str, str]) -> str:
        items = (f'<li><a href="{target}">{escape(title)}</a></li>' for target, title in targets.items())
        return f"<ul>{''.join(items)}</ul>"


def _folded(title: str, blocks: Sequence[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", *blocks, "</details>"] if blocks else []


def _first_screen(form: _Markdown, lead: Section, sections: Sequence[Section]) -> Iterator[str]:
    overview = lead.overview
    assert overview
    yield from map(form.finding, overview.answers)
    yield from (form.plot(lead, plot) for plot in lead.plots if plot.name == "backends")
    yield from map(form.finding, [overview.advice, *overview.share])
    yield from (form.paragraph(overview.setting), form.table(overview.backends))
    yield from (form.finding(finding) for finding in lead.findings if finding.topic in _WARNINGS)
    yield form.heading("Beyond this run")
    for section in sections:
        if RADEON in section.title and section is not lead and section.findings:
            yield form.finding(section.findings[0]._replace(topic=f"Ten times on the Radeon {RADEON}?"))
    yield from map(form.finding, overview.comparisons)
    yield form.finding(Finding(overview.stages.title, "This is the fastest backend for each."))
    yield form.table(overview.stages)


def _details(form: _Markdown, section: Section, lead: Section | None) -> Iterator[str]:
    """Yield a device's section. It repeats nothing from the first screen, and only the lead's says what is missing."""
    yield from (form.heading(section.title, section.slug), form.paragraph(section.provenance))
    if section is lead:
        findings = [finding for finding in section.findings if finding.topic not in ("Ten times?", "What to use")]
    else:
        findings = [*section.findings, *(section.overview.comparisons if section.overview else ())]
        findings = [finding for finding in findings if finding.is_measured or lead is None]
    blocks = [*map(form.finding, findings)]
    yield from _folded("Findings", blocks) if lead else blocks
    shown = (plot for plot in section.plots if not (section is lead and plot.name == "backends"))
    yield from _folded("Plots", [form.plot(section, plot) for plot in shown])
    for table in section.tables:
        if table.name in _SHOWN_TABLES:
            yield from _folded(table.title, [form.table(table)])


def _blocks(form: _Markdown, notes: Sequence[str], sections: Sequence[Section]) -> Iterator[str]:
    yield from map(form.paragraph, notes)
    if lead := next((section for section in sections if section.overview), None):
        yield from _first_screen(form, lead, sections)
    # With no answer on any device, the findings still say how to get one.
    if shown := [section for section in sections if section.is_shown or (section.findings and lead is None)]:
        yield from (form.heading("Details"), form.links({f"#{section.slug}": section.title for section in shown}))
    for section in shown:
        yield from _details(form, section, lead)
    if files := {f"tables/{table.name}.csv": table.title for section in sections for table in section.tables}:
        yield from (form.heading("The full tables"), form.paragraph("Each is a CSV file with every device."))
        yield form.links(files)
    yield form.paragraph(METHOD)


def markdown(notes: Sequence[str], sections: Sequence[Section]) -> str:
    return "\n\n".join([f"# {TITLE}", *_blocks(_Markdown(), notes, sections)]) + "\n"


def html(notes: Sequence[str], sections: Sequence[Section]) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{TITLE}</title>"
    body = "\n".join([f"<h1>{TITLE}</h1>", *_blocks(_Html(), notes, sections)])
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n'
    )
