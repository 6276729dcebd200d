"""The corpus formats. Each is split cheaply into records in one process, and parsed in many."""

import csv
import functools
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol
from xml.etree import ElementTree
from xml.sax.saxutils import unescape

from tenfold.errors import UserError, require
from tenfold.pipeline.corpus.files import JSONL_SUFFIXES, CutShortError, content_suffix
from tenfold.pipeline.corpus.nesting import MAX_DEPTH, TooDeepError
from tenfold.pipeline.corpus.parquet import ParquetFile
from tenfold.pipeline.corpus.wikitext import Cleaner

MAX_RECORD_CHARS = 8_000_000  # Wikipedia itself allows a page 2 MB
OVERSIZE = "\0"  # stands in for a record past the limit, which is never held in memory

TABLE_SUFFIXES = (".csv", ".tsv")

_PASSAGE_CHARS, _MARKED_PASSAGE_CHARS = 4_000, 1_000_000  # the least, in a file without and with end marks
_END_MARK = "<|endoftext|>"
_SURROGATE = re.compile("[\ud800-\udfff]")


class SkippedError(Exception):
    """The record holds no document. The message is the reason, under which it is counted."""


class Format(Protocol):
    def parse(self, record: str) -> str:
        """The record's clean text. Raises SkippedError."""


def split_at(blocks: Iterable[str], end: str) -> Iterator[str]:
    """What stands before each `end`, and last what follows the final one."""
    pending, oversize = "", False
    for block in blocks:
        *records, pending = (pending + block).split(end)
        for record in records:
            yield OVERSIZE if oversize or len(record) > MAX_RECORD_CHARS else record
            oversize = False
        if len(pending) > MAX_RECORD_CHARS:
            pending, oversize = pending[-len(end) :], True
    yield OVERSIZE if oversize else pending


@dataclass(frozen=True)
class Dump:
    namespaces: tuple[tuple[int, str], ...]

    @functools.cached_property
    def cleaner(self) -> Cleaner:
        return Cleaner(name for key, name in self.namespaces if key in (-2, 6, 14))

    def parse(self, record: str) -> str:
        try:
            # From <page> on, so no document type and no entity definition ever reaches the parser.
            page = ElementTree.fromstring(record[record.index("<page") :] + "</page>")
        except (ValueError, ElementTree.ParseError):
            raise SkippedError("malformed XML") from None
        title, namespace = page.findtext("title", "").strip(), page.findtext("ns")
        if namespace is None:  # before export version 0.6, only the title tells
            prefixes = [name for _, name in self.namespaces] or _ENGLISH_NAMESPACES
            namespace = "other" if ":" in title and title.partition(":")[0] in prefixes else "0"
        if namespace.strip() != "0":
            raise SkippedError("other namespace")
        revisions = page.findall("revision")
        wikitext = revisions[-1].findtext("text", "") if revisions else ""
        if page.find("redirect") is not None or _is_redirect(wikitext):
            raise SkippedError("redirect")
        try:
            body = self.cleaner.clean(wikitext)
        except TooDeepError:
            raise SkippedError(f"markup nested over {MAX_DEPTH} deep") from None
        return f"{title}\n\n{body}" if body else ""


def _is_redirect(wikitext: str) -> bool:
    """For exports with no <redirect> element. Other languages' words are told from a list item by their capitals."""
    match = _REDIRECT.match(wikitext)
    return match is not None and (match[1].lower() == "redirect" or match[1] == match[1].upper())


_REDIRECT = re.compile(r"\s*+# ?([^\W\d]{2,30}+)[\s:]*+\[\[")
_NAMESPACE = re.compile(r"<namespace\s[^<>]*?key=[\"'](-?\d{1,9})[\"'][^<>]*(?<!/)>([^<]+)<")
_ENGLISH_NAMESPACES = [
    "Talk",
    *(
        name + talk
        for name in ("User", "Wikipedia", "File", "Image", "MediaWiki", "Template", "Help", "Category", "Portal")
        for talk in ("", " talk")
    ),
]


