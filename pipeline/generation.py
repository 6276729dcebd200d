"""Tokens from a decoder, one at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tenfold.backends.interface import Decoder
from tenfold.backends.sampling import Sampling, sample
from tenfold.errors import require
from tenfold.pipeline.tokenizer import Tokenizer


def generate(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    generator: torch.Generator | None = None,
    stop_at_end: bool = True,
) -> Iterator[int]:
    """At most `count` tokens. The last is never fed back, so `len(prompt) + count - 1` must fit the context."""
    logits = decoder.prefill(torch.tensor([list(prompt)]))
    require(
        bool(logits.isfinite().all()),
        "The model's output is NaN or infinite. Try precision=bf16 or fp32, or an earlier checkpoint.",
    )
    # A captured step is queued before its token is read back, so that the device never waits for the host.
    runs_ahead = getattr(decoder, "captured", False)
    for produced in range(1, count + 1):
        uniform = float(torch.rand((), generator=generator)) if sampling.temperature else 0.0
        # The model's vocabulary may be padded past the tokenizer's, and those ids mean nothing.
        token = sample(logits[:, : tokenizer.size], uniform, sampling)
        read = _queued_read(token)
        if runs_ahead and produced < count:
            logits = decoder.decode(token)
        if (chosen := read()) == tokenizer.end_id and stop_at_end:
            return
        yield chosen
        if not runs_ahead and produced < count:
            logits = decoder.decode(token)


def _queued_read(token: Tensor) -> Callable[[], int]:
    """On a GPU, it waits for the token, and not for work that is queued after it."""
    if not token.is_cuda:
        return lambda: int(token)
    copy, copied = token.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> int:
        copied.synchronize()
        return int(copy)

    return read
