"""Ollama's Modelfile.

Ollama's templates are Go's, not Jinja. So the model's own template is run on trial conversations, to learn what it
writes between one part of a conversation and the next, and that table is filled into ollama.tmpl.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from itertools import product
from os.path import commonprefix
from typing import Any

import jinja2

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import ASSISTANT, SYSTEM, TOOL, USER, Conversation, Message, turn
from stoker.data.chat.template import END_THINK
from stoker.data.tokenizer import Tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.runtime import console
from stoker.runtime.errors import InputError

# A trial has a letter for each turn: U is the user's, S a later system turn, R a tool's result. These are the parts
# of an assistant's turn.
_ANSWERS = {
    "A": ["answer"],
    "T": ["thought", "answer"],
    "C": ["call"],
    "D": ["call", "call"],
    "B": ["answer", "call"],
    "K": ["thought", "call"],
}
_CHATS = ("U", "UAU", "UAUAU")
_TOOL_LOOPS = ("UCR", "UCRCR", "UCRAU", "UAUCR", "UCRAUCR")
_RARER = ("AU", "UASU", "USU", "UTU", "UDRR", "UBR", "UCRBR", "UCRU", "UKR", "UKRKR", "UKRTU")
_STAND_INS = {"last user": "last turn", "system": "user", "result": "user"}
"""How a part is written where the trials did not show it."""

_SYSTEM_TEXT = "Zq0system"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": name, "parameters": _SCHEMA}} for name in "fg"
)
_VARIABLES = {_SYSTEM_TEXT: "{{- $system }}", "Zq0tools": '{{- template "tools" $.Tools }}', "Zq0id": "{{- $id }}"}


def modelfile(
    gguf_name: str, tokenizer: Tokenizer, chat: ChatFormat | None, keywords: PromptFormat | None, *, adds_start: bool
) -> str | None:
    """The text of the Modelfile that lies beside `gguf_name`. None if Ollama could not build the model's prompts."""
    lines = [f"FROM ./{gguf_name}"]
    if keywords:
        before = ("" if adds_start else tokenizer.tokens[tokenizer.end_id]) + keywords.space
        lines.append(f'TEMPLATE """{_text(before)}{{{{ .Prompt }}}}{_text(keywords.space + keywords.closer)}"""')
    elif chat:
        try:
            template = _GoTemplate(chat, tokenizer.tokens[tokenizer.opening_ids[0]] if adds_start else "")
        except (InputError, ValueError):
            console.say("There is no Modelfile: Ollama's template language cannot express this model's chat template.")
            return None
        lines += ["PARAMETER temperature 0", f'TEMPLATE """{template.source()}"""']
        # The template holds the system prompt too, so one that a Modelfile cannot spell is not lost.
        if chat.system and _can_quote(chat.system):
            lines.append(f'SYSTEM """{chat.system}"""')
        ends = (tokenizer.tokens.get(end, "") for end in sorted(chat.end_ids))
        lines += [f'PARAMETER stop """{end}"""' for end in ends if end and _can_quote(end)]
    # Ollama's default of 1.1 would change even greedy answers.
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"


