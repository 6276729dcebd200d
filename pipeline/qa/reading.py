"""Opening a Q&A file of any supported kind."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from tenfold.console import say
from tenfold.errors import UserError, require
from tenfold.pipeline import sample
from tenfold.pipeline.corpus.files import JSONL_SUFFIXES, CutShortError, TextFile, _starts_with, content_suffix
from tenfold.pipeline.corpus.parquet import ParquetFile, is_parquet
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.qa.examples import MAX_ROW_CHARS, ExampleSet
from tenfold.pipeline.qa.json_rows import add_objects, read_json
from tenfold.pipeline.qa.table import read_table
from tenfold.pipeline.qa.workbook import read_workbook

MAX_FILE_BYTES = 2**30  # the examples are held in memory
_WRAPPING = re.compile(r"^(?:```|//|#)[^\n]*", re.MULTILINE)  # the fences and comments around pasted JSON
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{\[\]])')


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} is over 1 GiB unpacked. Fine-tune on a part of it.")


def _text(path: Path, data: DataConfig) -> tuple[str, bool]:
    """And whether it is JSON. Of a cell that is far too long, no more is held than shows that."""
    blocks: list[str] = []
    is_json, size, unbroken = content_suffix(path) in JSONL_SUFFIXES, 0, 0
    with closing(TextFile(path, data.encoding, threads=1)) as file:
        for block in file:
            is_json |= not blocks and bool(_JSON_START.match(_WRAPPING.sub("", block)))
            size, unbroken = size + len(block), 0 if ('"' if is_json else "\n") in block else unbroken + len(block)
            if size > MAX_FILE_BYTES:
                raise _too_large(path)
            require(
                is_json or unbroken <= 8 * MAX_ROW_CHARS,
                f"{path} has a cell of over {8 * MAX_ROW_CHARS:,} characters. Remove that row.",
            )
            if not is_json or unbroken <= 2 * MAX_ROW_CHARS:
                blocks.append(block)
    return "".join(blocks), is_json


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with closing(ParquetFile(path)) as file:
        if sum(file.chunk_bytes(file.columns)) > MAX_FILE_BYTES:
            raise _too_large(path)
        yield from ((f"row {number}", row) for number, row in enumerate(file.rows(file.columns), start=1))


def read_examples(path: Path, data: DataConfig | None = None) -> ExampleSet:
    data, examples = data or DataConfig(), ExampleSet(path.name)
    kinds = "CSV, TSV, JSON, JSONL, Parquet or Excel"
    require(path.exists() and not path.is_dir(), f"data.qa={path} is not a file. Give a {kinds} file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _too_large(path)
    if is_parquet(path):
        add_objects(_parquet_rows(path), data, examples)
    elif _starts_with(path, (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        read_workbook(path, data, examples)
    else:
        try:
            text, is_json = _text(path, data)
        except CutShortError as error:
            raise UserError(str(error).partition(", or set")[0] + ".") from None
        if is_json:
            read_json(_WRAPPING.sub("", text), data, examples)
        else:
            read_table(text, data, examples)
    examples.require_some()
    return examples


def held_examples_path(workdir: Path) -> Path:
    return workdir / "qa" / "examples.json"


def find_examples(data: DataConfig, workdir: Path) -> ExampleSet:
    """From `data.qa`. Without it: what the workdir holds, or else the bundled sample."""
    if data.qa is not None:
        return read_examples(Path(data.qa).expanduser(), data)
    if held_examples_path(workdir).exists():
        return ExampleSet.load(held_examples_path(workdir))
    say("No Q&A file is given or held, so this uses the bundled sample. Set data.qa to use your own.")
    examples = read_examples(sample.QA)
    examples.source = sample.LABEL
    return examples
