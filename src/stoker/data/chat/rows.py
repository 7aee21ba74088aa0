"""The rows that people have: messages, ShareGPT, Alpaca, prompt and completion, tables, and pairs of any of them."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.data.chat.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Conversation,
    Message,
    Preference,
    Row,
    as_context,
    as_text,
    parse_messages,
    parse_tools,
    turn,
)
from stoker.data.readers import Record, check_characters
from stoker.runtime.errors import InputError, did_you_mean, naming

TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "request")
_INPUTS = ("input", "inputs")
PROMPTS = _QUESTIONS + _INPUTS
RESPONSES = ("completion", "response", "answer", "output", "assistant", "reply", "solution", "target", "targets")
# These say less, so they count only where no other column could be meant.
_TEXTS = ("text", "sentence", "utterance", "message", "source", "content")
_LABELS = ("label_text", "category", "intent", "label", "class", "sentiment", "summary", "translation")
_MATERIAL = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_SIDES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_IDENTIFIERS = re.compile(r"(id|idx|index|unnamed: ?\d+)?")
_MOST_UNKNOWN_ROWS = 100
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")

COLUMNS = (*TURNS, *PROMPTS, *RESPONSES, *_TEXTS, *_LABELS, *_SYSTEMS, *(name for pair in _SIDES for name in pair))
"""Every name that is looked for. It tells the readers which row of a table is its header."""


@dataclass(frozen=True)
class Columns:
    """The columns that hold the prompt and the answer, where their names do not tell."""

    prompt: str | None = None
    response: str | None = None
    required: bool = True
    """False for names that a model remembers from training, which another file need not use."""


@dataclass(frozen=True)
class _Layout:
    """The keys of a record that hold each part."""

    turns: str | None = None
    prompt: str | None = None
    material: str | None = None
    """Alpaca's `input`: what the instruction is about."""
    response: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None

    def describe(self) -> str:
        prompt = " and ".join(f'"{key}"' for key in (self.turns, self.prompt, self.material) if key is not None)
        if self.chosen:
            return f'Pairs: "{self.chosen}" is preferred to "{self.rejected}"' + (
                f", after {prompt}." if prompt else "."
            )
        if self.turns is not None or self.response is None:
            return f"Conversations: {prompt}."
        return f'Prompts: {prompt}. Answers: "{self.response}".'


class RowParser:
    """Turns records into rows. Which field holds what is worked out once for each set of field names."""

    def __init__(self, columns: Columns, *, answers_needed: bool = True) -> None:
        self._columns = columns
        self._answers_needed = answers_needed
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._tools: dict[str, tuple[dict[str, Any], ...]] = {}
        self._systems: dict[str, Message] = {}
        self._first: Row | None = None

    def rows(self, records: Iterable[Record], bad_row: Callable[[InputError], None]) -> Iterator[Row]:
        """The rows that can be used. If none of the first can, the file is at fault, and skipping would not help."""
        held: list[InputError] = []
        for record in records:
            try:
                yield self.row(record)
            except InputError as error:
                held.append(error)
            if self._layouts:
                while held:
                    bad_row(held.pop(0))
            elif len(held) == _MOST_UNKNOWN_ROWS:
                break
        if held:
            raise held[0]

    def row(self, record: Record) -> Row:
        with naming(record.place):
            layout = self._layout(tuple(record.fields))
        check_characters(record, [record.fields[key] for key in vars(layout).values() if key is not None])
        with naming(record.place):
            row = self._parse(record, layout)
            self._check_kind(row)
        return row

    def describe(self) -> list[str]:
        """Which fields were read as what."""
        return list(dict.fromkeys(layout.describe() for layout in self._layouts.values()))[:3]

    def _layout(self, keys: tuple[str, ...]) -> _Layout:
        if keys not in self._layouts:
            self._layouts[keys] = _find_layout(keys, self._columns, self._answers_needed, is_first=not self._layouts)
        return self._layouts[keys]

    def _check_kind(self, row: Row) -> None:
        self._first = self._first or row
        if self._answers_needed and type(row) is not type(self._first):
            here = "is a pair" if isinstance(row, Preference) else "is no pair"
            raise InputError(
                f"this row {here} of a chosen and a rejected answer, unlike {self._first.place}. "
                "Keep pairs and conversations in separate runs."
            )

    def _parse(self, record: Record, layout: _Layout) -> Row:
        def field(key: str | None) -> Any:
            return None if key is None else record.fields[key]

        request = field(layout.prompt) if isinstance(field(layout.prompt), dict) else {}  # OpenAI's pairs.
        tools = self._shared_tools(field(layout.tools) or request.get("tools"))
        earlier = _history(field(layout.history))
        if layout.turns is not None:
            earlier += parse_messages(field(layout.turns), layout.turns)
        if layout.prompt is not None:
            earlier += _prompt_turns(field(layout.prompt), field(layout.material), layout.prompt)

        def conversation(messages: list[Message]) -> Conversation:
            return Conversation(self._with_system(messages, as_text(field(layout.system))), tools, record.place)

        if layout.chosen is not None and layout.rejected is not None:
            both = [_answer_turns(field(key), key, transcript=not earlier) for key in (layout.chosen, layout.rejected)]
            return Preference(*map(conversation, _pair(earlier, *both)))
        if layout.response is None or (layout.turns is not None and _ends_in_answer(earlier)):
            return conversation(earlier)
        if _is_turns(field(layout.prompt)) or layout.turns is not None:
            earlier = as_context(earlier)
        answer = _answer_turns(field(layout.response), layout.response)
        # Without this, a row whose answer is missing would be trained and scored on its history.
        return conversation((earlier if Conversation(tuple(answer)).answers() else as_context(earlier)) + answer)

    def _shared_tools(self, value: Any) -> tuple[dict[str, Any], ...]:
        """Rows repeat their schemas and their system turn, and one copy of each is kept."""
        if not value:
            return ()
        key = repr(value)
        if key not in self._tools:
            self._tools[key] = parse_tools(value)
        return self._tools[key]

    def _with_system(self, messages: list[Message], system: str) -> tuple[Message, ...]:
        if messages and messages[0]["role"] == SYSTEM:
            return (self._systems.setdefault(messages[0]["content"], messages[0]), *messages[1:])
        if system.strip():
            return (self._systems.setdefault(system, turn(SYSTEM, system)), *messages)
        return tuple(messages)