def _pages(blocks: Iterable[str], path: Path) -> Iterator[str]:
    tail = ""

    def watched() -> Iterator[str]:
        nonlocal tail
        for block in blocks:
            tail = (tail + block[-4096:])[-4096:]
            yield block

    records = split_at(watched(), "</page>")
    # Each record is held back one turn, because the last is only what follows the final page.
    record = next(records)
    try:
        for following in records:
            yield record
            record = following
    except CutShortError:
        yield record
        raise
    if "</mediawiki>" not in tail or "<page>" in record:
        raise CutShortError(path, "it ends before </mediawiki>")


@dataclass(frozen=True)
class JsonLines:
    key: str

    def parse(self, record: str) -> str:
        try:
            row = json.loads(record)
        except (ValueError, RecursionError):
            raise SkippedError("malformed JSON") from None
        text = row.get(self.key) if isinstance(row, dict) else row
        if not isinstance(text, str):
            raise SkippedError(f"no text under '{self.key}'")
        return _SURROGATE.sub("\ufffd", text).strip()


def _text_key(lines: list[str], asked: str, path: Path) -> str:
    """Checked on the first rows, so that a wrong key costs a second and not a pass over the corpus."""
    if lines[0].strip() == "{":
        raise UserError(
            f"{path} is one JSON object, not JSON Lines. Write one on each line (jq -c '.data[]' does that)."
        )
    keys: dict[str, object] = {}
    for line in lines:
        with suppress(ValueError, TypeError, RecursionError):
            keys |= json.loads(line)
    return _among(list(keys), asked, path) if keys else asked


def _among(keys: list[str], asked: str, path: Path) -> str:
    matches = [key for key in keys if key == asked] or [key for key in keys if key.strip().lower() == asked.lower()]
    listed = ", ".join(key[:40] for key in keys[:20])
    require(bool(matches), f"{path} has no '{asked}' field. Set data.text_key to one of: {listed}.")
    return matches[0]


def _array_items(blocks: Iterable[str], path: Path) -> Iterator[str]:
    """A JSON array's items, as lines."""
    import ijson

    items, waiting = ijson.sendable_list(), 0
    parser = ijson.items_coro(items, "item", use_float=True, multiple_values=True)
    try:
        for block in filter(None, blocks):
            parser.send(block.encode())
            waiting = 0 if items else waiting + len(block)
            require(
                waiting <= MAX_RECORD_CHARS, f"{path} has an item of over {MAX_RECORD_CHARS:,} characters. Split it."
            )
            yield from map(json.dumps, items)
            items.clear()
        parser.close()
    except (ijson.JSONError, RecursionError, UnicodeError):
        yield from map(json.dumps, items)
        raise CutShortError(path, "its JSON array breaks off") from None


def text_lines(blocks: Iterable[str]) -> Iterator[str]:
    """For csv, whose own limit on a cell then also covers a line that is never held whole."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    pending = ""
    for block in blocks:
        *lines, pending = (pending + block).split("\n")
        yield from (f"{line}\n" for line in lines)
        if len(pending) > MAX_RECORD_CHARS:
            raise csv.Error
    yield pending


def table_header(head: str) -> tuple[str, list[str]]:
    """The separator that gives the first line the most cells, and those."""
    line = head.lstrip("\n")[:65_536].partition("\n")[0].replace("\0", "")
    options = ((separator, next(csv.reader([line], delimiter=separator))) for separator in ",\t;|")
    return max(options, key=lambda option: len(option[1]))


def _cells(blocks: Iterable[str], head: str, path: Path, text_key: str) -> Iterator[str]:
    separator, header = table_header(head)
    column = header.index(_among(header, text_key, path))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL
    if content_suffix(path) == ".tsv":  # which is often written with no quoting
        try:
            list(csv.reader(head.split("\n")[:-1], delimiter=separator, strict=True))
        except csv.Error as error:
            quoting = quoting if "end of data" in str(error) and len(head) > 2**19 else csv.QUOTE_NONE
    rows = csv.reader(text_lines(blocks), delimiter=separator, quoting=quoting, strict=True)
    try:
        for row in itertools.islice(filter(None, rows), 1, None):
            require(
                len(header) == 1 or not any(row[len(header) :]),
                f"{path}, line {rows.line_num}: more cells than the header. Put the text in quotes.",
            )
            yield separator.join(row) if len(header) == 1 else "".join(row[column : column + 1])
    except csv.Error:
        raise UserError(
            f"{path}, near line {rows.line_num:,}: a quote is out of place, or a cell is over {MAX_RECORD_CHARS:,} "
            'characters. Inside a quoted cell, write " as "".'
        ) from None


def parquet_records(file: ParquetFile, text_key: str) -> tuple[Format, Iterator[str]]:
    key = _among(file.columns, text_key, file.path)
    texts = (row[key] if isinstance(row[key], str) else "" for row in file.rows([key]))
    return PlainText(), (OVERSIZE if len(text) > MAX_RECORD_CHARS else text for text in texts)


@dataclass(frozen=True)
class Extracted:
    """wikiextractor's <doc> elements, each with its title on the first line."""

    def parse(self, record: str) -> str:
        text = unescape(record.strip().partition("\n")[2], {"&quot;": '"'}).strip()
        return text if "\n" in text else ""


