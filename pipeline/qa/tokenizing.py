"""An example as tokens: the prompt, the whole answer and the end token, within the model's context."""

import zlib

import numpy as np

from tenfold.pipeline.qa.examples import Example
from tenfold.pipeline.qa.template import Template
from tenfold.pipeline.tokens.tokenizer import Tokenizer
from tenfold.pipeline.training.batches import Row


def encode_example(example: Example, tokenizer: Tokenizer, template: Template, context_length: int) -> Row | None:
    """None if the question and the answer alone are too long. Only the context is ever cut.

    The prompt is tokenised by itself, as it is at inference, so that no token straddles it and the answer.
    """
    answer = [*tokenizer.encode(template.answer_prefix + example.answers[0]), tokenizer.end_id]
    room = context_length + 1 - len(answer)  # the last token is only a target
    prompt = tokenizer.encode(template.prompt(example.question, example.context))
    if len(prompt) > room and example.context:
        offsets = tokenizer.offsets(example.context)
        keep = len(offsets)
        while len(prompt) > room:  # a cut can change the tokens at its edges, so measure again
            keep -= len(prompt) - room
            if (cropped := _crop(example, offsets, keep)) is None:
                return None
            prompt = tokenizer.encode(template.prompt(example.question, cropped))
    return Row(np.array(prompt + answer, np.int64), len(prompt)) if len(prompt) <= room else None


def _crop(example: Example, offsets: list[tuple[int, int]], keep: int) -> str | None:
    """`keep` tokens of the context that hold the answer; its beginning if the answer is not a quotation."""
    first = last = 0
    if example.answer_start >= 0:
        end = example.answer_start + len(example.answers[0])
        inside = [index for index, span in enumerate(offsets) if span[1] > example.answer_start and span[0] < end]
        first, last = (inside[0], inside[-1]) if inside else (0, 0)
    spare = keep - (last - first + 1)
    if spare < 0:
        return None
    # Near the middle but not always in it, or the model would learn where to look.
    share = 0.2 + 0.6 * zlib.crc32(example.question.encode()) / 2**32
    start = max(0, min(first - int(share * spare), len(offsets) - keep))
    return example.context[offsets[start][0] : offsets[start + keep - 1][1]].strip()
