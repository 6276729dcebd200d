"""Conversations in OpenAI's form and ShareGPT's."""

import unicodedata
from typing import Any

from tenfold.pipeline.qa.columns import _plain
from tenfold.pipeline.qa.examples import ExampleSet
from tenfold.pipeline.qa.values import items, scalar, unstringed

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
}


def messages_in(value: Any) -> list[dict[str, Any]]:
    """Empty if it holds none."""
    value = unstringed(value)
    is_messages = isinstance(value, list) and all(isinstance(m, dict) and ("role" in m or "from" in m) for m in value)
    return value if is_messages else []


def _text_part(part: dict[str, Any]) -> Any:
    return part.get("text", part.get("value") if part.get("type") == "text" else None)


def _role(message: dict[str, Any]) -> str | None:
    return _ROLES.get(_plain(unicodedata.normalize("NFKC", scalar(message.get("role", message.get("from"))))))


def _text(message: dict[str, Any]) -> str | None:
    """None unless it is text alone."""
    parts = items(message.get("content", message.get("value", message.get("text"))))
    texts = [_text_part(part) if isinstance(part, dict) else scalar(part) for part in parts]
    is_plain = not (message.get("tool_calls") or message.get("function_call"))
    return "\n".join(map(str, texts)) if is_plain and None not in texts else None


def add_messages(examples: ExampleSet, place: str, messages: list[dict[str, Any]], system: str) -> None:
    """One side's messages in a row are one turn. A last question with no answer teaches nothing, and is left out."""
    turns: list[list[str]] = []
    for message in messages:
        role, text = _role(message), _text(message)
        if role is None or text is None:
            return examples.skip("tool calls, pictures or an unknown role", place)
        if role == "assistant" and scalar(message.get("weight", message.get("loss_weight"))) in ("0", "0.0"):
            return examples.skip("a turn with weight 0", place)
        if role == "system" and not turns:
            system = f"{system}\n\n{text}"
        elif role == "assistant" and not turns:
            return examples.skip("it starts with an answer", place)
        elif turns and (role == "assistant") == (len(turns) % 2 == 0):
            turns[-1].append(text)
        else:
            turns.append([text])
    joined = ["\n\n".join(turn) for turn in turns]
    return examples.add_conversation(place, system, list(zip(joined[::2], joined[1::2], strict=False)))
