"""Ctrl-C and SIGTERM as a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class StopRequest:
    signal: int | None = None


class StoppedError(KeyboardInterrupt):
    """Raised once the work is saved."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


@contextmanager
def deferred_signals() -> Iterator[StopRequest]:
    """Repeats are deferred too: wrappers such as `timeout` deliver one signal twice, and a save must not be lost."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        yield request
        return

    def note(number: int, frame: FrameType | None) -> None:
        request.signal = number

    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # respect nohup
        wanted.append(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in wanted}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
