"""Turns as OpenAI, ShareGPT and transformers spell them, brought into the one form that chat templates read."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stoker.data.chat.feedback import marks_as_bad
from stoker.data.chat.parts import MEDIA, REASONING_KEYS, TEXT_KEYS, Part, as_text, content_text, joined_text, parts_of
from stoker.data.readers import is_missing
from stoker.data.rows import check_length
from stoker.runtime.errors import InputError, did_you_mean

Message = dict[str, Any]
"""`role` and `content`, both text. An assistant's may have `tool_calls`, `reasoning_content` and a `weight` of 0."""

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human", "prompter"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot", "chatbot", "ai", *_CALL_ROLES), ASSISTANT),
    **dict.fromkeys((TOOL, "function", "observation", "ipython", "function_response", "tool_response"), TOOL),
}
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_BARE_CALL = {"name", "id", "type", "index", *_ARGUMENT_KEYS}
# The keys with which one tool or another marks a turn, each with the value that says to train on it.
_TRAINED_IF = dict.fromkeys(("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask"), True) | {
    **dict.fromkeys(("train", "training", "trainable", "label"), True),
    "masked": False,
}
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value|text|parts|tool_calls)["']\s*:)"""
    r"""\s*["'](role|from|content|value)["']""",
    re.DOTALL,
)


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

    def texts(self) -> Iterator[str]:
        """All that its turns say."""
        for message in self.messages:
            yield message["content"]
            if len(message) > 2:
                yield message.get("reasoning_content", "")
                yield from (as_text(call["function"]) for call in message.get("tool_calls", ()))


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


def row_to_json(row: Row) -> dict[str, Any]:
    return {"place": row.place, "sides": [{"messages": side.messages, "tools": side.tools} for side in sides(row)]}


def row_from_json(stored: dict[str, Any]) -> Row:
    place = stored["place"]
    return row_of([Conversation(tuple(side["messages"]), tuple(side["tools"]), place) for side in stored["sides"]])


def row_of(conversations: list[Conversation]) -> Row:
    """The row whose `sides` these are."""
    return Preference(*conversations) if len(conversations) > 1 else conversations[0]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def as_context(messages: list[Message]) -> list[Message]:
    """The same turns, with no answer among them a target."""
    return [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in messages]


def is_blank(value: Any) -> bool:
    """Whether a cell is empty, or spells a missing value such as #N/A."""
    return is_missing(value) or (not value.strip() if isinstance(value, str) else value in ([], {}))


def holds_turns(value: Any) -> bool:
    """Whether a cell holds one turn or several, and not a text or a structured answer."""
    if isinstance(value, str):
        return _TURNS_AS_TEXT.match(value) is not None
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return ("role" in first or "from" in first) and any(key in first for key in TEXT_KEYS + _CALL_KEYS)


def parse_messages(value: Any, field: str, unused: dict[str, None] | None = None) -> list[Message]:
    """The turns in a field: a list of them or, in a table's cell, that list as text. Unread keys go into `unused`."""
    items = [value] if isinstance(value, dict) and holds_turns(value) else _unquoted(value, f'"{field}"')
    if not isinstance(items, list):
        raise InputError(f'"{field}" must be a list of turns such as {{"role": "user", "content": "Hi"}}.')
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        unread = dict(item) if isinstance(item, dict) else {}
        try:
            *results, message = _parse_message(item, unread)
            if message["role"] == USER and is_missing(message["content"]) and not any(map(_is_question, messages)):
                raise InputError(f"is {message['content']!r}, a missing value. Give the question, or remove the row.")
        except InputError as error:
            raise InputError(f'turn {number} of "{field}" {error}') from error
        if unread and unused is not None:
            unused.update({f"{field}.{key}": None for key, rest in unread.items() if not is_blank(rest)})
        messages += results
        if messages and _continues(messages[-1], message):
            # ShareGPT gives each call a turn of its own, though the model generates them all before it stops.
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    link_calls(messages)
    return messages


