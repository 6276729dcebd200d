"""Tokens from a decoder, one at a time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tenfold.backends.decoding.sampling import Sampling, sample
from tenfold.backends.interface import Decoder
from tenfold.errors import require
from tenfold.pipeline.tokens.tokenizer import Tokenizer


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
    for (token,) in generate_rows(decoder, tokenizer, [prompt], count, sampling, generator, stop_at_end):
        assert token is not None
        yield token


def generate_rows(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
    generator: torch.Generator | None = None,
    stop_at_end: bool = True,
) -> Iterator[list[int | None]]:
    """Each row's next token, or None once it has ended. Every row goes on from its own prompt, with its own draws."""
    lengths = [len(prompt) for prompt in prompts]
    padded = torch.tensor([[*prompt, *[0] * (max(lengths) - len(prompt))] for prompt in prompts])
    logits = decoder.prefill(padded) if len(set(lengths)) == 1 else decoder.prefill(padded, torch.tensor(lengths))
    require(
        bool(logits.isfinite().all()),
        "The model's output is NaN or infinite. Try precision=bf16 or fp32, or an earlier checkpoint.",
    )
    # A captured step is queued before its token is read back, so that the device never waits for the host.
    runs_ahead, ended = getattr(decoder, "captured", False), [False] * len(prompts)
    stops = {tokenizer.end_id, *getattr(tokenizer, "stop_ids", ())}
    for produced in range(1, count + 1):
        draws = torch.rand(len(prompts), generator=generator) if sampling.temperature else None
        uniform = 0.0 if draws is None else float(draws) if len(prompts) == 1 else draws  # a number needs no copy
        # The model's vocabulary may be padded past the tokenizer's, and those ids mean nothing.
        tokens = sample(logits[:, : tokenizer.size], uniform, sampling)
        read = _queued_read(tokens)
        if runs_ahead and produced < count:
            logits = decoder.decode(tokens)
        chosen = read()
        ended = [was or (stop_at_end and token in stops) for was, token in zip(ended, chosen, strict=True)]
        if all(ended):
            return
        yield [None if has_ended else token for has_ended, token in zip(ended, chosen, strict=True)]
        if not runs_ahead and produced < count:
            logits = decoder.decode(tokens)


def _queued_read(tokens: Tensor) -> Callable[[], list[int]]:
    """On a GPU, it waits for the tokens, and not for work that is queued after them."""
    if not tokens.is_cuda:
        return tokens.tolist
    copy, copied = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> list[int]:
        copied.synchronize()
        return copy.tolist()

    return read
