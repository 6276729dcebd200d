"""A whole corpus as chunks of raw records, and the work that turns a chunk into documents."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tenfold.console import say
from tenfold.pipeline.corpus.files import CutShortError, TextFile
from tenfold.pipeline.corpus.formats import (
    MAX_RECORD_CHARS,
    OVERSIZE,
    Dump,
    Format,
    SkippedError,
    open_records,
    parquet_records,
)
from tenfold.pipeline.corpus.parquet import ParquetFile, is_parquet

_CHUNK_CHARS = 1 << 20
_CHUNK_RECORDS = 4096


class Position(NamedTuple):
    """The next record to read."""

    file: int = 0
    record: int = 0


class Record(NamedTuple):
    after: Position
    format: Format
    raw: str


class Document(NamedTuple):
    after: Position
    text: str = ""
    fingerprint: bytes = b""
    skipped: str = ""  # the reason, if there is no text
    broken_sentences: int = 0  # left out for a template that cannot be rendered


@dataclass
class CorpusReader:
    files: Sequence[Path]
    text_key: str = "text"
    encoding: str | None = None
    allow_truncated: bool = False
    threads: int = 1
    _open: tuple[int, TextFile | ParquetFile] | None = None  # the bytes in earlier files, and the file being read

    def bytes_done(self) -> int:
        return self._open[0] + self._open[1].bytes_done() if self._open else 0

    def chunks(self, start: Position) -> Iterator[list[Record]]:
        chunk: list[Record] = []
        size = 0
        try:
            for record in self._records(start):
                chunk.append(record)
                size += len(record.raw)
                if size >= _CHUNK_CHARS or len(chunk) >= _CHUNK_RECORDS:
                    yield chunk
                    chunk, size = [], 0
        except CutShortError:
            yield chunk  # a token limit may be reached before the break matters
            raise
        if chunk:
            yield chunk

    def _records(self, start: Position) -> Iterator[Record]:
        before = sum(path.stat().st_size for path in self.files[: start.file])
        for index in range(start.file, len(self.files)):
            path = self.files[index]
            file = ParquetFile(path) if is_parquet(path) else TextFile(path, self.encoding, self.threads)
            with closing(file):
                self._open = before, file
                try:
                    if isinstance(file, ParquetFile):
                        corpus_format, records = parquet_records(file, self.text_key)
                    else:
                        corpus_format, records = open_records(iter(file), path, self.text_key)
                    for number, raw in enumerate(records, start=1):
                        if Position(index, number) > start:
                            yield Record(Position(index, number), corpus_format, raw)
                except CutShortError:
                    if not self.allow_truncated:
                        raise
                    say(f"{path} is truncated; using the part that can be read.")
                finally:
                    self._open = None
            before += path.stat().st_size


def read_document(record: Record) -> Document:
    if record.raw == OVERSIZE:
        return Document(record.after, skipped=f"over {MAX_RECORD_CHARS:,} characters")
    try:
        text = record.format.parse(record.raw)
    except SkippedError as reason:
        return Document(record.after, skipped=str(reason))
    broken = record.format.cleaner.broken_sentences if isinstance(record.format, Dump) else 0
    if not text:
        return Document(record.after, skipped="no text", broken_sentences=broken)
    # Two pages with the same body are duplicates whatever their titles.
    body = text.partition("\n\n")[2] if isinstance(record.format, Dump) else text
    return Document(
        record.after, text, hashlib.blake2b(body.encode(), digest_size=12).digest(), broken_sentences=broken
    )
