"""Checks that a template writes each piece of a conversation's text exactly once, and in the right place.

Real text cannot be counted, since one piece may repeat another. So a conversation of a new shape is rendered with a
unique word for each piece, and those are counted. In every row, the real pieces are then only looked for.
"""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from stoker.data.chat.messages import ASSISTANT, SYSTEM, TOOL, USER, Conversation, Message
from stoker.data.chat.template import END_THINK, EXCHANGE, THINK, THINKING, Template
from stoker.data.readers import strings_in
from stoker.runtime.errors import InputError

Exchanges = Mapping[int, tuple[str, str]]
"""By the position of an answer: its prompt, and what the template writes for it."""

# Several, so that one row that no template could write does not hide the others of its kind.
_EXAMPLES_OF_A_FEATURE = 3
_STAND_IN = re.compile(r"Zq\d+[a-z]+qZ")
_TURN_NAMES = {SYSTEM: "system turn", USER: "user's turn", ASSISTANT: "answer", TOOL: "tool's result"}


class RoundTrip:
    """Checks the rows of a dataset, and remembers the kinds of turn that the template has shown it can write."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._proven: set[Hashable] = set()

    def check(self, conversation: Conversation, exchanges: Exchanges) -> None:
        """Raise an `InputError` that names the first piece which is lost or doubled."""
        if not (features := _features(_shape(conversation))) <= self._proven:
            _count_stand_ins(self._template, conversation)
            self._proven |= features
        if exchanges:
            _find_pieces(self._template, conversation, exchanges)

    def check_question(self, conversation: Conversation) -> None:
        """The same for a conversation that is yet to be answered."""
        answered = _with_answer(conversation)
        self.check(answered, self._template.exchanges(answered, only_last=True))


def can_write(template: Template, conversation: Conversation) -> bool:
    """Whether a conversation survives the round trip."""
    conversation = conversation if conversation.answers() else _with_answer(conversation)
    try:
        RoundTrip(template).check(conversation, template.exchanges(conversation))
    except InputError:
        return False
    return True


def examples_of_each_kind(conversations: Iterable[Conversation]) -> list[Conversation]:
    """A few conversations that between them have every sequence of three kinds of turn that any has."""
    shapes = set()
    seen = Counter[Hashable]()
    examples = []
    for conversation in conversations:
        if (shape := _shape(conversation)) not in shapes:
            shapes.add(shape)
            if any(seen[feature] < _EXAMPLES_OF_A_FEATURE for feature in _features(shape)):
                examples.append(conversation)
                seen.update(_features(shape))
    return examples


def thinking_and_text(message: Message) -> tuple[str, str]:
    """A turn's reasoning, from its own field or from <think> tags, and the rest of what it says."""
    may_be_inline = "reasoning_content" not in message and message["role"] == ASSISTANT
    if may_be_inline and (found := THINKING.match(message["content"])):
        return found[1], found[2]
    return message.get("reasoning_content", ""), message["content"]


def _shape(conversation: Conversation) -> tuple[Hashable, ...]:
    schemas = frozenset(tuple(tool["function"]) for tool in conversation.tools) if conversation.tools else None
    return schemas, *map(_kind, conversation.messages)


def _kind(message: Message) -> Hashable:
    if message["role"] != ASSISTANT:
        return message["role"]
    thinking, text = thinking_and_text(message)
    calls = min(len(message.get("tool_calls", ())), 2)
    return bool(thinking.strip()), "reasoning_content" in message, bool(text.strip()), calls, "weight" in message


@lru_cache(maxsize=1024)
def _features(shape: tuple[Hashable, ...]) -> frozenset[Hashable]:
    schemas, *kinds = shape
    padded = [None, *kinds, None]
    return frozenset((schemas, *three) for three in zip(padded, padded[1:], padded[2:], strict=False))


def _with_answer(conversation: Conversation) -> Conversation:
    """A question is checked with the answer that it will get."""
    if conversation.messages[-1]["role"] == ASSISTANT:
        return conversation
    return replace(conversation, messages=(*conversation.messages, EXCHANGE[1]))


