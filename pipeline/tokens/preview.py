"""What the model will read, shown before days are spent on it."""

import numpy as np

from tenfold.pipeline.tokens.shards import TokenSet

_SHOWN_TOKENS, _SHOWN_CHARS, _WINDOWS, _WINDOW = 120, 240, 64, 4096


def preview(tokens: TokenSet) -> str:
    stream, tokenizer = tokens.stream("train"), tokens.tokenizer
    first = stream.read(0, _SHOWN_TOKENS).tolist()
    text = tokenizer.decode(first[: [*first, tokenizer.end_id].index(tokenizer.end_id)])
    starts = range(0, len(stream), max(_WINDOW, len(stream) // _WINDOWS))
    sample = np.concatenate([stream.read(start, _WINDOW) for start in starts])
    share = float(np.mean(sample == tokenizer.unknown_id)) if tokenizer.unknown_id is not None else 0.0
    return f"The first document starts: {text[:_SHOWN_CHARS]!r}\nUnknown tokens: {share:.1%}."