def find_calls(messages: list[Message], tools: tuple[dict[str, Any], ...]) -> None:
    """An answer that is nothing but calls of these tools, spelt as JSON, becomes those calls."""
    names = {tool["function"]["name"] for tool in tools}
    for message in messages:
        if message["role"] == ASSISTANT and "tool_calls" not in message and message["content"].lstrip()[:1] in "[{":
            with suppress(InputError):
                calls = _parse_calls(message["content"])
                if calls and names.issuperset(call["function"]["name"] for call in calls):
                    message |= {"content": "", "tool_calls": calls}
    link_calls(messages)


def order_arguments(messages: list[Message], tools: tuple[dict[str, Any], ...]) -> None:
    """Put each call's arguments in the one order that llama.cpp lets a model use: the schema's, required first."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            called = (tool["function"] for tool in tools if tool["function"]["name"] == function["name"])
            schema = next((each.get("parameters") for each in called), None)
            function["arguments"] = _in_schema_order(function["arguments"], schema)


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
        if "input_schema" in described:  # Anthropic's name, which no chat template reads.
            described["parameters"] = described.pop("input_schema")
        schemas.append({"type": "function", "function": described})
    return tuple(schemas)


def _is_question(message: Message) -> bool:
    return message["role"] == USER


def _is_answer(message: Message) -> bool:
    if message["role"] != ASSISTANT or message.get("weight") == 0:
        return False
    return bool(message["content"].strip()) or "tool_calls" in message


def _continues(earlier: Message, message: Message) -> bool:
    only_calls = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
    return only_calls and earlier["role"] == ASSISTANT and earlier.get("weight") == message.get("weight")


def _parse_message(item: Any, unread: dict[str, Any]) -> list[Message]:
    """The turn, after any results of tools among its parts. Each key that is used is taken from `unread`, its copy."""
    spelled = _take(unread, ("role", "from"))
    if not isinstance(spelled, str):
        raise InputError(f'has no "role": {item!r:.60}. Write it as {{"role": "user", "content": "Hi"}}.')
    spelled = spelled.strip().lower()
    if spelled not in _ROLES:
        hint = did_you_mean(spelled, _ROLES) or " Use system, user, assistant or tool."
        raise InputError(f'has the role "{spelled}".{hint}')
    role = _ROLES[spelled]
    content = {"parts": parts} if (parts := unread.pop("parts", None)) else _take(unread, TEXT_KEYS)
    results = []
    if isinstance(content, list | dict) and spelled not in _CALL_ROLES:
        if role == ASSISTANT:
            _lift_marks(content, unread)
        parts = list(parts_of(content))
        results = [_parse_message(result, result)[-1] for kind, result in parts if kind == "result"]
        parts = [part for part in parts if part[0] != "result"]
        if results and not parts:
            return results
        content = joined_text(_without_other_parts(parts, unread) if role == ASSISTANT else parts)
    calls = _take(unread, _CALL_KEYS) if role == ASSISTANT and unread else None
    if spelled in _CALL_ROLES and not calls:
        calls = content
        content = None
    if calls and not isinstance(content, str) and is_missing(content):
        content = ""
    if content is None:
        raise InputError('has no "content". Give its text.')
    message = turn(role, content_text(content))
    check_length(message["content"])
    if calls and (parsed := _parse_calls(calls)):
        message["tool_calls"] = parsed
    if unread:
        message |= _other_keys(role, unread)
    if role == USER and not message["content"].strip():
        raise InputError("is empty. Give what the user says, or remove the row.")
    if is_missing(message["content"]) and _is_answer(message):
        raise InputError(f"is {content!r}, a missing value. Give the answer, or remove the row.")
    return [*results, message]


def _without_other_parts(parts: list[Part], unread: dict[str, Any]) -> list[Part]:
    """Parts that are reasoning or calls move to the turn's own keys for those."""
    for kind, held in parts:
        if kind == "reasoning":
            unread["reasoning_content"] = as_text(unread.get("reasoning_content")) + held
        elif kind == "call":
            unread["tool_calls"] = [*_calls_in(unread.get("tool_calls") or []), *_calls_in(held)]
    return [part for part in parts if part[0] == "text"]


