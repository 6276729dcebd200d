"""Q&A in an Excel workbook. A cell reads as the sheet shows it, but dates in ISO's form."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from tenfold.errors import UserError, require
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.qa.examples import ExampleSet
from tenfold.pipeline.qa.rows import Rows, names_columns
from tenfold.pipeline.qa.table import add_table
from tenfold.pipeline.qa.values import scalar

MAX_WORKBOOK_BYTES = 2**28  # unpacked
_MOST_COLUMNS, _HEADER_WITHIN_ROWS = 256, 50


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if cell.data_type == "e" else re.sub("_x000D_", "", scalar(value))
    if form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
        number, decimals = value * 100 if form[4] else value, len(form[3] or "")
        return f"{number:0{len(form[2])}{',' * bool(form[1])}.{decimals}f}{form[4]}"
    return scalar(value)


def _sheets(path: Path) -> dict[str, Rows]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        require(size <= MAX_WORKBOOK_BYTES, f"{path} is over 256 MiB unpacked. Save the sheet as CSV (UTF-8).")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
                rows = (
                    (number, [*map(_shown, row[:_MOST_COLUMNS])]) for number, row in enumerate(sheet.iter_rows(), 1)
                )
                sheets[sheet.title] = [
                    (f"{sheet.title} row {number}", row) for number, row in rows if any(map(str.strip, row))
                ]
            return sheets
    except UserError:
        raise
    except Exception:  # a damaged file raises whatever its parsers do
        raise UserError(f"{path} is an archive, or no whole .xlsx workbook. Save the sheet as CSV (UTF-8).") from None


def read_workbook(path: Path, data: DataConfig, examples: ExampleSet) -> None:
    """Every sheet whose header names the columns, or else the first."""
    sheets = {title: rows for title, rows in _sheets(path).items() if rows}
    by_name = data.header and not (data.question_column or "").isdecimal()
    starts = {
        title: start
        for title, rows in sheets.items()
        for start in [
            index for index, (_, row) in enumerate(rows[:_HEADER_WITHIN_ROWS]) if by_name and names_columns(row, data)
        ][:1]
    }
    starts = starts or dict.fromkeys(list(sheets)[:1], 0)
    for title, start in starts.items():
        rows = sheets[title][start:]
        add_table(rows[0][1], rows, data, examples)
    if left := [repr(title) for title in sheets if title not in starts]:
        examples.notes.append(f"Leaving out the sheets {', '.join(left)}.")