def holds_conversations(record: Record) -> bool:
    """Whether a record's field names alone say that it is a conversation or a pair, and not a text."""
    names = {_plain(key) for key in record.fields}
    has_turns = any(_plain(key) in TURNS and _is_turns(value) for key, value in record.fields.items())
    is_exchange = "text" not in names and not names.isdisjoint(PROMPTS) and not names.isdisjoint(RESPONSES + _LABELS)
    return has_turns or any(names.issuperset(pair) for pair in _SIDES) or is_exchange


def _plain(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


class _Keys:
    """The keys of a record, each of which can be taken for one part."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._keys = keys
        self.unused = {_plain(key): key for key in keys if not _IDENTIFIERS.fullmatch(_plain(key))}

    def take(self, names: Iterable[str]) -> str | None:
        return next((self.unused.pop(name) for name in names if name in self.unused), None)

    def take_only(self, names: Iterable[str], flag: str) -> str | None:
        found = [name for name in names if name in self.unused]
        if len(found) > 1:
            choices = _listed(tuple(self.unused[name] for name in found))
            raise InputError(f"each of the fields {choices} may be the one to use. Name it with {flag}.")
        return self.take(found)

    def take_by_last_word(self, words: Container[str]) -> str | None:
        """The key that ends in one of `words`, as "Quiz Question" does, if there is only one."""
        found = [name for name in self.unused if name.rpartition("_")[2] in words]
        return self.take(found) if len(found) == 1 else None

    def take_named(self, name: str | None, flag: str, required: bool) -> str | None:
        if name is None:
            return None
        self.unused.pop(_plain(name), None)
        key = next((key for key in self._keys if _plain(key) == _plain(name)), None)
        if key is None and required:
            hint = did_you_mean(name, self._keys)
            raise InputError(f'{flag} "{name}" is not among the fields {_listed(self._keys)}.{hint}')
        return key


def _find_layout(names: tuple[str, ...], columns: Columns, answers_needed: bool, *, is_first: bool) -> _Layout:
    keys = _Keys(names)
    prompt = keys.take_named(columns.prompt, "--prompt-field", columns.required)
    response = keys.take_named(columns.response, "--response-field", columns.required)
    shared = {"system": keys.take(_SYSTEMS), "tools": keys.take(_TOOLS), "history": keys.take(["history"])}
    turns = material = None
    if prompt is None and (turns := keys.take(TURNS)) is None:
        prompt = keys.take_only(_QUESTIONS, "--prompt-field") or keys.take(_INPUTS)
        material = prompt and keys.take(_MATERIAL)
    for chosen, rejected in _SIDES:
        if response is None and {chosen, rejected} <= keys.unused.keys():
            return _Layout(turns, prompt, material, None, keys.take([chosen]), keys.take([rejected]), **shared)
    if not answers_needed and (turns or (prompt := prompt or keys.take(_TEXTS) or keys.take_by_last_word(PROMPTS))):
        return _Layout(turns, prompt, material, **shared)
    if turns is not None:
        return _Layout(turns, response=response or keys.take(RESPONSES), **shared)
    response = response or keys.take_only(RESPONSES, "--response-field")
    if "label_text" in keys.unused:
        keys.take(["label"])  # The same label as a number.
    if response is None and len(keys.unused) == (1 if prompt else 2):
        response = keys.take(_LABELS)
    if is_first and len(keys.unused) == 1 and (prompt or response):
        prompt = prompt or keys.unused.popitem()[1]
        response = response or keys.unused.popitem()[1]
    if response is not None:
        prompt = prompt or keys.take_only(_TEXTS, "--prompt-field")
    if is_first:
        prompt = prompt or keys.take_by_last_word(PROMPTS)
        response = response or keys.take_by_last_word(RESPONSES)
    if prompt is None or response is None:
        raise InputError(_no_layout(names, prompt, response, answers_needed))
    return _Layout(None, prompt, material, response, **shared)


def _no_layout(keys: tuple[str, ...], prompt: str | None, response: str | None, answers_needed: bool) -> str:
    names = {_plain(key) for key in keys}
    if not answers_needed:
        return f'the row has no "prompt" or "messages", only {_listed(keys)}. Add one.'
    if names == {"text"}:
        return (
            "the row is plain text, with no prompt and answer. Give rows of messages, or a table with two columns; "
            "`stoker pretrain --pretrained-model` trains a model further on text."
        )
    missing = {"--prompt-field": prompt, "--response-field": response}
    flags = " and ".join(flag for flag, key in missing.items() if key is None)
    what = " and ".join(part for part, key in (("the prompt", prompt), ("the answer", response)) if key is None)
    other = " For writing from keywords there is `stoker keywords`." if "keywords" in names else ""
    return f"there is no telling which of the fields {_listed(keys)} holds {what}. Name the field with {flags}.{other}"


def _listed(keys: tuple[str, ...]) -> str:
    return ", ".join(f'"{key:.40}"' for key in keys[:12]) + (", ..." if len(keys) > 12 else "")


def _ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == ASSISTANT


def _is_turns(value: Any) -> bool:
    if isinstance(value, str):
        return re.match(r'\s*\[\s*\{\s*"(role|from)"\s*:', value) is not None
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or ("from" in first and "value" in first))


def _as_turns(value: Any, key: str) -> list[Message]:
    return parse_messages([value] if isinstance(value, dict) else value, key)


def _prompt_turns(prompt: Any, material: Any, key: str) -> list[Message]:
    if isinstance(prompt, dict) and "messages" in prompt:
        return parse_messages(prompt["messages"], key)
    if _is_turns(prompt):
        return _as_turns(prompt, key)
    text = "\n\n".join(part for part in (as_text(prompt), as_text(material)) if part.strip())
    if not text:
        raise InputError(f'"{key}" is empty. Give the prompt, or remove the row.')
    return [turn(USER, text)]


def _answer_turns(value: Any, key: str, *, transcript: bool = False) -> list[Message]:
    if _is_turns(value):
        return _as_turns(value, key)
    if transcript and isinstance(value, str) and _TRANSCRIPT_TURN.match("\n\n" + value.lstrip()):
        parts = _TRANSCRIPT_TURN.split("\n\n" + value.lstrip())  # Anthropic's pairs hold the whole dialogue twice.
        return parse_messages([turn(*spoken) for spoken in zip(parts[1::2], parts[2::2], strict=True)], key)
    return [turn(ASSISTANT, as_text(value))]


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges: [[question, answer], ...]."""
    if not value:
        return []
    if _is_turns(value):
        return _as_turns(value, "history")
    try:
        exchanges = json.loads(value) if isinstance(value, str) else value
        spoken = [zip((USER, ASSISTANT), exchange, strict=True) for exchange in exchanges]
        return [turn(role, as_text(text)) for exchange in spoken for role, text in exchange]
    except (ValueError, TypeError) as error:
        raise InputError(f'"history" must be a list of [question, answer], not {value!r:.60}.') from error


def _pair(earlier: list[Message], chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """The two whole conversations. Sides that open with a question bring their own prompt."""
    if any(message["role"] == USER for message in chosen):
        earlier = [message for message in earlier[:1] if message["role"] == SYSTEM and chosen[0]["role"] != SYSTEM]
    elif earlier[-len(chosen) :] == chosen:  # Some sets keep the chosen conversation as `messages` too.
        earlier = earlier[: -len(chosen)]
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    prompt = as_context(earlier + chosen[:shared])
    if not any(message["role"] == USER for message in prompt):
        raise InputError('the two answers have no prompt in common. Give it as "prompt".')
    if any(not side[shared:] or side[shared]["role"] != ASSISTANT for side in (chosen, rejected)):
        raise InputError("the two conversations differ before the assistant's answer. Give both the same prompt.")
    return [prompt + chosen[shared:], prompt + rejected[shared:]]