class _GoTemplate:
    """A chat template as a table of separators. It raises for one that no such table explains."""

    def __init__(self, chat: ChatFormat, added_start: str) -> None:
        self.chat = chat.extended_for([Conversation((turn(SYSTEM, _SYSTEM_TEXT), turn(USER, "Hi")))])
        self.added_start = added_start
        """Ollama puts it before each prompt itself."""
        self.separators: dict[tuple[str, str, str], str] = {}
        """By what the request has (a system turn, tools), the part before, and the part after."""
        self.tool_format: dict[str, Any] = {}
        self.quotes_results = False

        self._learn(_CHATS, ["", "system"])
        modes = ["", "system"]
        with suppress(InputError, ValueError):
            self._learn_tool_format()
            self._learn(_CHATS + _TOOL_LOOPS, ["tools", "system tools"])
            modes += ["tools", "system tools"]
        self.has_tools = "tools" in modes
        if not self.has_tools and "tool_calls" in chat.template.source:
            console.say("Ollama will refuse tools: its template language cannot express this model's way with them.")
        for trial, mode in product((_TOOL_LOOPS if self.has_tools else ()) + _RARER, modes):
            with suppress(InputError, ValueError):
                self._learn([trial], [mode])

    def source(self) -> str:
        # Go's templates have Jinja's braces.
        environment = jinja2.Environment("<%", "%>", "<<", ">>", trim_blocks=True, autoescape=False)
        environment.filters |= {"go_string": _go_string, "go_text": _text}
        known = self.chat.known_tools
        return environment.from_string(files(__package__).joinpath("ollama.tmpl").read_text("utf-8")).render(
            before=self._before,
            parts={part for _, _, part in self.separators},
            has_tools=self.has_tools,
            shows_text_beside_calls=not self.has_tools or ("tools", "answer", "name") in self.separators,
            quotes_results=self.quotes_results,
            call_tag=self._call_tag() if self.has_tools else "",
            thinks=END_THINK in self.chat.template.source,
            known_tools={_compact(_as_ollama_sees(tool), for_go=True): _compact(tool["function"]) for tool in known},
            argument_places=_argument_places(known),
            **self.tool_format,
        )

    def _learn_tool_format(self) -> None:
        """Find how the schemas are written: as JSON, whole or only their "function", with some text between two."""
        text = self.chat.template.render(Conversation((turn(USER, "Hi"),), _TOOLS), prompt=True)
        for is_whole, indent in product((True, False), (None, 2, 4)):
            first, second = (json.dumps(tool if is_whole else tool["function"], indent=indent) for tool in _TOOLS)
            if found := re.search(f"{re.escape(first)}(.*?){re.escape(second)}", text, re.DOTALL):
                self.tool_format = {"is_whole": is_whole, "indent": indent, "between": found[1], "sample": found[0]}
                return
        raise ValueError("The template does not write schemas as JSON.")

    def _learn(self, trials: Iterable[str], modes: Iterable[str]) -> None:
        """Add the separators of all these trials, or raise and add none."""
        separators = dict(self.separators)
        for trial, mode in product(trials, modes):
            for key, text in self._separators_in(trial, mode):
                if separators.setdefault((mode, *key), text) != text:
                    raise ValueError("What the template writes between two parts depends on more than those parts.")
        self.separators = separators

    def _separators_in(self, trial: str, mode: str) -> Iterable[tuple[tuple[str, str], str]]:
        messages, parts = _conversation(trial)
        system = [turn(SYSTEM, _SYSTEM_TEXT)] if "system" in mode else []
        conversation = self.chat.prepared(Conversation((*system, *messages), _TOOLS if "tools" in mode else ()))
        rest = self.chat.template.render(conversation, prompt=True).removeprefix(self.added_start)
        if "tools" in mode:
            rest = rest.replace(self.tool_format["sample"], "Zq0tools")
        previous, previous_id = "start", ""
        for part, text, call_id in parts:
            if part == "result" and json.dumps(text) in rest:
                self.quotes_results, text = True, json.dumps(text)
            separator, found, rest = rest.partition(text)
            if not found:
                raise ValueError("The template moves or drops a part.")
            yield (previous, part), separator.replace(previous_id or "Zq0id", "Zq0id")
            previous, previous_id = "user" if part in ("last user", "last turn") else part, call_id
        yield (previous, "end"), rest.replace(previous_id or "Zq0id", "Zq0id")

    def _before(self, part: str) -> str:
        """The Go code that writes the separator before a part. Cases that no trial showed get the commonest."""
        column = {
            f"{mode}: {previous}": text
            for wanted in (_STAND_INS.get(part), part)
            for (mode, previous, following), text in self.separators.items()
            if following == wanted
        }
        if part == "end":  # A last turn of the assistant's is continued.
            column |= {f"{mode}: answer": "" for mode, _, _ in self.separators}
        cases = defaultdict(list)
        for key, text in column.items():
            cases[text].append(key)
        usual = max(cases, key=lambda text: sum(not key.endswith("start") for key in cases[text]))
        # Ollama cuts a long conversation from the front, so any part may come first.
        for (mode, previous, following), opening in self.separators.items():
            if (previous, following) == ("start", "user") and f"{mode}: start" not in column:
                cases[opening + usual].append(f"{mode}: start")
        branches = [
            f"if eq (print $mode $previous) {' '.join(map(_go_string, keys))} }}}}{_with_variables(text)}"
            for text, keys in cases.items()
            if text != usual
        ]
        code = "{{- " + "\n{{- else ".join([*branches, "}}" + _with_variables(usual)]) + "{{- end }}"
        kind = "user" if part in ("last user", "last turn") else part
        return (code if branches else _with_variables(usual)) + f'{{{{- $previous = "{kind}" }}}}'

    def _call_tag(self) -> str:
        """The text by which Ollama knows that a call begins."""
        call, answer = (self.separators["tools", "user", part] for part in ("name", "answer"))
        tag = call[len(commonprefix([call, answer])) :].partition("{")[0].strip()  # noqa: RUF071
        return tag if _can_quote(tag) else ""


