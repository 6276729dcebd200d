"""Messages and progress. They go to standard error, because standard output is for generated text."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone or the log's disk full, and a run must still get to save
        if sys.stderr.isatty():
            tqdm.write(message, file=sys.stderr)
        else:
            print(message, file=sys.stderr, flush=True)


class _LoggedBar(tqdm):  # type: ignore[type-arg]
    """Whole lines for a log file, where a terminal gets one line redrawn."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n > self.initial:
            say(str(self))

    def close(self) -> None:
        if not self.disable:
            self.display()
        self.disable = True


def progress_bar(**options: Any) -> "tqdm[Any]":
    if sys.stderr.isatty():
        return tqdm(file=sys.stderr, dynamic_ncols=True, leave=False, **options)
    return _LoggedBar(file=sys.stderr, mininterval=30, miniters=1, **options)


def list_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {count:,}" for reason, count in sorted(counts.items()))
