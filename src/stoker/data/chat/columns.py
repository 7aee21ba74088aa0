"""Which field of a row holds what. Every field is used or named as left out, and none is chosen over other content."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.data.chat.feedback import is_feedback, may_hold_feedback
from stoker.data.chat.messages import holds_turns, is_blank
from stoker.data.chat.parts import MEDIA
from stoker.data.readers import Record, content_fields
from stoker.runtime.errors import InputError, did_you_mean

_TURNS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "contents")
_QUESTIONS = (
    *("prompt", "instruction", "question", "query", "problem", "user", "human", "request", "q"),
    *("frage", "fragen", "pregunta", "pergunta", "domanda", "vraag", "вопрос", "问题", "問題", "質問", "질문"),
)
_PROMPTS = (*_QUESTIONS, "input")
_RESPONSES = (
    *("completion", "response", "answer", "output", "assistant", "reply", "replies", "solution", "target"),
    *("antwort", "antworten", "réponse", "respuesta", "resposta", "risposta", "antwoord", "ответ"),
    *("答案", "回答", "답변"),
)
# These say less, so they count only where no other column could be meant.
_TEXTS = ("text", "sentence", "utterance", "message", "content")
_CATEGORIES = ("label_text", "category", "intent", "label", "class", "sentiment")
_LABELS = (*_CATEGORIES, "summary", "translation")
_MATERIAL = ("input", "context", "passage")
"""What a question is about. It follows the question in the prompt."""
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_SIDES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_BOOKKEEPING = re.compile(r"|#|no\.?|unnamed:_?\d+|(.*_)?(id|uuid|idx|index|date|time|timestamp|at|split)")
_OPTION = re.compile(r"(option|choice)_?\w|(op)?[a-d]|ending_?\d")
_ADDRESS = re.compile(r"[^\s@]+@[^\s@]+")
_MARKUP = ("html", "markdown", "md")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|[ -]")

_NAMES = (*_PROMPTS, *_RESPONSES, *_TEXTS, *_LABELS, "source")
COLUMNS = (
    *(name + ending for name in _NAMES for ending in ("", "s", "_text")),
    *_TURNS,
    *_SYSTEMS,
    *(name for pair in _SIDES for name in pair),
)
"""Every name that is looked for. It tells the readers which row of a table is its header."""


@dataclass(frozen=True)
class Columns:
    """The columns of the prompt and of the answer. Commas separate several, which are read together."""

    prompt: str | None = None
    response: str | None = None
    is_remembered: bool = False
    """Whether they are those that a model was trained on, which another file need not have."""
    is_whole_prompt: bool = True
    """False where the prompt was found by name, so that a column such as `context` is still added to it."""


@dataclass(frozen=True)
class FieldMap:
    """The keys of a record that hold each part."""

    turns: str | None = None
    prompt: tuple[str, ...] = ()
    response: tuple[str, ...] = ()
    sides: tuple[str, ...] = ()
    """The chosen and the rejected answer."""
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    feedback: tuple[str, ...] = ()
    """May mark the answer as bad, as `label` does in KTO's rows."""
    media: tuple[str, ...] = ()
    """Pictures and their like, without which a row cannot be understood."""

    @property
    def used(self) -> list[str]:
        single = (self.turns, self.system, self.tools, self.history)
        return [*self.prompt, *self.response, *self.sides, *(key for key in single if key is not None)]

    def describe(self) -> str:
        prompt = _listed([*self.prompt, *filter(None, [self.turns])], " and ")
        if self.sides:
            text = 'Pairs: "{}" is preferred to "{}"'.format(*self.sides) + (f", after {prompt}." if prompt else ".")
        else:
            text = f"{'Prompts' if self.turns is None else 'Conversations'}: {prompt}."
        others = {"System turns": self.system, "Tools": self.tools, "Earlier turns": self.history}
        parts = {"Answers": self.response} | {name: [key] for name, key in others.items() if key is not None}
        return text + "".join(f" {name}: {_listed(keys, ' and ')}." for name, keys in parts.items() if keys)


