"""Q&A in JSON Lines, a JSON list or SQuAD's format."""

import json
from collections.abc import Iterator
from typing import Any

from tenfold.errors import UserError
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.qa.columns import choose_columns, header_score
from tenfold.pipeline.qa.examples import ExampleSet

_MALFORMED = object()


def _parse(text: str) -> Any:
    """Numbers stay as they were written, so that an answer of 1.50 keeps its zero."""
    return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda name: None, strict=False)


def _lines(text: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.strip("\ufeff \t\r\x1a,"):
            try:
                yield f"line {number}", _parse(line)
            except (ValueError, RecursionError):
                yield f"line {number}", _MALFORMED


def _rows(text: str, source: str) -> list[tuple[str, Any]]:
    try:
        whole = _parse(text)
    except (ValueError, RecursionError) as error:
        rows = list(_lines(text if "\n" in text else text.replace("\r", "\n")))
        if 2 * sum(isinstance(row, dict) for _, row in rows) < len(rows) or text.lstrip().startswith("["):
            problem = "it nests too deeply" if isinstance(error, RecursionError) else error
            raise UserError(f"{source} is not valid JSON: {problem}. Repair it, or export it again.") from None
        return rows
    if isinstance(whole, dict):
        lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        whole = lists[0] if len(lists) == 1 and not header_score(list(whole), DataConfig()) else [whole]
    return [(f"item {number}", row) for number, row in enumerate(_items(whole), start=1)]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flatten_squad(place: str, row: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(row, dict) and "paragraphs" in row:
        for paragraph in _items(row["paragraphs"]):
            yield from _flatten_squad(place, paragraph)
    elif isinstance(row, dict) and "qas" in row:
        for item in _items(row["qas"]):
            yield place, {"context": row.get("context"), **item} if isinstance(item, dict) else item
    else:
        yield place, row


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool) else value if isinstance(value, str) else ""


def _answers(value: Any) -> tuple[list[str], int]:
    """From a string, a list of them, SQuAD's list of objects, or one object of lists; and the first one's offset."""
    texts, starts = [], []
    for item in _items(value):
        texts += _items(item.get("text")) if isinstance(item, dict) else [item]
        starts += _items(item.get("answer_start")) if isinstance(item, dict) else []
    start = _text(starts[0]) if starts else ""
    return [_text(text) for text in texts], int(start) if start.isdecimal() and len(start) < 10 else 0


def read_json(text: str, data: DataConfig, examples: ExampleSet) -> None:
    rows = [item for place, row in _rows(text, examples.source) for item in _flatten_squad(place, row)]
    keys = list(dict.fromkeys(key for _, row in rows if isinstance(row, dict) for key in row))
    columns = choose_columns(keys, data, examples.source) if keys else None
    for place, row in rows:
        if columns is None or not isinstance(row, dict):
            examples.skip("malformed JSON" if row is _MALFORMED else "not an object", place)
            continue
        question, answer, context = (None if index is None else row.get(keys[index]) for index in columns)
        answers, near = _answers(answer)
        examples.add(place, _text(question), answers, "\n".join(map(_text, _items(context))), near)
