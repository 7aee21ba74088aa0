"""Chat templates: rendering one in transformers' sandbox, and finding by experiment how it writes an answer."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from stoker.data.chat.messages import ASSISTANT, USER, Conversation, turn
from stoker.runtime.errors import InputError

# Texts that no template holds, so that they can be found in what it writes.
QUESTION, ANSWER, SEQUEL = "Zq1question", "Zq2answer", "Zq3sequel"
EXCHANGE = (turn(USER, QUESTION), turn(ASSISTANT, ANSWER))
THINK, END_THINK = "<think>", "</think>"
THINKING = re.compile(rf"\s*{THINK}(.*?){END_THINK}(.*)", re.DOTALL)
_CLOCK = re.compile(r"""\bstrftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")

# Only tokens that a base model has been trained on: LoRA could not teach it to write new ones.
_PLAIN = """\
{%- for message in messages %}
    {{- message.role | capitalize + ':\\n' + message.content }}
    {{- eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\\n' }}
{%- endif %}"""


def plain_source(opening: str) -> str:
    """The template of a model that has none. `opening` is what its tokenizer puts before every text."""
    return (f"{{{{- {json.dumps(opening, ensure_ascii=False)} }}}}\n" if opening else "") + _PLAIN


def stated_source(stated: Any) -> str | None:
    """The template in a tokenizer's settings. Of several named ones, transformers takes `tool_use` for tools."""
    if isinstance(stated, list):
        stated = {item.get("name"): item.get("template") for item in stated if isinstance(item, dict)}
    if not isinstance(stated, dict):
        return stated if isinstance(stated, str) and stated.strip() else None
    default = stated_source(stated.get("default"))
    for_tools = stated_source(stated.get("tool_use"))
    if default is None or for_tools is None:
        return default or for_tools
    branches = (source.removesuffix("\n") for source in (for_tools, default))
    return "{{% if tools %}}\n{}{{{{ '' }}}}{{% else %}}\n{}{{{{ '' }}}}{{% endif %}}".format(*branches)


@dataclass(frozen=True)
class Template:
    """A template with all that it reads besides the conversation."""

    source: str
    tokens: dict[str, str]
    """`bos_token`, `eos_token` and their like."""
    today: date
    """The day that templates such as Llama 3's print."""

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, up to where the assistant begins to generate."""
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            [text], _ = render_jinja_template(
                [list(conversation.messages)],
                tools=list(conversation.tools) or None,
                chat_template=self._dated_source,
                add_generation_prompt=prompt,
                **self._used_tokens,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            line = f" in its line {error.lineno}" if hasattr(error, "lineno") else ""
            cause = str(error).strip().rstrip(".") or type(error).__name__
            raise InputError(f"the chat template fails{line}: {cause:.300}.") from error
        return text

    def check(self) -> None:
        """Refuse a template that cannot write the simplest conversation."""
        if QUESTION not in self.render(Conversation(EXCHANGE[:1]), prompt=True) or ANSWER not in self._exchange:
            raise InputError("the chat template does not write both a user's turn and the assistant's answer.")

    def preceded_by(self, source: str) -> "Template":
        return replace(self, source=source + self.source)

    def exchanges(self, conversation: Conversation, *, only_last: bool = False) -> dict[int, tuple[str, str]]:
        """`split_at` for each answer, by its position."""
        positions = conversation.answers()
        found = {}
        for position in positions[-1:] if only_last else positions:
            if position == positions[-1] or any(
                message["role"] == USER for message in conversation.messages[:position]
            ):
                found[position] = self.split_at(conversation, position)
            else:
                # A greeting before any question: many templates can show it, but cannot ask for it.
                with suppress(InputError):
                    found[position] = self.split_at(conversation, position)
        return found

    def split_at(self, conversation: Conversation, position: int) -> tuple[str, str]:
        """The prompt to which an assistant's turn is the answer, and all that the template writes for that turn."""
        earlier = conversation.before(position)
        prompt = self.render(earlier, prompt=True)
        whole = self.render(conversation.before(position + 1))
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The template tells the past otherwise than it asked, so the turn is found by what changes with it.
        blank = self.render(replace(earlier, messages=(*earlier.messages, EXCHANGE[1])))
        lead = blank.rpartition(ANSWER)[0].removesuffix(self.opening)
        written = whole[len(commonprefix([lead, whole])) :]  # noqa: RUF071
        return prompt, _with_thinking(written, conversation.messages[position], prompt)

    @cached_property
    def opening(self) -> str:
        """What stands between a prompt and the text of its answer, such as Qwen3's empty thinking."""
        asked = self.render(Conversation(EXCHANGE[:1]), prompt=True).rpartition(QUESTION)[2]
        told = self._exchange.rpartition(QUESTION)[2].rpartition(ANSWER)[0]
        return told.removeprefix(asked) if told.startswith(asked) else ""

    @cached_property
    def closing(self) -> str:
        """What follows the text of the last answer."""
        return self._exchange.rpartition(ANSWER)[2]

    @cached_property
    def _used_tokens(self) -> dict[str, str]:
        """transformers copies every argument for each row."""
        return {name: token for name, token in self.tokens.items() if name in self.source}

    @cached_property
    def _dated_source(self) -> str:
        return _CLOCK.sub(lambda call: repr(self.today.strftime(call["format"])), self.source)

    @cached_property
    def _exchange(self) -> str:
        return self.render(Conversation(EXCHANGE))


def _with_thinking(written: str, message: dict[str, Any], prompt: str) -> str:
    """Fit an answer to a prompt that has closed its thinking already, or opens one that the template never writes."""
    if prompt.rstrip().endswith(END_THINK) and END_THINK in written:
        return written.partition(END_THINK)[2].lstrip("\n")
    if not prompt.rstrip().endswith(THINK):
        return written
    if END_THINK in written:
        return written.lstrip().removeprefix(THINK).lstrip("\n")
    thinking = message.get("reasoning_content") or message["content"].rpartition(END_THINK)[0]
    return f"{thinking.strip().removeprefix(THINK).strip()}\n{END_THINK}\n\n{written.lstrip()}"
