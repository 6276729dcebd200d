"""Messages and progress. They go to standard error, because standard output is for generated text."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone or the log's disk full, and a run must still get to save
        tqdm.write(message, file=sys.stderr)


def progress_bar(**options: Any) -> "tqdm[Any]":
    # A log file gets a line every half minute, where a terminal redraws one.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(file=sys.stderr, dynamic_ncols=True, mininterval=interval, maxinterval=30, leave=False, **options)


def list_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in sorted(counts.items()))
