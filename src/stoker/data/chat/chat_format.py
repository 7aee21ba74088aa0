"""How conversations are put to a model, and `chat.json`, which keeps in its folder what the template does not."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from stoker.data.chat.columns import Columns
from stoker.data.chat.extensions import PARTS, defaults_preamble, extend
from stoker.data.chat.markers import ID, Markers
from stoker.data.chat.messages import ASSISTANT, SYSTEM, USER, Conversation, Message, parse_tools, turn
from stoker.data.chat.replies import CALL_ID, NAME, CallForm, ReplyParser
from stoker.data.chat.round_trip import examples_of_each_kind
from stoker.data.chat.template import (
    ANSWER,
    END_THINK,
    EXCHANGE,
    SEQUEL,
    THINK,
    THINKING,
    Template,
    plain_source,
    stated_source,
)
from stoker.data.readers import some_of
from stoker.data.tokenizer import Tokenizer
from stoker.runtime.errors import InputError, check_format_version, naming
from stoker.runtime.files import PathLike, read_json, write_json

FILE_NAME = "chat.json"
FORMAT_VERSION = 2
MAX_TEMPLATE_BYTES = 2**20
MOST_KNOWN_TOOLS = 64

# Templates put these together from a role's name, or have no use for them, but no user has added them.
_STRUCTURAL = re.compile(r"\W*(system|developer|user|assistant|tool|observation|(begin|start|end).?of.?text)\W*")
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}, "id": "call00001"}


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer with a chat template. Training, scoring and generating all get their prompts here."""

    tokenizer: Tokenizer
    template: Template
    system: str | None = None
    """The system turn of conversations that have none."""
    tools: tuple[dict[str, Any], ...] = ()
    """The tools of conversations that have none."""
    known_tools: tuple[dict[str, Any], ...] = ()
    """Every tool that training showed, if those were few. Ollama needs their text."""
    columns: Columns = field(default_factory=lambda: Columns(is_remembered=True))
    """Those that were trained on, to be tried on other tables."""
    stated_end_ids: frozenset[int] = frozenset()
    """The end tokens in the model's generation_config.json."""
    notes: tuple[str, ...] = ()
    """Sentences on how it differs from the model's own."""

    @classmethod
    def load(
        cls,
        folder: Path,
        *,
        template_file: PathLike | None = None,
        system: str | None = None,
        tools_file: PathLike | None = None,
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
        chat = _with_remembered(cls(tokenizer, Template(source, tokens, today or date.today())), folder / FILE_NAME)
        template = replace(chat.template, source=source.removeprefix(defaults_preamble(chat.system, chat.tools)))
        try:
            template.check()
        except InputError as error:
            template = template.preceded_by(PARTS.source)
            notes.append(PARTS.note)
            try:
                template.check()
            except InputError:
                remedy = "Mend it." if template_file else "Give `stoker finetune` a --chat-template of your own."
                raise InputError(f"{template_file or folder}: {error} {remedy}") from error
        chat = replace(chat, template=template, stated_end_ids=stated_end_ids(folder), notes=tuple(notes))
        chat = chat if tools_file is None else replace(chat, tools=_read_tools(tools_file))
        return (chat if system is None else replace(chat, system=system)).extended_for([])

    @property
    def saved_template(self) -> str:
        """The template for other programs, which gives the remembered system turn and tools by default."""
        return defaults_preamble(self.system, self.tools) + self.template.source

    def save(self, folder: Path) -> None:
        """Write the tokenizer, with the template where transformers looks for it, and chat.json."""
        self.tokenizer.with_config(chat_template=self.saved_template).save(folder)
        remembered = {
            "system": self.system,
            "tools": self.tools,
            "known_tools": self.known_tools,
            "prompt_field": self.columns.prompt,
            "response_field": self.columns.response,
            "is_whole_prompt": self.columns.is_whole_prompt,
        }
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **remembered})

    def save_end_ids(self, folder: Path) -> None:
        """Add the tokens that end an answer to a generation_config.json, so that transformers stops at them too."""
        path = folder / "generation_config.json"
        write_json(path, read_json(path) | {"eos_token_id": sorted(self.end_ids | stated_end_ids(folder))})

    def remembering(self, conversations: Sequence[Conversation], *, keep_system: bool) -> "ChatFormat":
        """The format whose defaults are the system turn and the tools that all of these conversations share."""
        first = conversations[0]
        system = _system_text(first)
        if keep_system or not system or any(_system_text(other) != system for other in conversations):
            system = self.system
        # Equal lists of tools are mostly one object.
        lists = list({id(conversation.tools): conversation.tools for conversation in conversations}.values())
        tools = first.tools if first.tools and all(other == first.tools for other in lists) else self.tools
        known = {json.dumps(tool, default=str): tool for tool in chain(self.known_tools, *lists)}
        known_tools = tuple(known.values()) if len(known) <= MOST_KNOWN_TOOLS else ()
        parts = [
            name for name, is_new in (("system turn", system != self.system), ("tools", tools != self.tools)) if is_new
        ]
        notes = [f"Every row has the same {name}, which the model will get by default." for name in parts]
        return replace(self, system=system, tools=tools, known_tools=known_tools, notes=(*self.notes, *notes))

    def extended_for(self, conversations: Sequence[Conversation]) -> "ChatFormat":
        """The format whose template loses no part of these conversations, and that knows the tokens which they use."""
        with_defaults = [Conversation(EXCHANGE)] if self.system or self.tools else []
        examples = examples_of_each_kind(map(self.with_defaults, chain(with_defaults, conversations)))
        template, notes = extend(self.template, examples)
        chat = replace(self, template=template, notes=(*self.notes, *notes)) if notes else self
        return chat._with_tokens_of(conversations) if conversations else chat

    def with_defaults(self, conversation: Conversation) -> Conversation:
        """The conversation with the remembered system turn and tools, unless it has its own."""
        messages = conversation.messages
        if self.system and not (messages and messages[0]["role"] == SYSTEM):
            messages = (turn(SYSTEM, self.system), *messages)
        elif conversation.tools or not self.tools:
            return conversation
        return Conversation(messages, conversation.tools or self.tools, conversation.place)

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens after which the assistant generates its next turn."""
        return self.ids_of(self.template.render(self.prepared(conversation), prompt=True))

    def ids_of(self, rendered: str) -> list[int]:
        """The tokens of what the template wrote."""
        pieces = self.markers.split(rendered)
        encoded = self.markers.encode(pieces)
        return np.frombuffer(b"".join(encoded[piece] for piece in pieces), ID).tolist()

    def prepared(self, conversation: Conversation) -> Conversation:
        """The conversation as the template gets it: with the defaults, and with no marker in its text."""
        conversation = self.with_defaults(conversation)
        tools = conversation.tools
        if tools and self._shielded_tools[0] is not tools:
            self._shielded_tools[:] = tools, tuple(self.markers.shield(tools))
        messages = tuple(map(self._shielded, conversation.messages))
        return Conversation(messages, tools and self._shielded_tools[1], conversation.place)

    def split_at(self, prepared: Conversation, position: int) -> tuple[str, str]:
        """The prompt of an assistant's turn, and what the model is to generate after it, up to its end token."""
        prompt, written = self.template.split_at(prepared, position)
        return prompt, self.up_to_end(written, prepared.messages[position])

    def up_to_end(self, written: str, message: Message) -> str:
        """What the template wrote for an assistant's turn, so that it ends with the token at which a model stops."""
        end, trailer = self._ending
        written = written.removesuffix(trailer)
        if written.endswith(end):
            return written
        pieces = self.markers.split(written)
        marker, rest = pieces[-1]
        # A call may end with a token of its own, as Llama 3's <|eom_id|>.
        if marker and not rest.strip() and (marker == end or "tool_calls" in message):
            return written.removesuffix(rest)
        return written + end

    @cached_property
    def markers(self) -> Markers:
        added = {token["content"] for token in self.tokenizer.definition["added_tokens"]} - {THINK, END_THINK}
        return Markers(self.tokenizer, {token for token in added if token.strip() and token in self._three_turns})

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The tokens that end an answer."""
        ends = {self.markers.ids[self._ending[0]], self.tokenizer.end_id, *self.stated_end_ids}
        calling = Conversation((EXCHANGE[0], turn(ASSISTANT, "") | {"tool_calls": [CALL]}))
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
    def call_form(self) -> CallForm | None:
        """How the template writes calls, with its special tokens. None if it does not, or in an unknown form."""
        form, opening = CallForm.learn(self._written_calls), self._opening
        if form and opening.strip() and form.head.startswith(opening):
            return replace(form, head=form.head.removeprefix(opening), follows_opening=True)
        return form

    @cached_property
    def replies(self) -> ReplyParser:
        """Finds the reasoning and the calls in the text of an answer."""

        def shown(calls: list[dict[str, Any]]) -> str:
            return self.tokenizer.decode(self.ids_of(self._written_calls(calls).removeprefix(self._opening)))

        return ReplyParser(CallForm.learn(shown))

    @cached_property
    def _opening(self) -> str:
        return self.split_at(Conversation(EXCHANGE), 1)[1].partition(ANSWER)[0]

    def _written_calls(self, calls: list[dict[str, Any]]) -> str:
        """A turn that calls a tool with each of these arguments, without the token that ends it."""
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": NAME, "description": "", "parameters": parameters}}
        made = [CALL | {"id": CALL_ID, "function": {"name": NAME, "arguments": arguments}} for arguments in calls]
        _, written = self.split_at(Conversation((EXCHANGE[0], turn(ASSISTANT, "") | {"tool_calls": made}), (tool,)), 1)
        return written.removesuffix(self.markers.split(written)[-1][0])

    def _with_tokens_of(self, conversations: Iterable[Conversation]) -> "ChatFormat":
        """A special token that marks no turn is one that the user added to say something.

        Where the rows spell one, it loses its flag. It is then one token, and every program shows it in an answer.
        """
        spelt = {token for row in conversations for text in row.texts() for token in self.markers.spelt_in(text)}
        marking = " ".join([self.template.source, self._three_turns, *self.template.tokens.values()])
        own = {token for token in spelt if token not in marking and not _STRUCTURAL.fullmatch(token)}
        if not (own := {token for token in own if self.markers.ids[token] not in self.end_ids}):
            return self
        definition = self.tokenizer.definition
        added = [
            token | {"special": False} if token["content"] in own else token for token in definition["added_tokens"]
        ]
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition | {"added_tokens": added}))
        note = f"The rows use the special tokens {some_of(sorted(own))}. Each is one token, and is shown in answers."
        return replace(self, tokenizer=Tokenizer(backend, self.tokenizer.config), notes=(*self.notes, note))

    @cached_property
    def _shielded_tools(self) -> list[tuple[dict[str, Any], ...]]:
        """The latest tools as given and as shielded. The next row usually has the same."""
        return [(), ()]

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
        of_turn = [marker for marker in last if marker in between] or last[:1]
        end = next((marker for marker in of_turn if self.markers.ids[marker] in stops), of_turn[-1])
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
        if len(message) == 2 and shield(message["content"]) is message["content"]:
            return message
        shielded = {key: value if key == "role" else shield(value) for key, value in message.items()}
        if self._thinks_in_markers and message["role"] == ASSISTANT and (found := THINKING.match(message["content"])):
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


def _system_text(conversation: Conversation) -> str | None:
    opening = takewhile(lambda message: message["role"] == SYSTEM, conversation.messages)
    return "\n\n".join([message["content"] for message in opening])


def _with_remembered(chat: ChatFormat, path: Path) -> ChatFormat:
    if not path.exists():
        return chat
    stored = read_json(path)
    check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
    for name in ("system", "prompt_field", "response_field"):
        if not isinstance(stored.get(name), str | None):
            raise InputError(f'{path} needs text or null for "{name}". Restore it from a copy.')
    is_whole = bool(stored.get("is_whole_prompt", True))
    columns = Columns(stored.get("prompt_field"), stored.get("response_field"), True, is_whole)
    with naming(str(path)):
        tools, known_tools = (parse_tools(stored.get(name)) for name in ("tools", "known_tools"))
    return replace(chat, system=stored.get("system"), tools=tools, known_tools=known_tools, columns=columns)


def _read_tools(file: PathLike) -> tuple[dict[str, Any], ...]:
    path = Path(file).expanduser()
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise InputError(f"--tools {file} is larger than 1 MB, which no prompt holds. Check the path.")
        listed = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read --tools {file}: {error.strerror}. Give a JSON file.") from error
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"--tools {file} is not valid JSON: {error}. Give a list of tools.") from error
    with naming(f"--tools {file}"):
        return parse_tools(listed.get("tools", listed) if isinstance(listed, dict) else listed)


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