def map_fields(
    sample: Sequence[Record], file_keys: Collection[str], columns: Columns, *, answers_needed: bool, is_first: bool
) -> FieldMap:
    """For some rows that have the same fields. Other rows of their file have `file_keys` between them."""
    keys = _Keys(sample, file_keys)
    turns = keys.turns()
    if turns and columns.is_remembered and _plain(turns) not in map(_plain, (columns.prompt or "").split(",")):
        columns = Columns()
    prompt = keys.take_named(columns.prompt, "--prompt-field", columns)
    response = keys.take_named(columns.response, "--response-field", columns)
    is_settled = bool(prompt) and (columns.is_whole_prompt or not answers_needed)
    if prompt and not columns.is_whole_prompt:
        prompt += keys.take_all(_MATERIAL)
    if prompt:
        turns = next((key for key in prompt if keys.holds_turns(key) and (len(prompt) > 1 or not response)), None)
        prompt = tuple(key for key in prompt if key != turns)
    elif turns:
        keys.unused.remove(turns)
    field_map = FieldMap(
        turns,
        prompt,
        response,
        system=keys.take(_SYSTEMS),
        tools=keys.take(["tools", "functions"]),
        history=keys.take(["history"]),
    )
    field_map = _with_parts_by_name(field_map, keys, answers_needed=answers_needed, is_first=is_first)
    if answers_needed and not field_map.sides:
        field_map = replace(field_map, feedback=keys.feedback(field_map.response))
    if is_settled:
        return field_map
    # Another answer is no loss where the one to use is known, or none is needed.
    has_its_answer = bool(response or field_map.sides or field_map.turns or not answers_needed)
    if rivals := keys.other_content(
        field_map, besides=(*_RESPONSES, *_LABELS, *sum(_SIDES, ())) if has_its_answer else ()
    ):
        raise InputError(_ask(field_map, rivals))
    return replace(field_map, media=tuple(key for key in keys.unused if MEDIA.fullmatch(_plain(key))))


def holds_conversations(record: Record) -> bool:
    """Whether a record's field names alone say that it is a conversation or a pair, and not a text."""
    keys = _Keys([record], ())
    is_exchange = keys.find(_PROMPTS) and keys.find(_RESPONSES + _LABELS + ("a",)) and not keys.find(["text"])
    has_turns = any(_plain(key) in _TURNS and holds_turns(value) for key, value in record.fields.items())
    return bool(has_turns or is_exchange or any(len(keys.find(pair)) == 2 for pair in _SIDES))