@dataclass(frozen=True)
class PlainText:
    def parse(self, record: str) -> str:
        return record.strip()


def _passages(blocks: Iterable[str], least: int) -> Iterator[str]:
    """Cut at each end mark. Between those: at a blank line if one comes soon enough, else at a line or a space."""
    pending = ""
    for block in blocks:
        *ended, pending = (pending + block).split(_END_MARK)
        for text in ended:
            rest = yield from _cut(text, least)
            yield from [rest] if rest.strip() else []
        pending = yield from _cut(pending, least, spare=len(_END_MARK))
    if (pending := (yield from _cut(pending, least))).strip():
        yield pending


def _cut(text: str, least: int, spare: int = 0) -> Generator[str, None, str]:
    """Returns the rest. The last `spare` characters may be the start of an end mark."""
    start = 0
    while len(text) - start > least:
        earliest, latest = start + least, start + 4 * least
        end = text.find("\n\n", earliest, latest)
        if end < 0 and len(text) < latest + spare:
            break
        for separator in ("\n", " "):
            end = end if end >= 0 else text.rfind(separator, earliest, latest)
        end = end if end >= 0 else latest
        yield text[start:end]
        start = end
    return text[start:]


def open_records(blocks: Iterator[str], path: Path, text_key: str) -> tuple[Format, Iterator[str]]:
    """Tell the format from the first block, and split the whole stream into its records."""
    head = next(blocks, "")
    blocks, start = itertools.chain([head], blocks), head[:4096].lstrip()
    if start.startswith("<") and "<mediawiki" in start:
        namespaces = _NAMESPACE.findall(head.partition("<page>")[0])
        return Dump(tuple((int(key), name.strip()) for key, name in namespaces)), _pages(blocks, path)
    require(
        content_suffix(path) != ".xml",
        f"{path} is not a MediaWiki dump: it has no <mediawiki> element. Use a pages-articles dump, text or JSONL.",
    )
    if start.startswith("<doc id="):
        return Extracted(), (record for record in split_at(blocks, "\n</doc>") if record.strip())
    if content_suffix(path) in TABLE_SUFFIXES:
        return PlainText(), _cells(blocks, head, path, text_key)
    is_json = content_suffix(path) in JSONL_SUFFIXES
    if re.match(r"\[" if is_json else r'\[\s*\{\s*"[^"\n]*"\s*:', start):
        items = _array_items(blocks, path)
        first = list(itertools.islice(items, 1))
        return JsonLines(_text_key(first or [""], text_key, path)), itertools.chain(first, items)
    if is_json or re.match(r'\{\s*"[^"\n]*"\s*:', start):
        key = _text_key(head.lstrip().split("\n", 20)[:20], text_key, path)
        return JsonLines(key), (line for line in split_at(blocks, "\n") if line.strip())
    return PlainText(), _passages(blocks, _MARKED_PASSAGE_CHARS if _END_MARK in head else _PASSAGE_CHARS)