def _count_stand_ins(template: Template, conversation: Conversation) -> None:
    messages = tuple(_stand_in(message, position) for position, message in enumerate(conversation.messages))
    tools = [
        tool | {"function": tool["function"] | {"description": f"Zq{number}schemaqZ"}}
        for number, tool in enumerate(conversation.tools)
    ]
    for position, (prompt, answer) in template.exchanges(Conversation(messages, tuple(tools))).items():
        asked = Counter(_STAND_IN.findall(prompt))
        answered = Counter(_STAND_IN.findall(answer))
        for tool in tools:
            _require(asked[tool["function"]["description"]], (1,), f'the schema of "{tool["function"]["name"]}"')
        for index, message in enumerate(messages[: position + 1]):
            for word, name in _pieces(message, index):
                # Templates drop the reasoning of earlier turns on purpose, and some take text beside a call for that.
                may_go = "reasoning" in name or ("tool_calls" in message and "call" not in name)
                _require(asked[word] + answered[word], (0, 1) if may_go and index < position else (1,), name)
                if answered[word] != (index == position):
                    raise InputError(f"the chat template puts {name} on the wrong side of the answer's start.")
        own = _STAND_IN.split(prompt)[-1] + answer
        if max(own.count(THINK), own.count(END_THINK)) > 1:
            raise InputError(f"the chat template gives turn {position + 1} two blocks of reasoning.")
        if _is_closed(template, prompt) and not _is_closed(template, template.split_at(Conversation(EXCHANGE), 1)[0]):
            raise InputError(f"the chat template closes the assistant's turn before the answer in turn {position + 1}.")


def _is_closed(template: Template, prompt: str) -> bool:
    return prompt.rstrip().endswith(template.closing.strip())


def _stand_in(message: Message, position: int) -> Message:
    thinking, text = thinking_and_text(message)
    stand_in = message | {"content": f"Zq{position}textqZ" if text.strip() or message["role"] != ASSISTANT else ""}
    thought = f"Zq{position}thoughtqZ"
    if "reasoning_content" in message:
        stand_in["reasoning_content"] = thought
    elif thinking.strip():
        stand_in["content"] = f"{THINK}\n{thought}\n{END_THINK}\n\n{stand_in['content']}"
    if calls := message.get("tool_calls"):
        stand_in["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"x": f"Zq{position}{number:04}callqZ"}}}
            for number, call in enumerate(calls)
        ]
    return stand_in


def _require(count: int, allowed: tuple[int, ...], name: str) -> None:
    if count not in allowed:
        raise InputError(f"the chat template {'repeats' if count else 'drops'} {name}.")


def _pieces(message: Message, position: int) -> Iterator[tuple[str, str]]:
    """Each text of a turn, with a name for it."""
    thinking, text = thinking_and_text(message)
    if thinking := thinking.strip():
        yield thinking, f"the reasoning of turn {position + 1}"
    if text := text.strip():
        yield text, f"the {_TURN_NAMES[message['role']]} in turn {position + 1}"
    for call in message.get("tool_calls", ()):
        for value in strings_in(call["function"]["arguments"]):
            yield value, f"a call's argument in turn {position + 1}"


def _find_pieces(template: Template, conversation: Conversation, exchanges: Exchanges) -> None:
    last = max(exchanges)
    for position, message in enumerate(conversation.messages[: last + 1]):
        if message["role"] != ASSISTANT:
            written = exchanges[last][0]
        elif position in exchanges:
            written = exchanges[position][1]
        else:
            continue
        if len(message) == 2 and message["content"] in written:
            continue
        for text, name in _pieces(message, position):
            if text not in written and (lost := _lost_word(text, written, template)):
                raise InputError(f"the chat template drops {lost!r:.40} from {name}.")


def _lost_word(text: str, written: str, template: Template) -> str | None:
    """A template may escape a text as JSON, and take out a switch of its own such as /no_think."""
    words = dict.fromkeys(re.findall(r"\w+", text))
    absent = (word for word in words if word not in written and json.dumps(word)[1:-1] not in written)
    return next((word for word in absent if not re.search(rf"[/<]{word}\b", template.source)), None)