class _Keys:
    """The keys of some records, each of which can be taken for one part."""

    def __init__(self, sample: Sequence[Record], file_keys: Collection[str]) -> None:
        self._sample = sample
        self._file_names = set(map(_plain, file_keys))
        self.all = list(sample[0].fields)
        self.unused = list(self.all)

    @property
    def candidates(self) -> list[str]:
        """The unused keys that are no ids, dates or mail addresses."""
        return [
            key
            for key in self.unused
            if not _BOOKKEEPING.fullmatch(_plain(key))
            and not all(_ADDRESS.fullmatch(str(value)[:200]) for value in self._values(key))
        ]

    def find(self, names: Collection[str]) -> list[str]:
        """The unused keys with these names, or else with forms of them such as "questions" or "input_text"."""
        exact = [key for name in names for key in self.unused if _plain(key) == name]
        return exact or [key for name in names for key in self.unused if _stem(key) in (name, f"{name}_message")]

    def take(self, names: Collection[str]) -> str | None:
        return next(iter(self.taken([key for name in names for key in self.unused if _plain(key) == name][:1])), None)

    def take_all(self, names: Collection[str]) -> tuple[str, ...]:
        return self.taken([key for name in names for key in self.find([name])])

    def take_only(self, names: Collection[str], flag: str) -> tuple[str, ...]:
        found = self.find(names)
        if len(found := [key for key in found if key in self.candidates] or found) > 1:
            raise InputError(f"each of the fields {_listed(found)} may be the one to use. Name it with {flag}.")
        return self.taken(found)

    def take_by_last_word(self, words: Collection[str]) -> tuple[str, ...]:
        """The key that ends in one of `words`, as "Quiz Question" does, if there is only one."""
        found = [key for key in self.unused if _stem(key).rpartition("_")[2] in words]
        return self.taken(found) if len(found) == 1 else ()

    def take_named(self, typed: str | None, flag: str, columns: Columns) -> tuple[str, ...]:
        if typed is None:
            return ()
        by_name = {_plain(key): key for key in self.all} | {key: key for key in self.all}
        names = [typed] if _plain(typed) in by_name else [name.strip() for name in typed.split(",")]
        found = {name: by_name.get(name, by_name.get(_plain(name))) for name in names}
        keys = [key for key in found.values() if key is not None]
        optional = self._file_names | (set() if columns.is_whole_prompt else set(_MATERIAL))
        absent = [name for name, key in found.items() if key is None and not (keys and _plain(name) in optional)]
        if absent and not columns.is_remembered:
            hint = did_you_mean(absent[0], self.all)
            raise InputError(f'{flag} "{absent[0]}" is not among the fields {_listed(self.all)}.{hint}')
        if absent and keys and flag == "--prompt-field":
            raise InputError(
                f"the model was trained on prompts of {_listed(names, ' and ')}, and there is no {_listed(absent)}. "
                f"Add it, or name the fields to use with {flag}."
            )
        return () if absent else self.taken(keys)

    def feedback(self, response: Sequence[str]) -> tuple[str, ...]:
        """A `label` may also name a class, and beside an answer that is itself a class it is that one's number."""
        is_class = any(word in _CATEGORIES for key in response for word in _plain(key).split("_"))
        return tuple(
            key
            for key in filter(may_hold_feedback, self.unused)
            if _plain(key) != "label" or (not is_class and all(map(is_feedback, self._values(key))))
        )

    def taken(self, keys: Sequence[str]) -> tuple[str, ...]:
        self.unused = [key for key in self.unused if key not in keys]
        return tuple(keys)

    def turns(self) -> str | None:
        return next((key for name in _TURNS for key in self.all if _plain(key) == name and self.holds_turns(key)), None)

    def holds_turns(self, key: str) -> bool:
        """A column "dialogue" may also be plain text. Where it is not, the turns' parser says best what is wrong."""
        if _plain(key) in _TURNS:
            return any(not isinstance(value, str) or value.lstrip().startswith("[") for value in self._values(key))
        return any(map(holds_turns, self._values(key)))

    def other_content(self, field_map: FieldMap, besides: Collection[str]) -> list[str]:
        """The unused keys that could be content, by their values or their names, and that repeat no used one."""
        if not (keys := [key for key in self.unused if _plain(key) not in besides and _stem(key) not in besides]):
            return []
        prose = content_fields(self._sample)
        # A column "user" may hold who asks, and then any other may hold what.
        is_person = any(_plain(key) == "user" and key not in prose for key in field_map.prompt)
        named = (*_PROMPTS, *_TEXTS, *_MATERIAL)
        likely = [
            key for key in self.candidates if _stem(key) in named or (is_person and key not in field_map.feedback)
        ]
        return [
            key
            for key in keys
            if (key in prose or key in likely or _OPTION.fullmatch(_plain(key)))
            and not MEDIA.fullmatch(_plain(key))
            and not self._repeats(key, field_map.used)
        ]

    def _repeats(self, key: str, used: Sequence[str]) -> bool:
        """As a `prompt` beside the turns that hold it, an `answer_html`, or a `text` that is the row in a template."""
        if any(_plain(key) == f"{_plain(other)}_{markup}" for other in used for markup in _MARKUP):
            return True
        repeats = []
        for record in self._sample:
            if own := list(_texts_in(record.fields[key])):
                others = sorted(_texts_in([record.fields[other] for other in used]), key=len)
                whole = "\0".join(others)
                repeats.append(all(text in whole for text in own) or all(text in own[0] for text in others[-2:]))
        return sum(repeats) >= 0.8 * len(repeats)

    def _values(self, key: str) -> Iterator[Any]:
        return (record.fields[key] for record in self._sample)


