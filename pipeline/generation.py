"""Tokens from a decoder, one at a time."""

from collections.abc import Iterator, Sequence

import torch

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
    for produced in range(1, count + 1):
        uniform = float(torch.rand((), generator=generator)) if sampling.temperature else 0.0
        # The model's vocabulary may be padded past the tokenizer's, and those ids mean nothing.
        token = sample(logits[:, : tokenizer.size], uniform, sampling)
        chosen = int(token)
        if stop_at_end and chosen == tokenizer.end_id:
            return
        yield chosen
        if produced < count:
            logits = decoder.decode(token)
