"""Opening a Q&A file of any supported kind."""

import re
from pathlib import Path

from tenfold.console import say
from tenfold.errors import require
from tenfold.pipeline import sample
from tenfold.pipeline.corpus.files import JSONL_SUFFIXES
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.encoding import detect_encoding, is_guess, undecodable
from tenfold.pipeline.qa.examples import ExampleSet
from tenfold.pipeline.qa.json_rows import read_json
from tenfold.pipeline.qa.table import read_table

MAX_FILE_BYTES = 2**30  # the examples are held in memory
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_WRAPPING = re.compile(r"^(?:```|//|#)[^\n]*", re.MULTILINE)  # the fences and comments around pasted JSON
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[{\[\]])')


def read_examples(path: Path, data: DataConfig | None = None) -> ExampleSet:
    data = data or DataConfig()
    require(path.exists() and not path.is_dir(), f"data.qa={path} is not a file. Give a CSV, TSV, JSONL or JSON file.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 GiB. Fine-tune on a part of it.")
    content = path.read_bytes()
    require(not content.startswith(_WORKBOOKS), f"{path} is a workbook or an archive. Save the sheet as CSV (UTF-8).")
    encoding = detect_encoding(content, path, data.encoding)
    if is_guess(encoding, data.encoding):
        say(f"{path} is not UTF-8; reading it as {encoding}. Set data.encoding if that is wrong.")
    try:
        text = content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise undecodable(path, encoding, f"near byte {error.start:,}") from None
    examples = ExampleSet(path.name)
    if _JSON_START.match(unwrapped := _WRAPPING.sub("", text)) or path.suffix.lower() in JSONL_SUFFIXES:
        read_json(unwrapped, data, examples)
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
