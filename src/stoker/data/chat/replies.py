"""Takes a generated answer apart into reasoning, text and tool calls, in the form that the chat template has."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from stoker.runtime.errors import InputError

# Texts that no template holds, so that they can be found in what it writes.
NAME, KEY, VALUE, CALL_ID = "Zq5name", "Zq6key", "Zq7value", "Zq8callid"
_AS_JSON = re.compile(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}')
_THINKING_TAGS = ("think", "reasoning")

Tools = Sequence[dict[str, Any]]


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list[dict[str, Any]]
    """Each with its `name`, and its `arguments` as a dict."""


@dataclass(frozen=True)
class CallForm:
    """What a template writes around the arguments of calls, with `NAME` for the tool's."""

    head: str
    next_head: str | None
    """From the end of one call's arguments to the next one's. None if a turn has only one call."""
    tail: str
    argument: str | None
    """One argument, with `KEY` and `VALUE`. None where the arguments are one JSON object."""
    follows_opening: bool = False
    """Whether the markup that opens any other answer, such as empty thinking, stands before a call too."""

    @classmethod
    def learn(cls, write: Callable[[list[dict[str, Any]]], str]) -> Self | None:
        """By trying `write`, which gives a turn with a call for each dict of arguments. None for an unknown form."""
        try:
            one, bare, pair = write([{KEY: VALUE}]), write([{}]), write([{KEY: VALUE, f"{KEY}2": 5}])
        except InputError:
            return None
        if as_json := _AS_JSON.search(one):
            arguments = as_json[0]
            head, _, tail = one.partition(arguments)
        else:
            head = commonprefix([one, bare])  # noqa: RUF071
            tail = bare.removeprefix(head)
            arguments = one.removeprefix(head).removesuffix(tail)
            second = arguments.replace(KEY, f"{KEY}2").replace(VALUE, "5")
            if KEY not in arguments or VALUE not in arguments or pair != head + arguments + second + tail:
                return None
        next_head = None
        with suppress(InputError, ValueError):
            _, next_head, _ = write([{KEY: VALUE}] * 2).split(arguments)
        return cls(head, next_head, tail, None if as_json else arguments) if NAME in head else None

    def triggers(self, tools: Tools) -> list[str]:
        """The texts with which a call can begin."""
        return self.head.partition(NAME)[0].split()[:1] or [tool["function"]["name"] for tool in tools]

    def read(self, text: str, start: int, tools: Tools) -> tuple[list[dict[str, Any]], int]:
        """The well-formed calls that follow each other from `start` on, and where they end."""
        calls: list[dict[str, Any]] = []
        head: str | None = self.head.lstrip()
        while head and (named := _pattern(head, "" if self.argument else r"\s*(?=\{)").match(text, start)):
            try:
                arguments, start = self._arguments(text, named.end(), _properties(tools, named["name"]))
            except (ValueError, RecursionError):
                break
            calls.append({"name": named["name"], "arguments": arguments})
            head = self.next_head
        if closed := _pattern(self.tail).match(text, start):
            return calls, closed.end()
        return [], start

    def _arguments(self, text: str, start: int, properties: dict[str, Any]) -> tuple[dict[str, Any], int]:
        if self.argument is None:
            arguments, end = STRICT_JSON.raw_decode(text, start)
            if not isinstance(arguments, dict):
                raise ValueError("The arguments are no object.")
            return arguments, end
        arguments = {}
        while found := _pattern(self.argument).match(text, start):
            key, start = found["key"], found.end()
            arguments[key] = found["value"]
            schema = properties.get(key)
            if not (isinstance(schema, dict) and "string" in str(schema.get("type"))):
                with suppress(ValueError):  # Some templates write Python's constants.
                    value = found["value"]
                    arguments[key] = STRICT_JSON.decode(
                        {"True": "true", "False": "false", "None": "null"}.get(value, value)
                    )
        return arguments, start


@dataclass(frozen=True)
class ReplyParser:
    form: CallForm | None
    """As calls show in an answer's text, which has no special tokens."""

    def parse(self, text: str, tools: Tools = (), *, is_thinking: bool = False, is_whole: bool = True) -> Reply:
        """The parts of an answer. A call that is not well formed stays text.

        Args:
            text: What the model generated.
            tools: Those that the model was given. Without any, nothing is taken for a call.
            is_thinking: Whether the prompt has opened the reasoning.
            is_whole: If not, all that may yet turn out to be markup is held back, so more text only adds to the parts.
        """
        reasoning, text = _split_reasoning(text, is_thinking, is_whole)
        if not (tools and self.form):
            return Reply(reasoning, text, [])
        triggers = self.form.triggers(tools)
        trigger = re.compile("|".join(map(re.escape, triggers)))
        if not is_whole:
            return Reply(reasoning, before_any(text, triggers).rstrip(), [])
        content, calls, position = "", [], 0
        while found := trigger.search(text, position):
            own, end = self.form.read(text, found.start(), tools)
            content += text[position : found.start()].rstrip() if own else text[position : found.end()]
            calls += own
            position = end if own else found.end()
        content += text[position:]
        return Reply(reasoning, content.rstrip() if calls else content, calls)


def before_any(text: str, marks: Sequence[str]) -> str:
    """A growing text up to the first of these marks, or up to an end that may yet become one."""
    starts = [start for mark in marks if (start := text.find(mark)) >= 0]
    tails = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    starts += [start for start in tails if any(mark.startswith(text[start:]) for mark in marks)]
    return text[: min(starts, default=len(text))]


def _split_reasoning(text: str, is_thinking: bool, is_whole: bool) -> tuple[str, str]:
    for tag in _THINKING_TAGS:
        opening, closing = f"<{tag}>", f"</{tag}>"
        if not is_whole and opening.startswith(text.lstrip()):
            return "", ""
        if is_thinking or text.lstrip().startswith(opening):
            reasoning, is_closed, rest = text.lstrip().removeprefix(opening).partition(closing)
            return (reasoning if is_closed or is_whole else before_any(reasoning, [closing])).strip(), rest.lstrip()
    return "", text


def _pattern(markup: str, ending: str = "") -> re.Pattern[str]:
    """Models are free with spaces, so any will do where the template has some."""
    pattern = r"\s*".join(map(re.escape, re.split(r"\s+", markup)))
    for mark, group in ((NAME, r"(?P<name>[\w.:/-]+?)"), (KEY, r"(?P<key>[^<>\n]+?)"), (VALUE, "(?P<value>.*?)")):
        pattern = pattern.replace(mark, group, 1)
    return re.compile(re.sub(f"{NAME}|{CALL_ID}", lambda _: r"[\w.-]+", pattern) + ending, re.DOTALL)


def _properties(tools: Tools, name: str) -> dict[str, Any]:
    schemas = (tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == name)
    schema = next(schemas, None)
    return schema["properties"] if isinstance(schema, dict) and isinstance(schema.get("properties"), dict) else {}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)
"""Without Python's NaN and Infinity."""
