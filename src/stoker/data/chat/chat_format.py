"""How conversations are put to a model, and `chat.json`, which keeps in its folder what the template does not."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.chat.extensions import extend
from stoker.data.chat.markers import ID, Markers
from stoker.data.chat.messages import ASSISTANT, SYSTEM, USER, Conversation, Message, turn
from stoker.data.chat.rows import Columns
from stoker.data.chat.template import (
    ANSWER,
    END_THINK,
    EXCHANGE,
    SEQUEL,
    THINK,
    Template,
    plain_source,
    stated_source,
)
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import PathLike, read_json, write_json

FILE_NAME = "chat.json"
FORMAT_VERSION = 1
MAX_TEMPLATE_BYTES = 2**20

_REMEMBERED = ("system", "prompt_field", "response_field")
_THINKING = re.compile(rf"\s*{THINK}(.*?){END_THINK}(.*)", re.DOTALL)
_CALL = {"type": "function", "function": {"name": "f", "arguments": {}}, "id": "call00001"}


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer with a chat template. Training, scoring and writing all get their prompts here."""

    tokenizer: Tokenizer
    template: Template
    system: str | None = None
    """The system turn of conversations that have none."""
    prompt_field: str | None = None
    response_field: str | None = None
    """The columns that were named for training, to be tried on other tables."""
    stated_end_ids: frozenset[int] = frozenset()
    """The end tokens in the model's generation_config.json."""
    notes: tuple[str, ...] = ()
    """Sentences on how the template differs from the model's own."""

    @classmethod
    def load(
        cls,
        folder: Path,
        *,
        template_file: PathLike | None = None,
        system: str | None = None,
        today: date | None = None,
    ) -> "ChatFormat":
        """The format of the model in a folder. A model without a template gets one of plain text."""
        tokenizer = Tokenizer.load(folder)
        source = (
            _read_template(template_file) if template_file else stated_source(tokenizer.config.get("chat_template"))
        )
        notes = []
        if source is None:
            source = plain_source("".join(tokenizer.tokens[index] for index in tokenizer.opening_ids))
            end = tokenizer.config["eos_token"]
            notes.append(f'The model has no chat template, so it gets one: "User:", "Assistant:", and {end} to stop.')
        tokens = {name: token for name, token in tokenizer.config.items() if name.endswith("_token")}
        remembered = _read_remembered(folder / FILE_NAME) | ({} if system is None else {"system": system})
        template = Template(source, tokens, today or date.today())
        try:
            template.check()
        except InputError as error:
            remedy = "Mend it." if template_file else "Fine-tune with a --chat-template of your own."
            raise InputError(f"{template_file or folder}: {error} {remedy}") from error
        chat = cls(tokenizer, template, **remembered, stated_end_ids=stated_end_ids(folder), notes=tuple(notes))
        return chat.extended_for([])

    def save(self, folder: Path) -> None:
        """Write the tokenizer, with the template where transformers looks for it, and chat.json."""
        self.tokenizer.with_config(chat_template=self.template.source).save(folder)
        remembered = {name: getattr(self, name) for name in _REMEMBERED}
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **remembered})

    def save_end_ids(self, folder: Path) -> None:
        """Add the tokens that end an answer to a generation_config.json, so that transformers stops at them too."""
        path = folder / "generation_config.json"
        write_json(path, read_json(path) | {"eos_token_id": sorted(self.end_ids | stated_end_ids(folder))})

    @property
    def columns(self) -> Columns:
        """Those that were named for training, where a table has them."""
        return Columns(self.prompt_field, self.response_field, required=False)

    def extended_for(self, conversations: Iterable[Conversation]) -> "ChatFormat":
        """The format with a template that drops no part of these conversations."""
        with_system = [Conversation((turn(SYSTEM, self.system),))] if self.system else []
        template, notes = extend(self.template, chain(with_system, conversations))
        return replace(self, template=template, notes=(*self.notes, *notes)) if notes else self

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens after which the assistant writes its next turn."""
        return self.ids_of(self.template.render(self.prepared(conversation), prompt=True))

    def ids_of(self, rendered: str) -> list[int]:
        """The tokens of what the template wrote."""
        pieces = self.markers.split(rendered)
        encoded = self.markers.encode(pieces)
        return np.frombuffer(b"".join(encoded[piece] for piece in pieces), ID).tolist()

    def prepared(self, conversation: Conversation) -> Conversation:
        """The conversation as the template gets it: with the system turn, and with no marker in its text."""
        messages = conversation.messages
        if self.system and not any(message["role"] == SYSTEM for message in messages[:1]):
            messages = (turn(SYSTEM, self.system), *messages)
        tools = tuple(self.markers.shield(conversation.tools))
        return Conversation(tuple(map(self._shielded, messages)), tools, conversation.place)

    def split_at(self, prepared: Conversation, position: int) -> tuple[str, str]:
        """The prompt of an assistant's turn, and what the model is to write after it, up to its end token."""
        prompt, written = self.template.split_at(prepared, position)
        end, trailer = self._ending
        written = written.removesuffix(trailer)
        pieces = self.markers.split(written)
        marker, rest = pieces[-1]
        # A call may end with a token of its own, as Llama 3's <|eom_id|>.
        if marker and not rest.strip() and (marker == end or "tool_calls" in prepared.messages[position]):
            return prompt, written.removesuffix(rest)
        return prompt, written + end

    @cached_property
    def markers(self) -> Markers:
        added = {token["content"] for token in self.tokenizer.definition["added_tokens"]} - {THINK, END_THINK}
        return Markers(self.tokenizer, {token for token in added if token.strip() and token in self._three_turns})

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        ends = {self.markers.ids[self._ending[0]], self.tokenizer.end_id, *self.stated_end_ids}
        calling = Conversation((EXCHANGE[0], turn(ASSISTANT, "") | {"tool_calls": [_CALL]}))
        try:
            last, _ = self.markers.split(self.split_at(calling, 1)[1])[-1]
        except InputError:
            return frozenset(ends)
        return frozenset({*ends, self.markers.ids[last]})

    @cached_property
    def marker_ids(self) -> tuple[int, ...]:
        """The special tokens that the template writes in an ordinary exchange, and the one that ends the answer."""
        written = "".join(self.split_at(self.prepared(Conversation(EXCHANGE)), 2 if self.system else 1))
        return tuple(sorted({self.markers.ids[marker] for marker, _ in self.markers.split(written) if marker}))

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The token that ends an answer, and what the template writes after it."""
        closing = self.template.closing
        last = self._first_markers(closing)
        if not last:
            return self.tokenizer.config["eos_token"], closing
        # Of several in a row, one may close the text and another the whole conversation.
        between = self._first_markers(self._three_turns.partition(ANSWER)[2])
        stops = self.stated_end_ids | {self.tokenizer.end_id}
        end = next((marker for marker in last if marker in between and self.markers.ids[marker] in stops), last[0])
        return end, closing.partition(end)[2]

    def _first_markers(self, text: str) -> list[str]:
        """The first marker in a text, and those that follow it directly."""
        adjacent = []
        for marker, rest in self.markers.split(text)[1:]:
            adjacent.append(marker)
            if rest:
                break
        return adjacent

    @cached_property
    def _three_turns(self) -> str:
        return self.template.render(Conversation((*EXCHANGE, turn(USER, SEQUEL))))

    @cached_property
    def _thinks_in_markers(self) -> bool:
        return END_THINK in self.markers.ids and END_THINK in self.template.source

    def _shielded(self, message: Message) -> Message:
        shield = self.markers.shield
        shielded = {key: value if key == "role" else shield(value) for key, value in message.items()}
        if self._thinks_in_markers and message["role"] == ASSISTANT and (found := _THINKING.match(message["content"])):
            # The template looks for this pair of tags, to tell the thinking from the answer.
            shielded["content"] = THINK + shield(found[1]) + END_THINK + shield(found[2])
        return shielded


def is_finetuned(folder: Path) -> bool:
    """Whether the model in a folder was trained on conversations by stoker."""
    return (folder / FILE_NAME).is_file()


def stated_end_ids(folder: Path) -> frozenset[int]:
    """The tokens at which a model's generation_config.json says to stop."""
    path = folder / "generation_config.json"
    ends = read_json(path).get("eos_token_id") if path.exists() else None
    return frozenset(end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int))


def _read_remembered(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    stored = read_json(path)
    check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
    for name in _REMEMBERED:
        if not isinstance(stored.get(name), str | None):
            raise InputError(f'{path} needs text or null for "{name}". Restore it from a copy.')
    return {name: stored.get(name) for name in _REMEMBERED}


def _read_template(file: PathLike) -> str:
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise InputError(f"--chat-template {file} is larger than 1 MB, so it is no template. Check the path.")
        if path.suffix.lower() == ".json":
            source = stated_source(read_json(path).get("chat_template"))
        else:
            source = stated_source(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read --chat-template {file}: {error.strerror}. Give a Jinja file.") from error
    except UnicodeError as error:
        raise InputError(f"--chat-template {file} is not UTF-8 text. Save it as UTF-8.") from error
    if source is None:
        raise InputError(f"--chat-template {file} holds no template. Give a Jinja file, or a tokenizer_config.json.")
    return source
