"""An example as tokens: the prompt, the whole answer and the end token, within the model's context."""

import itertools
import re
import zlib

import numpy as np

from tenfold.pipeline.qa.examples import Example
from tenfold.pipeline.qa.template import Template
from tenfold.pipeline.tokens.tokenizer import Tokenizer
from tenfold.pipeline.training.batches import Row, TurnsRow

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def encode_example(example: Example, tokenizer: Tokenizer, template: Template, context_length: int) -> Row | None:
    """None if the question and the answer alone are too long. Only the context, or a conversation's end, is cut.

    The prompt is tokenised by itself, as it is at inference, so that no token straddles it and the answer.
    """
    answer = _answer_tokens(example.answers[0], tokenizer, template)
    room = context_length + 1 - len(answer)  # the last token is only a target
    prompt = tokenizer.encode(template.prompt(example.question, example.context, example.system))
    if len(prompt) > room and example.context:
        offsets = tokenizer.offsets(example.context)
        keep = len(offsets)
        while len(prompt) > room:  # a cut can change the tokens at its edges, so measure again
            keep -= len(prompt) - room
            if (cropped := _crop(example, offsets, keep)) is None:
                return None
            prompt = tokenizer.encode(template.prompt(example.question, cropped, example.system))
    if len(prompt) > room:
        return None
    tokens, questions = prompt + answer, []
    for question, reply in example.later:
        asked, answer = (
            tokenizer.encode_after(".", "\n" + template.prompt(question)),
            _answer_tokens(reply, tokenizer, template),
        )
        if len(tokens) + len(asked) + len(answer) > context_length + 1:
            break
        questions.append((len(tokens), len(tokens) + len(asked)))
        tokens += asked + answer
    if not questions:
        return Row(np.array(tokens, np.int64), len(prompt))
    row = TurnsRow(np.array(tokens, np.int64), len(prompt))
    row.questions = questions
    return row


def _answer_tokens(answer: str, tokenizer: Tokenizer, template: Template) -> list[int]:
    return [*tokenizer.encode_after(template.question, template.answer_prefix + answer), tokenizer.end_id]


def framed(row: Row, tokenizer: Tokenizer) -> str:
    """As the model reads it, with what it learns to write in ⟦⟧."""
    edges = [0, row.first_target, *(edge for span in getattr(row, "questions", ()) for edge in span), len(row.tokens)]
    tokens, parts = row.tokens.tolist(), []
    for index, (start, end) in enumerate(itertools.pairwise(edges[:9])):
        text = "".join(tokenizer.stream(tokens[start:end], after=tokens[:start]))
        text = _UNPRINTABLE.sub("\ufffd", text if len(text) < 400 else f"{text[:200]} … {text[-200:]}")
        parts.append(f"⟦{text}⟧" if index % 2 else text)
    return "".join(parts)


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
