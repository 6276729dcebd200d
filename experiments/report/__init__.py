"""stage=report: the verdict, tables and plots, from records alone."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tenfold import storage
from tenfold.errors import require
from tenfold.experiments.records import Record, records_by_path
from tenfold.experiments.records.summary import text_csv, write_summary
from tenfold.experiments.report import peers
from tenfold.experiments.report.overview import make_overview
from tenfold.experiments.report.pages import METHOD, Section, html, markdown
from tenfold.experiments.report.plots import plots
from tenfold.experiments.report.radeon import CARD, PROJECTED_TABLES, projection
from tenfold.experiments.report.speeds import is_cpu
from tenfold.experiments.report.tables import TABLE_NAMES, tables
from tenfold.experiments.report.verdict import training_race, verdict
from tenfold.pipeline.ownership import write_generated

PAGE, _MARKDOWN = "report.html", "README.md"
_TABLE_HEADERS = tuple(f"Device,{column}," for column in ("Backend", "Change", "Model", "Rung", "Stage", "Work"))


def sections(results_dir: Path) -> list[Section]:
    """Return a section for each device, starting with the GPUs that have a verdict.

    Records in a subfolder of `records` come from another machine, and get separate sections.
    """
    groups: dict[tuple[str, str], list[Record]] = {}
    for path, record in records_by_path(results_dir).items():
        folder = path.parent.relative_to(results_dir / "records").as_posix()
        groups.setdefault(("" if folder == "." else folder, record.device), []).append(record)
    ordered = sorted(
        groups, key=lambda key: (key[0], not key[1], is_cpu(key[1]), not training_race(groups[key]), key[1])
    )
    result = [_section(folder, device, groups[folder, device]) for folder, device in ordered]
    is_measured = any(CARD in device and training_race(records) for (_, device), records in groups.items())
    if not is_measured and (projected := projection([record for group in groups.values() for record in group])):
        result.insert(1, projected)
    return result


def _section(folder: str, device: str, records: Sequence[Record]) -> Section:
    title = (device or "Cells that reached no device") + (f" (from {folder})" if folder else "")
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:40].rstrip("-") + "-" + storage.digest(title)[:4]
    torches = ", ".join(dict.fromkeys(str(record.versions.get("torch", "unknown")) for record in records))
    setting = f"Unless a line says otherwise: {race.work}. " if (race := training_race(records)) else ""
    provenance = f"{setting}Records: {len(records)}. torch: {torches}. The table of speeds names each one's commit."
    # A CPU that only prepared and exported for a GPU has nothing to answer.
    trained = any(record.stage not in ("prepare", "export", "precompile", "doctor", "ops") for record in records)
    findings = verdict(records) if device and trained else []
    all_tables = [*peers.own_loop_table(records), *peers.nanochat_table(records), *tables(records)]
    return Section(title, slug, provenance, findings, all_tables, plots(records), make_overview(title, records))


def report_files(all_sections: Sequence[Section]) -> dict[str, str]:
    """Return each file's text, by its path under the results folder."""
    on_gpu = any(section.findings and not is_cpu(section.title) for section in all_sections)
    notes = [] if on_gpu else ["No GPU is measured here. A CPU's results say nothing about a GPU's."]
    files = {_MARKDOWN: markdown(notes, all_sections), PAGE: html(notes, all_sections)}
    files |= {f"plots/{section.slug}-{plot.name}.svg": plot.svg for section in all_sections for plot in section.plots}
    for name in (*TABLE_NAMES, peers.OWN_LOOP_TABLE, peers.NANOCHAT_TABLE, *PROJECTED_TABLES):
        frames = [
            t.frame.assign(Device=section.title) for section in all_sections for t in section.tables if t.name == name
        ]
        if frames:
            combined = pd.concat(frames)
            files[f"tables/{name}.csv"] = text_csv(combined[["Device", *combined.columns.drop("Device")]])
    return files


def write_report(results_dir: Path) -> Path:
    all_sections = sections(results_dir)
    require(bool(all_sections), f"{results_dir} holds no records. Run a stage first, or set results_dir.")
    write_summary(results_dir)
    files = report_files(all_sections)
    pages = {name: files.pop(name) for name in (_MARKDOWN, PAGE)}
    with storage.locked(results_dir, busy_fix=None):
        used = write_generated(results_dir, files, _is_table_or_plot, supersedes=("plots/", "tables/"))
        for name, target in used.items():
            pages[_MARKDOWN] = pages[_MARKDOWN].replace(f"]({name})", f"]({target})")
            pages[PAGE] = pages[PAGE].replace(f'<a href="{name}">', f'<a href="{target}">')
        used = write_generated(results_dir, pages, lambda text: METHOD[:45] in text, supersedes=("README", "report"))
    return results_dir / used[PAGE]


def _is_table_or_plot(text: str) -> bool:
    """Recognise a generated file that no ledger lists: a table by its first columns, a plot by matplotlib's markup."""
    return text.startswith(_TABLE_HEADERS) or '<g id="figure_1">' in text
