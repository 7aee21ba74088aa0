"""Turns as OpenAI, ShareGPT and transformers spell them, brought into the one form that chat templates read."""

import json
from dataclasses import dataclass
from typing import Any

from stoker.runtime.errors import InputError, did_you_mean

Message = dict[str, Any]
"""`role` and `content`, both text. An assistant's may have `tool_calls`, `reasoning_content` and a `weight` of 0."""

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLES), ASSISTANT),
    **dict.fromkeys((TOOL, "function", "observation", "ipython", "function_response", "tool_response"), TOOL),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True, slots=True)
class Conversation:
    """Turns, and the schemas of the tools that the assistant may call."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    place: str = ""
    """Where it came from, for messages."""

    def answers(self) -> list[int]:
        """The positions of the assistant's turns that say something and are not marked as context only."""
        return [position for position, message in enumerate(self.messages) if _is_answer(message)]

    def before(self, position: int) -> "Conversation":
        """The conversation up to a turn, and without it."""
        return Conversation(self.messages[:position], self.tools, self.place)


@dataclass(frozen=True, slots=True)
class Preference:
    """Two conversations that begin alike. The answers in that beginning are context only."""

    chosen: Conversation
    rejected: Conversation

    @property
    def place(self) -> str:
        return self.chosen.place


Row = Conversation | Preference


def sides(row: Row) -> tuple[Conversation, ...]:
    """The conversations of a row: itself, or the chosen and the rejected one."""
    return (row.chosen, row.rejected) if isinstance(row, Preference) else (row,)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_context(messages: list[Message]) -> list[Message]:
    """The same turns, with no answer among them a target."""
    return [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in messages]


def parse_messages(value: Any, field: str) -> list[Message]:
    """The turns in a field, which holds a list of them or, in a table's cell, that list as JSON."""
    items = _unquoted(value, f'"{field}"')
    if not isinstance(items, list):
        raise InputError(f'"{field}" must be a list of turns such as {{"role": "user", "content": "Hi"}}.')
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            message = _parse_message(item)
        except InputError as error:
            raise InputError(f'turn {number} of "{field}" {error}') from error
        if messages and messages[-1]["role"] == ASSISTANT and "tool_calls" in message and not message["content"]:
            # ShareGPT gives each call a turn of its own, though the model writes them all before it stops.
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    _link_calls(messages)
    return messages


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Tool schemas in transformers' form: {"type": "function", "function": {"name": ...}}."""
    items = _unquoted(value, '"tools"') if value else []
    schemas = []
    for item in items if isinstance(items, list) else [items]:
        schema = _unquoted(item, '"tools"')
        function = schema.get("function") or schema if isinstance(schema, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'each of "tools" must be a JSON schema with a "name", not {item!r:.60}.')
        described = {key: part for key, part in _without_nulls(function).items() if key != "type"}
        schemas.append({"type": "function", "function": described})
    return tuple(schemas)


def as_text(value: Any) -> str:
    """A cell's text. A label may be a number, and a structured answer is written as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool | bytes) else str(value)
    except TypeError as error:
        raise InputError(f"{value!r:.60} is not text. Only text can be trained on.") from error


def _is_answer(message: Message) -> bool:
    if message["role"] != ASSISTANT or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message


def _parse_message(item: Any) -> Message:
    spelled = (item.get("role") or item.get("from")) if isinstance(item, dict) else None
    if not isinstance(spelled, str):
        raise InputError(f'has no "role": {item!r:.60}. Write it as {{"role": "user", "content": "Hi"}}.')
    spelled = spelled.strip().lower()
    if spelled not in _ROLES:
        hint = did_you_mean(spelled, _ROLES) or " Use system, user, assistant or tool."
        raise InputError(f'has the role "{spelled}".{hint}')
    role = _ROLES[spelled]
    content = next((item[key] for key in ("content", "value", "text") if item.get(key) is not None), None)
    calls = item.get("tool_calls") or item.get("function_call")
    if spelled in _CALL_ROLES and not calls:
        calls = content
        content = None
    if content is None and not calls:
        raise InputError('has no "content". Give its text.')
    message = turn(role, _content_text(content))
    if role == TOOL:
        message |= {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    if role != ASSISTANT:
        return message
    if calls and (parsed := _parse_calls(calls)):
        message["tool_calls"] = parsed
    if reasoning := item.get("reasoning_content") or item.get("thinking") or item.get("reasoning"):
        message["reasoning_content"] = as_text(reasoning)
    if item.get("weight") not in (None, 0, 1):
        raise InputError(f'has the "weight" {item["weight"]!r:.20}. Give 1 to train on the turn, or 0 not to.')
    if item.get("weight") == 0:
        message["weight"] = 0
    return message


def _content_text(content: Any) -> str:
    if not isinstance(content, list) or not all(isinstance(part, dict) and "type" in part for part in content):
        return as_text(content)
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            raise InputError(f"has a part of type {part['type']!r:.30}. Only text can be trained on: remove it.")
    return "".join(as_text(part.get("text")) for part in content)


def _parse_calls(value: Any) -> list[dict[str, Any]]:
    items = _unquoted(value, "has a call that")
    calls = []
    for item in items if isinstance(items, list) else [items]:
        function = item.get("function") or item if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'has a call with no "name": {item!r:.60}. Name the tool.')
        given = function.get("arguments") or function.get("parameters") or {}
        arguments = _unquoted(given, 'has a call whose "arguments"')
        if not isinstance(arguments, dict):
            raise InputError(f'has a call whose "arguments" is {arguments!r:.60}. Give a JSON object.')
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(call | ({"id": str(item["id"])} if item.get("id") else {}))
    return calls


def _link_calls(messages: list[Message]) -> None:
    """Give each call an id, and each result its call's id and name: some templates insist on them."""
    unanswered: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = list(message["tool_calls"])
            for call in unanswered:
                count += 1
                call.setdefault("id", f"call{count:05}")  # Mistral's templates want nine letters or digits.
        elif message["role"] == TOOL and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _unquoted(value: Any, subject: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} is text that is not valid JSON ({error}): {value!r:.60}. Mend it.") from error


def _without_nulls(schema: Any) -> Any:
    """Parquet gives every schema the parameters of all the others, as nulls."""
    if not isinstance(schema, dict):
        return schema
    return {key: _without_nulls(part) for key, part in schema.items() if part is not None or key == "default"}
