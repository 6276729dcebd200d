"""Benchmark of dump cleaning on one core: `python -m tenfold.experiments.benchmarks.cleaning DUMP...`.

Times XML splitting, parsing and cleaning, without decompression, and counts the markup that is left in the text.
"""

import re
import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tenfold.pipeline.corpus.files import TextFile
from tenfold.pipeline.corpus.formats import open_records
from tenfold.pipeline.corpus.reader import Position, Record, read_document

LEFTOVERS = {
    "template": r"\{\{|\}\}",
    "link": r"\[\[|\]\]|\[https?://",
    "table": r"\{\||\|\}|\|\||^[|!]|\b(?:colspan|rowspan|style|class|align|bgcolor) ?=",
    "tag": r"</?[a-zA-Z][^<>\n]*>|<!--|-->",
    "entity": r"&#?\w+;",
    "emphasis": r"''",
    "heading": r"^=|==$",
    "file or category": r"\bthumb\||\dpx\||\b(?:File|Image|Category|Файл|Картинка|Категория):\S",
    "magic word": r"__[A-Z]+__",
    "empty brackets": r"(?<!\w)\([\s,;]*\)|\([,;] ",
}


def count_leftovers(text: str) -> Counter[str]:
    return +Counter({kind: len(re.findall(pattern, text, re.MULTILINE)) for kind, pattern in LEFTOVERS.items()})


def clean_blocks(blocks: list[str], path: Path) -> str:
    dump, pages = open_records(iter(blocks), path, "text")
    return "\n".join(filter(None, (read_document(Record(Position(), dump, page)).text for page in pages)))


def main(paths: list[str]) -> None:
    for path in map(Path, paths):
        with closing(TextFile(path, None, threads=1)) as file:
            blocks = list(file)
        seconds = []
        for _ in range(7):
            start = time.process_time()
            text = clean_blocks(blocks, path)
            seconds.append(time.process_time() - start)
        xml_mb, text_mb = sum(len(block.encode()) for block in blocks) / 1e6, len(text.encode()) / 1e6
        leftovers = count_leftovers(text)
        print(
            f"{path.name}: {xml_mb:.2f} MB of XML at {xml_mb / statistics.median(seconds):.1f} MB/s; "
            f"{text_mb:.2f} MB of text with {leftovers.total() / text_mb:.2f} leftovers per MB {dict(leftovers)}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
