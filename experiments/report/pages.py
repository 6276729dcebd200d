"""The report as Markdown and as one HTML page. Whatever came from a record stays text in both."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from tenfold.experiments.report.plots import Plot
from tenfold.experiments.report.tables import Table
from tenfold.experiments.report.verdict import Finding

TITLE = "Is Mojo worth it, and can you get 10×?"
METHOD = (
    "Made by stage=report from the records alone. A speed counts only where the backend passed the gate. Ranges are "
    "95% intervals within a run, and two speeds whose ranges overlap are a tie."
)
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff }
body { max-width: 78rem; margin: auto; padding: 1rem }
h1 { font-size: 1.7rem; line-height: 1.2 }
h2 { margin-top: 2.5rem; padding-top: 1rem; border-top: 2px solid #0072b2 }
p, dd, h2, code { overflow-wrap: anywhere }
dt { font-weight: 600; margin-top: .7rem }
dd { margin: 0; max-width: 46rem }
code { display: block; width: fit-content; margin-top: .3rem; padding: .3rem .5rem; background: #f0f3f6 }
img { display: block; width: 100%; max-width: 44rem; margin: 1.2rem 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #d8dde2; text-align: left; vertical-align: top }
td { white-space: nowrap }
.not-run td:last-child { white-space: normal; min-width: 20rem }
"""


@dataclass(frozen=True)
class Section:
    """All that one device measured."""

    title: str
    slug: str
    provenance: str
    findings: list[Finding]
    tables: list[Table]
    plots: list[Plot]


def _text(text: str) -> str:
    """An underscore inside a word marks nothing, and keys are full of them."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def markdown(notes: Sequence[str], sections: Sequence[Section]) -> str:
    blocks = [f"# {TITLE}", *map(_text, notes)]
    for section in sections:
        blocks.append(f"## {_text(section.title)}")
        lines = (f"- **{f.topic}** {_text(f.text)} {_code(f.command) if f.command else ''}" for f in _headed(section))
        blocks += ["\n".join(line.rstrip() for line in lines), _text(section.provenance)]
        blocks += [f"![{plot.title}](plots/{section.slug}-{plot.name}.svg)" for plot in section.plots]
        for table in section.tables:
            rows = [list(table.frame.columns), ["---"] * table.frame.shape[1], *table.frame.to_numpy().tolist()]
            blocks += [f"### {table.title}", "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)]
    return "\n\n".join([*blocks, METHOD]) + "\n"


def _headed(section: Section) -> list[Finding]:
    return [f._replace(topic=f.topic if f.topic.endswith("?") else f"{f.topic}.") for f in section.findings]


def html(notes: Sequence[str], sections: Sequence[Section]) -> str:
    parts = [f"<h1>{TITLE}</h1>", *(f"<p>{escape(note)}</p>" for note in notes)]
    for section in sections:
        parts.append(f"<h2>{escape(section.title)}</h2>\n<dl>")
        for topic, text, command in section.findings:
            parts.append(
                f"<dt>{topic}</dt><dd>{escape(text)}{f'<code>{escape(command)}</code>' if command else ''}</dd>"
            )
        parts.append(f"</dl>\n<p>{escape(section.provenance)}</p>")
        for plot in section.plots:
            data = base64.b64encode(plot.svg.encode()).decode()
            parts.append(f'<img alt="{escape(plot.title)}" src="data:image/svg+xml;base64,{data}">')
        for table in section.tables:
            content = table.frame.to_html(index=False, border=0)
            parts.append(f'<h3>{table.title}</h3>\n<div class="table {table.name}" tabindex="0">{content}</div>')
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{TITLE}</title>"
    body = "\n".join([*parts, f"<p>{METHOD}</p>"])
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n'
    )