def _conversation(trial: str) -> tuple[list[Message], list[tuple[str, str, str]]]:
    """A trial's turns, and for each of its parts the kind, a text that no template holds, and the id of its call."""
    messages: list[Message] = []
    parts: list[tuple[str, str, str]] = []
    unanswered: list[dict[str, Any]] = []

    def add(kind: str, form: str = "{}", call_id: str = "") -> str:
        parts.append((kind, form.format(f"Zq{len(parts) + 1}text"), call_id))
        return parts[-1][1]

    for place, letter in enumerate(trial, 1):
        is_past = "U" in trial[place:]
        if letter == "U":
            messages.append(turn(USER, add("user" if is_past else "last user" if trial[place:] else "last turn")))
        elif letter == "S":
            messages.append(turn(SYSTEM, add("system")))
        elif letter == "R":
            call = unanswered.pop(0)
            link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(turn(TOOL, add("result", '{}"!', call["id"])) | link)
        else:
            messages.append(message := turn(ASSISTANT, ""))
            for kind in _ANSWERS[letter]:
                if kind == "answer":
                    message["content"] = add("answer")
                elif kind == "thought":
                    message["reasoning_content"] = add("past thought" if is_past else "thought")
                else:
                    call_id = f"call{len(parts):05}"
                    function = {
                        "name": add("name"),
                        "arguments": json.loads(add("arguments", '{{"x": "{}"}}', call_id)),
                    }
                    unanswered.append({"type": "function", "function": function, "id": call_id})
                    message.setdefault("tool_calls", []).append(unanswered[-1])
    return messages, parts


def _as_ollama_sees(tool: dict[str, Any]) -> dict[str, Any]:
    """Ollama keeps only some keys of a schema, in an order of its own."""

    def kept(schema: Any, *keys: str) -> dict[str, Any]:
        given = {key: schema[key] for key in keys if isinstance(schema, dict) and schema.get(key)}
        free = {key: json.loads(json.dumps(given[key], sort_keys=True)) for key in given.keys() & {"items", "$defs"}}
        return given | free

    def parameter(schema: Any) -> dict[str, Any]:
        seen = kept(schema, "anyOf", "type", "items", "description", "enum", "properties", "required")
        if "anyOf" in seen:
            seen["anyOf"] = [parameter(choice) for choice in seen["anyOf"]]
        if isinstance(seen.get("properties"), dict):
            seen["properties"] = {name: parameter(inner) for name, inner in seen["properties"].items()}
        return seen

    function = tool["function"]
    parameters = {"type": ""} | kept(function.get("parameters"), "type", "$defs", "items", "required")
    properties = parameter(function.get("parameters")).get("properties")
    parameters["properties"] = dict(sorted(properties.items())) if isinstance(properties, dict) else None
    described = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": described}


def _argument_places(tools: Iterable[dict[str, Any]]) -> list[list[str]]:
    """For each place in a call, the "tool argument" that stand there in training. Ollama would sort them by name."""
    places = defaultdict(list)
    for tool in tools:
        schema = tool["function"].get("parameters")
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            names = sorted(schema["properties"], key=lambda name: name not in (schema.get("required") or ()))
            for place, name in enumerate(names if names != sorted(names) else ()):
                places[place].append(f"{tool['function']['name']} {name}")
    return list(places.values())


def _compact(value: Any, *, for_go: bool = False) -> str:
    """JSON without spaces. Go's also escapes what is special in HTML."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda char: rf"\u{ord(char[0]):04x}", text) if for_go else text


def _with_variables(separator: str) -> str:
    pieces = re.split(f"({'|'.join(_VARIABLES)})", separator)
    return "".join(_VARIABLES.get(piece) or _text(piece) for piece in pieces if piece)


def _text(text: str) -> str:
    """A Go action that writes `text` as it is, whatever it holds."""
    return f"{{{{- {_go_string(text)} }}}}"


def _go_string(text: str) -> str:
    escapes = {'"': r"\x22", "\\": r"\\", "\n": r"\n"}  # Three quotes in a row would end the Modelfile's TEMPLATE.
    spelled = (escapes.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return '"' + "".join(spelled) + '"'


def _can_quote(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops what is not printable."""
    return '"""' not in text and all(char.isprintable() or char in "\n\t" for char in text)
