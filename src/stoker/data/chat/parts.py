"""A turn's content in parts, as OpenAI, Anthropic, Gemini and Bedrock write it: text, reasoning, calls and results."""

import json
import re
from collections.abc import Iterator
from typing import Any

from stoker.runtime.errors import InputError

TEXT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MEDIA = re.compile(r"(image|img|audio|video|picture|photo)s?(_(url|path|file|filename)s?)?|(inline|file)_?[dD]ata")
"""The names of fields that hold what is not text."""

_AROUND_PARTS = {"parts", "role", "content_type"}
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(REASONING_KEYS, "reasoning"),
    **dict.fromkeys(("tool_call", "function_call", "functionCall", "tool_use", "toolUse"), "call"),
    **dict.fromkeys(("tool_result", "toolResult", "function_response", "functionResponse"), "result"),
}

Part = tuple[str, Any]
"""A part's kind, and what it holds. The kinds are "text", "reasoning", "call" and "result"."""


def parts_of(content: Any) -> Iterator[Part]:
    """A structured answer is one text, in JSON."""
    if isinstance(content, dict) and isinstance(content.get("parts"), list) and content.keys() <= _AROUND_PARTS:
        for item in content["parts"]:
            yield from parts_of([item] if isinstance(item, dict) else item)
        return
    is_one_part = isinstance(content, dict) and content.get("type") == "text" and "text" in content
    items = [content] if is_one_part else content
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        parts = [{key: value for key, value in item.items() if value is not None} for item in items]
        if all("type" in part for part in parts) or any(map(_is_untyped_part, parts)):
            yield from map(_part, parts)
            return
    yield "text", as_text(content)


def content_text(content: Any) -> str:
    """The text of something that can hold only text."""
    return content if isinstance(content, str) else joined_text(list(parts_of(content)))


def joined_text(parts: list[Part]) -> str:
    if other := next((kind for kind, _ in parts if kind != "text"), None):
        raise InputError(f'has a part of the kind "{other}", where only text can stand. Remove it.')
    return "".join(text for _, text in parts)


def as_text(value: Any) -> str:
    """A cell's text. A label may be a number, and a structured answer is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool | bytes) else str(value)
    except TypeError as error:
        raise InputError(f"{value!r:.60} is not text. Only text can be trained on.") from error


def _is_untyped_part(part: dict[str, Any]) -> bool:
    keys = part.keys() - {"thought", "thoughtSignature"}
    is_text = keys in ({"text"}, {"value"}) and isinstance(part[min(keys)], str)
    return is_text or any(MEDIA.fullmatch(key) or _KINDS.get(key) in ("call", "result") for key in keys)


def _part(part: dict[str, Any]) -> Part:
    """A part with no type is told by the key that holds it."""
    name = str(part.get("type") or next((key for key in part if key in _KINDS), "text"))
    kind = "reasoning" if part.get("thought") is True else _KINDS.get(name)
    held = next((part[key] for key in (name, *TEXT_KEYS) if key in part), None)
    if kind == "call":
        return kind, held or part
    if kind == "result":
        return kind, _result(part.get(name, part))
    if kind is None or held is None:
        what = f"{part!r:.60}" if kind else f"of type {name!r:.30}"
        raise InputError(f"has a part {what}. Only text can be trained on: remove it.")
    return kind, as_text(held.get("value", held) if isinstance(held, dict) else held)


def _result(result: Any) -> dict[str, Any]:
    """As the turn of a tool."""
    if not isinstance(result, dict):
        return {"role": "tool", "content": result}
    return {
        "role": "tool",
        "content": next((result[key] for key in ("response", *TEXT_KEYS) if key in result), ""),
        "tool_call_id": result.get("tool_use_id") or result.get("toolUseId") or result.get("id"),
        "name": result.get("name"),
    }
