"""Corpus files as streams of text, whatever their compression and encoding."""

import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tenfold.console import say
from tenfold.errors import UserError, require
from tenfold.pipeline.encoding import detect_encoding, is_guess, undecodable

_BLOCK_BYTES = 1 << 20
_COMPRESSED = (".bz2", ".gz", ".xz")
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", ".text", ".md", ".xml", "", *JSONL_SUFFIXES)
_ARCHIVES = (b"PK\x03\x04", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"PAR1")


class CutShortError(UserError):
    def __init__(self, path: Path, sign: str) -> None:
        super().__init__(
            f"{path} is truncated or damaged: {sign}. Download it again, "
            "or set data.allow_truncated=true to use the part that can be read."
        )


def content_suffix(path: Path) -> str:
    """`.xml` for `enwiki.xml.bz2`, and for a numbered part such as `enwiki.xml-p1p41242.bz2`."""
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
    return inner.suffix.lower().partition("-")[0]


def list_corpus_files(corpus: Path) -> list[Path]:
    require(corpus.exists(), f"data.corpus={corpus} does not exist. Give a dump, a text or JSONL file, or a folder.")
    if not corpus.is_dir():
        return [corpus]
    files: list[Path] = []
    passed_over: list[Path] = []
    for path in sorted(corpus.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(corpus).parts):
            wanted = content_suffix(path) in _SUFFIXES and "multistream-index" not in path.name
            (files if wanted else passed_over).append(path)
    require(bool(files), f"{corpus} holds no .xml, .txt, .md or .jsonl file. Point data.corpus at a folder that does.")
    if passed_over:
        say(f"Passing over {len(passed_over):,} files of other kinds, such as {passed_over[0].name}.")
    return files


class TextFile:
    """Iterates over blocks of decoded text. Compression is told from the content, not from the name."""

    def __init__(self, path: Path, encoding: str | None, threads: int) -> None:
        self.path, self.asked_encoding = path, encoding
        self.raw = path.open("rb")
        magic = self.raw.peek(6)
        self.stream: Any = self.raw
        if magic.startswith(b"BZh") and magic[3:4].isdigit():
            import indexed_bzip2  # decompresses on all cores; one core would hold back all the others

            self.stream = indexed_bzip2.open(str(path), parallelization=threads)
        elif magic.startswith(b"\x1f\x8b"):
            self.stream = gzip.GzipFile(fileobj=self.raw)
        elif magic.startswith(b"\xfd7zXZ"):
            self.stream = lzma.LZMAFile(self.raw)  # noqa: SIM115 (closed in `close`)
        elif magic.startswith(_ARCHIVES):
            self.close()
            raise UserError(f"{path} is a zip, 7z, zstd or Parquet file. Unpack it to XML, text or JSONL first.")

    def close(self) -> None:
        self.stream.close()
        self.raw.close()

    def bytes_done(self) -> int:
        """How far into the file on disk the reading is."""
        if hasattr(self.stream, "available_block_offsets"):
            return max(self.stream.available_block_offsets(), default=0) // 8
        return self.raw.tell()

    def _read(self) -> tuple[bytes, bool]:
        """A block, and whether the data broke off. Small reads keep what came just before the break."""
        pieces = []
        try:
            for _ in range(16):
                pieces.append(self.stream.read(_BLOCK_BYTES // 16))
        except (EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
            return b"".join(pieces), True
        return b"".join(pieces), False

    def __iter__(self) -> Iterator[str]:
        block, broken = self._read()
        encoding = detect_encoding(block, self.path, self.asked_encoding) if not broken or block else "utf-8"
        if is_guess(encoding, self.asked_encoding):
            say(f"{self.path} is not UTF-8; reading it as {encoding}. Set data.encoding if that is wrong.")
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
        done = 0
        while block:
            try:
                yield decoder.decode(block)
            except UnicodeDecodeError as error:
                raise undecodable(self.path, encoding, f"near byte {done + error.start:,}") from None
            done += len(block)
            block, broken = (b"", True) if broken else self._read()
        if broken:
            raise CutShortError(self.path, "its compressed data breaks off")
        try:
            yield decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            raise CutShortError(self.path, "it ends in the middle of a character") from None