def _with_parts_by_name(field_map: FieldMap, keys: _Keys, *, answers_needed: bool, is_first: bool) -> FieldMap:
    """Only a file's first kind of row is guessed at by what is left: in a later one, that is a misspelt key."""
    prompt = field_map.prompt
    response = field_map.response
    if not prompt and field_map.turns is None:
        prompt = keys.take_only(_QUESTIONS, "--prompt-field") or keys.take_only(["input"], "--prompt-field")
        prompt += keys.take_all(_MATERIAL) if prompt else ()
    for pair in _SIDES:
        if not response and len(sides := keys.find(pair)) == 2:
            return replace(field_map, prompt=prompt, sides=keys.taken(sides))
    if not answers_needed:
        if not prompt and field_map.turns is None:
            prompt = keys.take_only(_TEXTS, "--prompt-field") or keys.take_by_last_word(_PROMPTS)
            if not prompt:
                raise InputError(
                    f'the row has no "prompt" or "messages", only {_listed(keys.all)}. Give --prompt-field.'
                )
        return replace(field_map, prompt=prompt, response=())
    if field_map.turns is not None:
        return replace(field_map, response=response or keys.taken(keys.find(_RESPONSES)[:1]))

    answers = (*_RESPONSES, "a") if [*map(_plain, prompt[:1])] == ["q"] else _RESPONSES
    response = response or keys.take_only(answers, "--response-field")
    # Beside `label_text`, `label` is the same as a number.
    number = keys.find(["label"]) if keys.find(["label_text"]) not in ([], keys.find(["label"])) else []
    left = [key for key in keys.candidates if key not in number]
    if not response and len(left) == (1 if prompt else 2):
        response = keys.taken(keys.find(_LABELS)[:1])
    left = [key for key in left if key in keys.unused]
    if is_first and len(left) == 1:
        if prompt and not response:
            response = keys.taken(left)
        elif response and not prompt and _stem(left[0]) not in _CATEGORIES:
            prompt = keys.taken(left)
    if response:
        prompt = prompt or keys.take_only(_TEXTS, "--prompt-field") or keys.take_only(["source"], "--prompt-field")
    if is_first:
        prompt = prompt or keys.take_by_last_word(_PROMPTS)
        response = response or keys.take_by_last_word(_RESPONSES)
        if not (prompt or response) and keys.find(_TEXTS):
            response = keys.taken(keys.find(["label_text", "label"])[:1])
        if response:
            prompt = prompt or keys.take_only(_TEXTS, "--prompt-field") or keys.take_by_last_word(_TEXTS)
    if not (prompt and response):
        raise InputError(_cannot_tell(keys.all, prompt, response))
    return replace(field_map, prompt=prompt, response=response)


def _ask(field_map: FieldMap, rivals: Sequence[str]) -> str:
    prompt = [*field_map.prompt, *filter(None, [field_map.turns])] or rivals[:1]
    alone, together = (shlex.quote(",".join(dict.fromkeys(keys))) for keys in (prompt, [*prompt, *rivals]))
    answer = shlex.quote(",".join([*rivals, *field_map.response]))
    may_leak = any(word in _plain(key) for key in rivals for word in ("answer", "solution"))
    return (
        f"{_listed(rivals, ' and ')} could be content too, beside {_listed(field_map.used, ' and ')}. Name what makes "
        f"the prompt: one field, as in --prompt-field {alone}"
        + ("." if may_leak else f", or several, as in --prompt-field {together}.")
        + (f" If it belongs to the answer, give --response-field {answer}." if field_map.response else "")
    )


def _cannot_tell(keys: Sequence[str], prompt: Sequence[str], response: Sequence[str]) -> str:
    names = set(map(_plain, keys))
    if names == {"text"}:
        return (
            "the row is plain text, with no prompt and answer. Give rows of messages, or a table with two columns; "
            "`stoker pretrain --pretrained-model` trains a model further on text."
        )
    flags = " and ".join(flag for flag, own in (("--prompt-field", prompt), ("--response-field", response)) if not own)
    what = " and ".join(part for part, own in (("the prompt", prompt), ("the answer", response)) if not own)
    other = " For generating from keywords there is `stoker keywords`." if "keywords" in names else ""
    return f"there is no telling which of the fields {_listed(keys)} holds {what}. Name the field with {flags}.{other}"


def _plain(name: str) -> str:
    return _WORD_START.sub("_", name.strip()).casefold()


def _stem(name: str) -> str:
    return _plain(name).removesuffix("_text").removesuffix("s")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif not is_blank(value):
        yield str(value).strip()


def _listed(keys: Iterable[str], separator: str = ", ") -> str:
    names = [f'"{key:.40}"' for key in keys]
    return separator.join(names[:12]) + (", ..." if len(names) > 12 else "")
