"""The three corpus formats. Each is split cheaply into records in one process, and parsed in many."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

from tenfold.errors import UserError, require
from tenfold.pipeline.corpus.files import JSONL_SUFFIXES, CutShortError, content_suffix
from tenfold.pipeline.corpus.nesting import MAX_DEPTH, TooDeepError
from tenfold.pipeline.corpus.wikitext import Cleaner

MAX_RECORD_CHARS = 8_000_000  # Wikipedia itself allows a page 2 MB
OVERSIZE = "\0"  # stands in for a record past the limit, which is never held in memory

_TEXT_DOCUMENT_CHARS = 4_000
_TEXT_LINES_CHARS = 16_000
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
    if lines[0].strip() == "{" or lines[0].startswith("["):
        raise UserError(f"{path} is JSON, not JSON Lines. Write one object on each line (jq -c '.[]' does that).")
    keys: dict[str, object] = {}
    for line in lines:
        with suppress(ValueError, TypeError, RecursionError):
            keys |= json.loads(line)
    if not keys or asked in keys:
        return asked
    matches = [key for key in keys if key.strip().lower() == asked.lower()]
    require(bool(matches), f"{path} has no '{asked}' field. Set data.text_key to one of: {', '.join(list(keys)[:20])}.")
    return matches[0]


@dataclass(frozen=True)
class PlainText:
    def parse(self, record: str) -> str:
        return record.strip()


def _passages(blocks: Iterable[str]) -> Iterator[str]:
    """A text file has no documents, so cut it: at a blank line if one comes soon enough, else at a line or a space."""
    pending = ""
    for block in blocks:
        pending, start = pending + block, 0
        while len(pending) - start > _TEXT_DOCUMENT_CHARS:
            earliest, latest = start + _TEXT_DOCUMENT_CHARS, start + _TEXT_LINES_CHARS
            end = pending.find("\n\n", earliest, latest)
            if end < 0 and len(pending) < latest:
                break
            for separator in ("\n", " "):
                end = end if end >= 0 else pending.rfind(separator, earliest, latest)
            end = end if end >= 0 else latest
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending.strip():
        yield pending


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
    if content_suffix(path) in JSONL_SUFFIXES or re.match(r'\{\s*"[^"\n]*"\s*:', start):
        key = _text_key(head.lstrip().split("\n", 20)[:20], text_key, path)
        return JsonLines(key), (line for line in split_at(blocks, "\n") if line.strip())
    return PlainText(), _passages(blocks)
