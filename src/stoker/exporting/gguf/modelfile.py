"""Ollama's Modelfile. Its templates are Go's, so one is made from what the model's own writes between the turns."""

import re
from dataclasses import dataclass

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import ASSISTANT, SYSTEM, USER, Conversation, turn
from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.runtime import console
from stoker.runtime.errors import InputError

_CONTENT = re.compile(r"Zq\d+text")


def modelfile(
    gguf_name: str, tokenizer: Tokenizer, chat: ChatFormat | None, keywords: PromptFormat | None, *, adds_start: bool
) -> str:
    """The text of the Modelfile that lies beside `gguf_name`."""
    lines = [f"FROM ./{gguf_name}"]
    if keywords:
        before = ("" if adds_start else tokenizer.tokens[tokenizer.end_id]) + keywords.space
        lines.append(f'TEMPLATE """{_text(before)}{{{{ .Prompt }}}}{_text(keywords.space + keywords.closer)}"""')
    elif chat:
        lines += _chat_lines(chat, tokenizer.tokens[tokenizer.opening_ids[0]] if adds_start else "")
    # Ollama's default of 1.1 would change even greedy answers.
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


def _chat_lines(chat: ChatFormat, added_start: str) -> list[str]:
    lines = ["PARAMETER temperature 0"]
    if joints := _Joints.of(chat):
        lines.append(f'TEMPLATE """{joints.go_template(added_start)}"""')
    else:
        console.warn(
            "This chat template does more than put fixed text between turns, so the Modelfile has no TEMPLATE and "
            "Ollama will choose one. llama.cpp uses the model's own."
        )
    # The template holds the system prompt too, so one that a Modelfile cannot spell is not lost.
    if chat.system and _can_quote(chat.system):
        lines.append(f'SYSTEM """{chat.system}"""')
    ends = (chat.tokenizer.tokens.get(end, "") for end in sorted(chat.end_ids))
    return lines + [f'PARAMETER stop """{end}"""' for end in ends if end and _can_quote(end)]


@dataclass(frozen=True)
class _Joints:
    """What a template writes around the texts of a conversation."""

    before_system: str
    after_system: str
    without_system: str
    after_question: str
    after_answer: str
    prompt: str

    @classmethod
    def of(cls, chat: ChatFormat) -> "_Joints | None":
        """None unless they account for conversations of other lengths too."""
        try:
            chat = chat.extended_for([_conversation(SYSTEM, USER)])
            before_system, after_system, question, answer, prompt = _between(chat, SYSTEM, USER, ASSISTANT, USER)
            joints = cls(before_system, after_system, _between(chat, USER)[0], question, answer, prompt)
            trials = [(*first, *(USER, ASSISTANT) * rounds, USER) for first in ((), (SYSTEM,)) for rounds in (0, 2)]
            return joints if all(joints._between(roles) == _between(chat, *roles) for roles in trials) else None
        except (InputError, ValueError):
            return None

    def go_template(self, added_start: str) -> str:
        """Ollama puts `added_start` before each prompt itself."""
        before_system = self.before_system.removeprefix(added_start)
        without_system = self.without_system.removeprefix(added_start)
        return "\n".join(
            [
                "{{- range $i, $message := .Messages }}",
                "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
                '{{- if eq .Role "system" }}',
                f"  {_text(before_system)}{{{{ .Content }}}}{_text(self.after_system)}",
                '{{- else if eq .Role "assistant" }}',
                f"  {{{{- .Content }}}}{{{{ if not $last }}}}{_text(self.after_answer)}{{{{ end }}}}",
                "{{- else }}",
                f"  {{{{- if eq $i 0 }}}}{_text(without_system)}{{{{ end }}}}{{{{ .Content }}}}",
                f"  {{{{- if $last }}}}{_text(self.prompt)}{{{{ else }}}}{_text(self.after_question)}{{{{ end }}}}",
                "{{- end }}",
                "{{- end }}",
            ]
        )

    def _between(self, roles: tuple[str, ...]) -> list[str]:
        after = {SYSTEM: self.after_system, USER: self.after_question, ASSISTANT: self.after_answer}
        first = self.before_system if roles[0] == SYSTEM else self.without_system
        return [first, *(after[role] for role in roles[:-1]), self.prompt]


def _conversation(*roles: str) -> Conversation:
    return Conversation(tuple(turn(role, f"Zq{index}text") for index, role in enumerate(roles)))


def _between(chat: ChatFormat, *roles: str) -> list[str]:
    """The text of a prompt around its turns, which must all be there and in order."""
    conversation = _conversation(*roles)
    text = chat.template.render(chat.prepared(conversation), prompt=True)
    if _CONTENT.findall(text) != [message["content"] for message in conversation.messages]:
        raise ValueError("The template moves or drops a turn.")
    return _CONTENT.split(text)


def _text(text: str) -> str:
    """A Go action that writes `text` as it is, whatever it holds."""
    escapes = {'"': r"\"", "\\": r"\\", "\n": r"\n"}
    spelled = (escapes.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return '{{- "' + "".join(spelled) + '" }}'


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops what is not printable."""
    return '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)
