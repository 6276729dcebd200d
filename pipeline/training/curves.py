"""Scalar curves for TensorBoard."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tenfold.console import say


class NoCurves:
    """For the ranks that do not write."""

    def add(self, step: int, scalars: dict[str, float]) -> None:
        pass

    def forget_from(self, step: int) -> None:
        pass

    def close(self) -> None:
        pass


class Curves:
    """Writes in the caller's thread. The usual writer has its own, which a full disk kills with a traceback."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self.file = (folder / f"events.out.tfevents.{time.time_ns()}").open("wb", buffering=0)
        self.writer = RecordWriter(self.file)
        self._write(file_version="brain.Event:2")
        self.forget_from(first_step)

    def forget_from(self, step: int) -> None:
        """Tells TensorBoard to drop what was logged after the state that the run goes on from."""
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        if self.file.closed:
            return
        try:
            self.writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            say(f"The TensorBoard curves stop here ({error.strerror}). Free some disk space before the next save.")
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self.file.close()
