"""Runs the matmuls for the weights' gradients. The backward pass needs no result of theirs, so they can overlap it."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tenfold.backends.triton.squares import GradientSquares

_MOST_PENDING = 4  # each pending matmul keeps its operands in memory
# There is one for each device, since BLAS keeps a workspace for every stream.
_weight_gradient_stream = functools.cache(lambda index: torch.cuda.Stream(index))


class WeightGradients:
    """The settings and the stream for weight gradients, which all the layers of a model share."""

    def __init__(self) -> None:
        self.overwrites = False  # the first micro-batch overwrites the gradients, so they need not be zeroed or read
        self.squares: GradientSquares | None = None
        self._stream: torch.cuda.Stream | None = None
        self._pending: deque[tuple[torch.cuda.Event, object]] = deque()

    @contextmanager
    def micro_batch(self, is_first: bool, on_second_stream: bool) -> Iterator[None]:
        """Set up one backward pass. A second stream helps where the other kernels are too small to fill the card."""
        self.overwrites = is_first
        self._stream = _weight_gradient_stream(torch.cuda.current_device()) if on_second_stream else None
        try:
            yield
        finally:
            self._wait(0)
            self.overwrites, self._stream = False, None

    def run(self, work: Callable[[], object], writes: Tensor | None = None) -> None:
        """Launch `work`, which must hold references to its operands, or their memory could be reused while it runs.

        `writes` is the gradient that it computes, whose squares may be summed straight after it.
        """
        if self._stream is None:
            self._launch(work, writes)
            return
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._launch(work, writes)
        self._pending.append((self._stream.record_event(), work))
        self._wait(_MOST_PENDING)

    def _launch(self, work: Callable[[], object], writes: Tensor | None) -> None:
        work()
        if self.squares and writes is not None:
            self.squares.after_writing(writes)

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            torch.cuda.current_stream().wait_event(self._pending.popleft()[0])