def _lift_marks(content: Any, unread: dict[str, Any]) -> None:
    """A turn whose parts are all marked as not to be trained on is so itself."""
    parts = [part for part in content if isinstance(part, dict) and part.get("type") == "text"]
    marks = {any(marks_as_bad(*field) for field in part.items()) for part in parts}
    if len(marks) > 1:
        raise InputError("marks only some of its parts as not to be trained on. Mark the whole turn, or none of it.")
    if True in marks:
        unread["weight"] = 0


def _other_keys(role: str, unread: dict[str, Any]) -> Message:
    if media := next((key for key, value in unread.items() if MEDIA.fullmatch(key) and not is_blank(value)), None):
        raise InputError(f'has "{media}". Only text can be trained on: remove the row.')
    if role != ASSISTANT:
        for key, trained in _TRAINED_IF.items():
            if unread.get(key) == (not trained):
                del unread[key]
        names = ("name", "tool_call_id") if role == TOOL else ()
        return {key: str(value) for key in names if (value := unread.pop(key, None))}
    found: Message = {}
    if reasoning := _take(unread, REASONING_KEYS):
        found["reasoning_content"] = content_text(reasoning)
    for key, trained in _TRAINED_IF.items():
        if (mark := unread.get(key)) in (0, 1):
            del unread[key]
            found |= {} if mark == trained else {"weight": 0}
        elif mark is not None and key != "label":
            raise InputError(f'has the "{key}" {mark!r:.20}. A turn is trained on or not: give 1 or 0.')
    if any(marks_as_bad(*field) for field in unread.items()):
        found["weight"] = 0
    return found


def _take(unread: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """The first of these keys that holds something, or else one that is there but empty."""
    empty = None
    for key in keys:
        if (value := unread.pop(key, None)) not in (None, "", []):
            return value
        empty = value if empty is None else empty
    return empty


def _calls_in(value: Any) -> list[Any]:
    items = _unquoted(value, "has a call that")
    return items if isinstance(items, list) else [items]


def _parse_calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for item in _calls_in(value):
        function = item.get("function") or item if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'has a call with no "name": {item!r:.60}. Name the tool.')
        if (given := _take(dict(function), _ARGUMENT_KEYS)) is None and (others := function.keys() - _BARE_CALL):
            raise InputError(f'has a call with "{min(others)}" and no "arguments". Give them under that name.')
        arguments = _unquoted(given or {}, 'has a call whose "arguments"')
        if not isinstance(arguments, dict):
            raise InputError(f'has a call whose "arguments" is {arguments!r:.60}. Give a JSON object.')
        call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(call | ({"id": str(item["id"])} if item.get("id") else {}))
    return calls


def link_calls(messages: list[Message]) -> None:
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
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if value.startswith("[{'"):  # As pandas writes a list into a cell.
                return ast.literal_eval(value)
        raise InputError(f"{subject} is text that is not valid JSON ({error}): {value!r:.60}. Mend it.") from error


def _in_schema_order(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_in_schema_order(item, schema.get("items")) for item in value]
    if not (isinstance(value, dict) and isinstance(known := schema.get("properties"), dict)):
        return value
    required = schema["required"] if isinstance(schema.get("required"), list) else ()
    names = dict.fromkeys([*sorted(known, key=lambda name: name not in required), *value])
    return {name: _in_schema_order(value[name], known.get(name)) for name in names if name in value}


def _without_nulls(schema: Any) -> Any:
    """A file that has been through Arrow gives every schema the parameters of all the others, as nulls."""
    if not isinstance(schema, dict):
        return schema
    return {key: _without_nulls(part) for key, part in schema.items() if part is not None or key == "default"}
