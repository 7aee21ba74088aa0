"""Where a template would lose part of a row, a preamble rewrites that part as plain turns before the template runs.

The preamble is Jinja too. It is saved with the model, so stock transformers builds the prompts that training saw.
llama.cpp runs it as well, and lacks `dict()` and `map()`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from stoker.data.chat.messages import SYSTEM, TOOL, Conversation
from stoker.data.chat.round_trip import can_write, thinking_and_text
from stoker.data.chat.template import Template


@dataclass(frozen=True)
class Extension:
    note: str
    source: str


PARTS = Extension(
    "The chat template reads only content in parts, so it is extended: a text becomes one part.",
    """\
{#- Added by stoker: a text becomes a list of one part. #}
{%- set stoker = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}
    {%- set stoker.turns = stoker.turns + [{'role': message.role, 'content': parts}] %}
{%- endfor %}
{%- set messages = stoker.turns %}
""",
)

_LATER_SYSTEM = Extension(
    "The chat template has only one system turn, so it is extended: others join that one, or a user's turn.",
    """\
{#- Added by stoker: a later system turn joins the first, or the user's turn beside it. #}
{%- set stoker = namespace(turns=[], previous='') %}
{%- for message in messages %}
    {%- set role = 'system' if message.role == 'developer' else message.role %}
    {%- set last = stoker.turns[-1].role if stoker.turns else '' %}
    {%- if (role == 'system' and last in ['system', 'user']) or (role == 'user' and last == 'user'
        and stoker.previous == 'system') %}
        {%- set stoker.turns = stoker.turns[:-1]
            + [{'role': last, 'content': stoker.turns[-1].content + '\\n\\n' + message.content}] %}
    {%- elif role == 'system' %}
        {%- set stoker.turns = stoker.turns + [{'role': 'user' if last else role, 'content': message.content}] %}
    {%- else %}
        {%- set stoker.turns = stoker.turns + [message] %}
    {%- endif %}
    {%- set stoker.previous = role %}
{%- endfor %}
{%- set messages = stoker.turns %}
""",
)

_SYSTEM = Extension(
    "The chat template has no system turn, so it is extended: that text opens the first user turn.",
    """\
{#- Added by stoker: the system turn opens the first user turn. #}
{%- if messages and messages[0].role == 'system' %}
    {%- if messages | length > 1 and messages[1].role == 'user' %}
        {%- set messages = [{'role': 'user', 'content': messages[0].content + '\\n\\n' + messages[1].content}]
            + messages[2:] %}
    {%- else %}
        {%- set messages = [{'role': 'user', 'content': messages[0].content}] + messages[1:] %}
    {%- endif %}
{%- endif %}
""",
)

_TOOLS = Extension(
    "The chat template cannot write these rows' tools or calls, so it is extended: schemas go into the system turn "
    "in <tools>, calls are JSON in <tool_call>, and results are user turns in <tool_response>.",
    """\
{#- Added by stoker: tools, calls and results become text in ordinary turns. #}
{%- set stoker = namespace(turns=[], text='', previous='') %}
{%- if tools %}
    {%- if messages and messages[0].role == 'system' %}
        {%- set stoker.text = messages[0].content + '\\n\\n' %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set stoker.text = stoker.text + 'You can call these tools:\\n<tools>\\n' %}
    {%- for tool in tools %}
        {%- set stoker.text = stoker.text + tool | tojson + '\\n' %}
    {%- endfor %}
    {%- set stoker.text = stoker.text
        + '</tools>\\nTo call one, write:\\n<tool_call>\\n{"name": ..., "arguments": {...}}\\n</tool_call>' %}
    {%- set stoker.turns = [{'role': 'system', 'content': stoker.text}] %}
{%- endif %}
{%- for message in messages %}
    {%- set stoker.text = message.content or '' %}
    {%- for item in message.tool_calls or [] %}
        {%- set call = item.function or item %}
        {%- set stoker.text = stoker.text + ('\\n' if stoker.text else '') + '<tool_call>\\n{"name": '
            + call.name | tojson + ', "arguments": '
            + (call.arguments if call.arguments is string else call.arguments | tojson) + '}\\n</tool_call>' %}
    {%- endfor %}
    {%- if message.role == 'tool' %}
        {%- set stoker.text = '<tool_response>\\n' + stoker.text + '\\n</tool_response>' %}
    {%- endif %}
    {%- set plain = {'role': 'user' if message.role == 'tool' else message.role, 'content': stoker.text} %}
    {%- if stoker.previous == 'tool' and plain.role == 'user' %}
        {%- set plain = {'role': 'user', 'content': stoker.turns[-1].content + '\\n' + stoker.text} %}
        {%- set stoker.turns = stoker.turns[:-1] %}
    {%- elif message.reasoning_content %}
        {%- set plain = {'role': plain.role, 'content': plain.content,
            'reasoning_content': message.reasoning_content, 'thinking': message.reasoning_content} %}
    {%- endif %}
    {%- set stoker.turns = stoker.turns + [plain] %}
    {%- set stoker.previous = message.role %}
{%- endfor %}
{%- set messages = stoker.turns %}
{%- set tools = none %}
""",
)

_THINKING_ON = Extension(
    "The chat template has thinking off by default, and these rows have reasoning, so it is switched on.",
    """\
{#- Added by stoker: the model was trained to think. #}
{%- if enable_thinking is not defined %}
    {%- set enable_thinking = true %}
{%- endif %}
""",
)

_FROM_TAGS = Extension(
    "The chat template has its own form of reasoning, so it is extended: what stands in <think> takes that form.",
    """\
{#- Added by stoker: what stands in <think> is reasoning. #}
{%- set stoker = namespace(turns=[]) %}
{%- for message in messages %}
    {%- if message.role == 'assistant' and not message.tool_calls and '</think>' in (message.content or '') %}
        {%- set parts = message.content.split('</think>') %}
        {%- set thought = parts[0].split('<think>')[-1] | trim %}
        {%- set stoker.turns = stoker.turns + [{'role': 'assistant', 'content': parts[1:] | join('</think>') | trim,
            'reasoning_content': thought, 'thinking': thought}] %}
    {%- else %}
        {%- set stoker.turns = stoker.turns + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = stoker.turns %}
""",
)


def _reasoning_in(tag: str) -> Extension:
    source = """\
{#- Added by stoker: reasoning opens the answer. #}
{%- set stoker = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set text = message.content or '' %}
    {%- if message.reasoning_content %}
        {%- set text = '<TAG>\\n' + message.reasoning_content + '\\n</TAG>\\n\\n' + text %}
    {%- elif message.role == 'assistant' and text is string %}
        {%- set text = text.replace('<think>', '<TAG>').replace('</think>', '</TAG>') %}
    {%- endif %}
    {%- if message.role != 'assistant' %}
        {%- set stoker.turns = stoker.turns + [message] %}
    {%- elif message.tool_calls %}
        {%- set stoker.turns = stoker.turns
            + [{'role': 'assistant', 'content': text, 'tool_calls': message.tool_calls}] %}
    {%- else %}
        {%- set stoker.turns = stoker.turns + [{'role': 'assistant', 'content': text}] %}
    {%- endif %}
{%- endfor %}
{%- set messages = stoker.turns %}
"""
    note = f"The chat template drops reasoning, so it is extended: reasoning opens the answer, in <{tag}>."
    return Extension(note, source.replace("TAG", tag))


# The last is for templates that cut out whatever stands in <think>.
_FOR_REASONING = (_THINKING_ON, _FROM_TAGS, _reasoning_in("think"), _reasoning_in("reasoning"))


def extend(template: Template, examples: Sequence[Conversation]) -> tuple[Template, list[str]]:
    """The least extended template that writes the most of these conversations, and a sentence on each change."""
    best: tuple[Template, list[str]] = template, []
    fewest = len(examples)
    for extensions in _candidates(examples):
        if any(extension.source in template.source for extension in extensions):
            continue
        extended = template.preceded_by("".join(extension.source for extension in extensions))
        failures = 0
        for example in examples:
            if (failures := failures + (not can_write(extended, example))) >= fewest:
                break
        if failures < fewest:
            best = extended, [extension.note for extension in reversed(extensions)]
            fewest = failures
        if not fewest:
            break
    return best


def defaults_preamble(system: str | None, tools: Sequence[dict[str, Any]]) -> str:
    """Jinja that gives a conversation this system turn and these tools, unless it has its own."""
    source = ""
    if system:
        source += (
            "{#- Added by stoker: the system turn that the model was trained with. #}\n"
            "{%- if not messages or messages[0].role not in ['system', 'developer'] %}\n"
            f"    {{%- set messages = {jinja_literal([{'role': SYSTEM, 'content': system}])} + messages %}}\n"
            "{%- endif %}\n"
        )
    if tools:
        source += (
            "{#- Added by stoker: the tools that the model was trained with. #}\n"
            f"{{%- if not tools %}}\n    {{%- set tools = {jinja_literal(tools)} %}}\n{{%- endif %}}\n"
        )
    return source


def _candidates(examples: Sequence[Conversation]) -> Iterator[list[Extension]]:
    """Sets of extensions in the order in which they run. The template's own form of calls is given up last."""
    messages = [message for example in examples for message in example.messages]
    has_tools = any(example.tools for example in examples) or any(
        message["role"] == TOOL or "tool_calls" in message for message in messages
    )
    has_reasoning = any(thinking_and_text(message)[0].strip() for message in messages)
    has_system = any(message["role"] == SYSTEM for message in messages)
    has_later_system = any(message["role"] == SYSTEM for example in examples for message in example.messages[1:])
    for tools, reasoning, system, later_system in product(
        [None, _TOOLS] if has_tools else [None],
        [None, *_FOR_REASONING] if has_reasoning else [None],
        [None, _SYSTEM] if has_system or has_tools else [None],
        [None, _LATER_SYSTEM] if has_later_system else [None],
    ):
        yield [extension for extension in (later_system, reasoning, tools, system) if extension]


def jinja_literal(value: Any) -> str:
    """A JSON value in Jinja. Braces are spaced, as `}}` would end an expression for some lexers."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{jinja_literal(key)}: {jinja_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(jinja_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)
