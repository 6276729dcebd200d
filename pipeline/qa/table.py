"""Q&A in CSV or TSV, as people and spreadsheets save it. Every cell stays text: `NA` and `007` are answers."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from tenfold.errors import UserError
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.qa.columns import Columns, choose_columns, header_score
from tenfold.pipeline.qa.examples import MAX_ROW_CHARS, ExampleSet

_SEPARATORS = (",", "\t", ";", "|")
_HEADER_WITHIN_ROWS, _HEADER_WITHIN_CHARS = 50, 2 * MAX_ROW_CHARS
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\r?$', re.MULTILINE)
_EXCEL_TEXT = re.compile(r'="(.*)"', re.DOTALL)  # how a sheet keeps the zeros of 007


def _rows(text: str, separator: str, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts. csv.Error gives that line as its argument."""
    csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_ROW_CHARS))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = [*io.StringIO(text, newline=""), "\n"]  # one more, so that a quote left open on the last line runs on
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            if reader.line_num > start:
                # An open quote runs on to the end or to some later cell's quote, and swallow the rows between.
                list(csv.reader(lines[start - 1 : reader.line_num], reader.dialect, strict=True))
            if any(cell.strip() for cell in row):
                yield start, row
            start = reader.line_num + 1
    except csv.Error:
        raise csv.Error(start) from None


def _find_header(text: str, data: DataConfig) -> tuple[str, int, list[str]]:
    """The separator, and the header's line and cells: the first row that names the columns, below any title.

    Where no row does, it is the first that is as wide as most rows are.
    """
    hint = _EXCEL_HINT.match(text)
    asked = "\t" if data.separator in ("tab", "\\t") else data.separator or (hint and hint[1])
    by_name = data.header and not (data.question_column or "").isdecimal()  # a number would fit any row
    best: tuple[tuple[int, ...], str, int, list[str]] = ((), ",", 0, [])
    for separator in (asked,) if asked else _SEPARATORS:
        rows: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            rows.extend(
                itertools.islice(_rows(text[:_HEADER_WITHIN_CHARS], separator), bool(hint), _HEADER_WITHIN_ROWS)
            )
        widths = [len(row) for _, row in rows]
        for line, row in rows:
            several, alike = sum(bool(cell.strip()) for cell in row) > 1, widths.count(len(row))
            named = by_name and several and header_score(row, data) == 2
            usual = several and 2 * alike >= len(rows)
            rank = (1, 0, -line) if named else (0, alike if usual else 0, -line)
            best = max(best, (rank, separator, line, row), key=lambda option: option[0])
    return best[1:]


def _is_quoted(text: str, separator: str) -> bool:
    """Tab-separated files are often written with no quoting, and then a leading quote is part of the text."""
    if separator != "\t":
        return True
    try:
        for _ in csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True):
            pass
    except csv.Error:
        return False
    return True


def read_table(text: str, data: DataConfig, examples: ExampleSet) -> None:
    separator, header_line, header = _find_header(text, data)
    try:
        rows = [row for row in _rows(text, separator, _is_quoted(text, separator)) if row[0] >= header_line]
    except csv.Error as error:
        raise UserError(
            f"{examples.source}, line {error}: a quote is never closed, or a cell is over {8 * MAX_ROW_CHARS:,} "
            'characters. Close the quote; inside a quoted cell, write " as "".'
        ) from None
    if not rows:
        return
    header = header or rows[0][1]
    if data.header or data.question_column or data.answer_column:
        columns = choose_columns(header if data.header else [""] * len(header), data, examples.source)
    else:
        columns = _unnamed_columns(len(header), examples.source)
    for line, row in rows[data.header :]:
        place = f"line {line}"
        if any(cell.strip() for cell in row[len(header) :]):
            examples.skip(f"more cells than the header, so a {separator!r} needs quotes", place)
        elif data.header and [cell.strip("\ufeff ") for cell in row] == [cell.strip() for cell in header]:
            examples.skip("repeated header", place)
        else:
            question, answer, context = (_cell(row, index) for index in columns)
            examples.add(place, question, [answer], context)


def _unnamed_columns(width: int, source: str) -> Columns:
    if width != 2:
        raise UserError(f"{source} has {width} columns. Set data.question_column and data.answer_column to numbers.")
    return Columns(0, 1, None)


def _cell(row: list[str], index: int | None) -> str:
    cell = row[index] if index is not None and index < len(row) else ""
    return match[1] if (match := _EXCEL_TEXT.fullmatch(cell)) else cell
