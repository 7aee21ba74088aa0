"""The rows that people have: messages, ShareGPT, Alpaca, prompt and completion, tables, and pairs of any of them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from stoker.data.chat.columns import Columns, FieldMap, map_fields
from stoker.data.chat.feedback import is_feedback, marks_as_bad
from stoker.data.chat.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Conversation,
    Message,
    Preference,
    Row,
    as_context,
    find_calls,
    holds_turns,
    is_blank,
    order_arguments,
    parse_messages,
    parse_tools,
    row_of,
    turn,
)
from stoker.data.chat.parts import as_text, content_text
from stoker.data.chat.replies import Tools
from stoker.data.readers import ReadOptions, Record, check_characters, is_missing, peek_rows, strings_in
from stoker.data.rows import check_length
from stoker.runtime.errors import InputError, naming

_MOST_UNKNOWN_ROWS = 100
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


class RowParser:
    """Turns records into rows. Which field holds what is worked out once for each set of field names."""

    def __init__(
        self, columns: Columns, read_options: ReadOptions, tools: Tools = (), *, answers_needed: bool = True
    ) -> None:
        """`tools` are for the rows that have none."""
        self._default_tools = tuple(tools)
        self._columns = columns
        self._read_options = read_options
        self._answers_needed = answers_needed
        self._field_maps: dict[tuple[str, ...], tuple[FieldMap, list[str]]] = {}
        self._unused: dict[str, None] = {}
        # Rows repeat their schemas and their system turn, and one copy of each is kept.
        self._tools: dict[str, tuple[dict[str, Any], ...]] = {}
        self._systems: dict[str, Message] = {}
        self._first: Row | None = None

    def rows(self, records: Iterable[Record]) -> list[Row]:
        """The rows that can be used. What was read as what, and what was left out, goes into the load report."""
        rows = [row for _, of_file in groupby(records, attrgetter("path")) for row in self._rows_of_file(of_file)]
        report = self._read_options.report
        for line in list(dict.fromkeys(field_map.describe() for field_map, _ in self._field_maps.values()))[:3]:
            report.note(line)
        report.leave_out_fields(self._unused)
        return rows

    @property
    def columns_read(self) -> Columns:
        """What a model that is trained on the rows remembers: the columns that were named, or that all rows had."""
        if self._columns.prompt and not self._columns.is_remembered:
            prompt = self._columns.prompt
        else:
            prompts = {field_map.prompt for field_map, _ in self._field_maps.values() if field_map.turns is None}
            fullest = max(prompts, key=len, default=())
            prompt = ",".join(fullest) if all(own and own[0] == fullest[0] for own in prompts) else ""
        responses = {field_map.response for field_map, _ in self._field_maps.values()}
        response = ",".join(responses.pop()) if len(responses) == 1 else ""
        is_whole = prompt == self._columns.prompt and self._columns.is_whole_prompt
        return Columns(prompt or None, response or None, is_remembered=True, is_whole_prompt=is_whole)

    def _rows_of_file(self, records: Iterable[Record]) -> Iterator[Row]:
        """If the fields of none of the first rows are understood, the file is at fault, and skipping would not help."""
        sample, records = peek_rows(records)
        held: list[InputError] = []
        is_understood = False
        for record in records:
            try:
                field_map, used = self._field_maps.get(tuple(record.fields)) or self._new_field_map(record, sample)
                is_understood = True
                row = self._row(record, field_map, used)
            except InputError as error:
                held.append(error)
            else:
                yield from [] if row is None else [row]
            while held and is_understood:
                self._read_options.bad_row(held.pop(0))
            if len(held) == _MOST_UNKNOWN_ROWS:
                break
        if held:
            raise held[0]

    def _new_field_map(self, record: Record, sample: Sequence[Record]) -> tuple[FieldMap, list[str]]:
        keys = tuple(record.fields)
        alike = [record, *(other for other in sample if other is not record and other.fields.keys() == set(keys))]
        file_keys = {key for other in sample for key in other.fields}
        with naming(record.place):
            field_map = map_fields(
                alike, file_keys, self._columns, answers_needed=self._answers_needed, is_first=not self._field_maps
            )
        self._field_maps[keys] = field_map, field_map.used
        self._unused.update(dict.fromkeys(key for key in keys if key not in field_map.used))
        return self._field_maps[keys]

    def _row(self, record: Record, field_map: FieldMap, used: list[str]) -> Row | None:
        """None for a row whose answer is marked as bad."""
        fields = record.fields
        place = record.place
        check_characters(record, [fields[key] for key in used])
        try:
            for key in field_map.feedback:
                if _is_bad(key, fields[key]):
                    self._read_options.report.leave_out(f'rows whose "{key}" marks the answer as bad', place)
                    return None
            if media := [key for key in field_map.media if not is_blank(fields[key])]:
                raise InputError(
                    f'the row has "{media[0]}", and only text can be read. If the text needs no {media[0]}, name the '
                    "prompt's field with --prompt-field."
                )
            row = self._parse(fields, field_map, place)
            self._check_kind(row)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        return row

    def _check_kind(self, row: Row) -> None:
        self._first = self._first or row
        if self._answers_needed and type(row) is not type(self._first):
            here = "is a pair" if isinstance(row, Preference) else "is no pair"
            raise InputError(
                f"this row {here} of a chosen and a rejected answer, unlike {self._first.place}. "
                "Keep pairs and conversations in separate runs."
            )

    def _parse(self, fields: dict[Any, Any], field_map: FieldMap, place: str) -> Row:
        request = fields[field_map.prompt[0]] if field_map.prompt else {}
        tools = self._shared_tools(
            fields.get(field_map.tools) or (request.get("tools") if _is_request(request) else None)
        )
        earlier = self._history(fields.get(field_map.history)) + self._prompt_turns(fields, field_map)
        if field_map.sides:
            both = [self._answer_turns(fields[key], key, transcript=not earlier) for key in field_map.sides]
            conversations = _pair(earlier, *both)
        else:
            conversations = [self._with_answer(earlier, fields, field_map)]
        system = "" if is_blank(fields.get(field_map.system)) else content_text(fields[field_map.system])
        if tools:
            for messages in conversations:
                find_calls(messages, tools)
                order_arguments(messages, tools)
        return row_of([Conversation(self._with_system(messages, system), tools, place) for messages in conversations])

    def _prompt_turns(self, fields: dict[Any, Any], field_map: FieldMap) -> list[Message]:
        if len(field_map.prompt) == 1 and field_map.turns is None:
            [key] = field_map.prompt
            if _is_request(fields[key]):
                self._unused.update(
                    {f"{key}.{name}": None for name in fields[key] if name not in ("messages", "tools")}
                )
                return parse_messages(fields[key]["messages"], key, self._unused)
            if holds_turns(fields[key]):
                return parse_messages(fields[key], key, self._unused)
        text = "\n\n".join([as_text(fields[key]) for key in field_map.prompt if not is_blank(fields[key])])
        check_length(text)
        if field_map.turns is not None:
            return _opened_by(text, parse_messages(fields[field_map.turns], field_map.turns, self._unused))
        if not field_map.prompt:
            return []
        value = fields[field_map.prompt[0]]
        if not text and isinstance(value, str) and value.strip() and not self._answers_needed:
            text = value  # Each row of a table gets its answer, even one that says "N/A".
        if not text:
            what = f"{value!r}, a missing value" if value and is_missing(value) else "empty"
            raise InputError(f'"{field_map.prompt[0]}" is {what}. Give the prompt, or remove the row.')
        return [turn(USER, text)]

    def _with_answer(self, earlier: list[Message], fields: dict[Any, Any], field_map: FieldMap) -> list[Message]:
        if not field_map.response:
            return earlier
        key = field_map.response[0]
        is_named = self._columns.response is not None and not self._columns.is_remembered
        if field_map.turns is not None and not is_named and earlier and earlier[-1]["role"] == ASSISTANT:
            self._unused[key] = None
            return earlier
        parts = [as_text(fields[key]) for key in field_map.response[1:] if not is_blank(fields[key])]
        answer = self._answer_turns("\n\n".join([as_text(fields[key]), *parts]) if parts else fields[key], key)
        has_turns = field_map.turns is not None or holds_turns(fields[field_map.prompt[0]])
        # A row whose answer is empty must not be trained and scored on its history.
        if len(earlier) > 1 and (has_turns or not Conversation(tuple(answer)).answers()):
            earlier = as_context(earlier)
        return earlier + answer

    def _answer_turns(self, value: Any, key: str, *, transcript: bool = False) -> list[Message]:
        if holds_turns(value):
            return parse_messages(value, key, self._unused)
        if transcript and isinstance(value, str) and _TRANSCRIPT_TURN.match("\n\n" + value.lstrip()):
            parts = _TRANSCRIPT_TURN.split("\n\n" + value.lstrip())  # Anthropic's pairs hold the whole dialogue twice.
            return parse_messages([turn(*spoken) for spoken in zip(parts[1::2], parts[2::2], strict=True)], key)
        if isinstance(value, dict) and value.keys() == {"text", "answer_start"}:  # SQuAD's, any of which is right.
            value = next(strings_in(value["text"]), "")
        if is_missing(value) and self._answers_needed:
            shown = "null" if value is None else repr(value)
            raise InputError(f'"{key}" is {shown}, a missing value. Give the answer, or remove the row.')
        check_length(text := as_text(value))
        return [turn(ASSISTANT, text)]

    def _history(self, value: Any) -> list[Message]:
        """Alpaca's earlier exchanges: [[question, answer], ...]."""
        if is_blank(value):
            return []
        if not holds_turns(value):
            try:
                exchanges = json.loads(value) if isinstance(value, str) else value
                value = [
                    turn(*said) for exchange in exchanges for said in zip((USER, ASSISTANT), exchange, strict=True)
                ]
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f'"history" must be a list of [question, answer], not {value!r:.60}.') from error
        return parse_messages(value, "history", self._unused)

    def _shared_tools(self, value: Any) -> tuple[dict[str, Any], ...]:
        if is_blank(value):
            return self._default_tools
        key = repr(value)
        if key not in self._tools:
            self._tools[key] = parse_tools(value)
        return self._tools[key]

    def _with_system(self, messages: list[Message], system: str) -> tuple[Message, ...]:
        if not messages:
            raise InputError("the row has no turns. Give them, or remove the row.")
        if system and not (messages[0]["role"] == SYSTEM and messages[0]["content"].strip() == system.strip()):
            check_length(system)
            messages = [turn(SYSTEM, system), *messages]
        if messages[0]["role"] == SYSTEM:
            return (self._systems.setdefault(messages[0]["content"], messages[0]), *messages[1:])
        return tuple(messages)


def _is_bad(key: str, value: Any) -> bool:
    if key.casefold() == "label" and not is_feedback(value):
        raise InputError(
            f'"{key}" is {value!r:.20}, though in the first rows it marks good and bad answers. '
            "If it means something else, rename that field."
        )
    return marks_as_bad(key, value)


def _is_request(value: Any) -> bool:
    """OpenAI's pairs hold their turns and tools in one object."""
    return isinstance(value, dict) and "messages" in value


def _opened_by(text: str, messages: list[Message]) -> list[Message]:
    """The turns, with the text of other columns before the first question."""
    if not text:
        return messages
    first = next((position for position, message in enumerate(messages) if message["role"] != SYSTEM), len(messages))
    if first < len(messages) and messages[first]["role"] == USER:
        return [*messages[:first], turn(USER, f"{text}\n\n{messages[first]['content']}"), *messages[first + 1 :]]
    return [*messages[:first], turn(USER, text), *messages[first:]]


def _pair(earlier: list[Message], chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """The two whole conversations. Sides that open with a question bring their own prompt."""
    if any(message["role"] == USER for message in chosen):
        said = "\0".join(message["content"] for message in chosen)
        if any(message["role"] == USER and message["content"].strip() not in said for message in earlier):
            if chosen[0]["role"] == USER:
                raise InputError(
                    "the two answers begin with a question of their own, which is not the prompt. Give one."
                )
        else:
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
