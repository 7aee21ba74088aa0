"""Where a template would drop part of a row, a preamble rewrites that part as plain turns before the template runs.

The preamble is Jinja too. It is saved with the model, so stock transformers builds the prompts that training saw.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from stoker.data.chat.messages import ASSISTANT, SYSTEM, TOOL, Conversation, Message, turn
from stoker.data.chat.template import ANSWER, EXCHANGE, Template
from stoker.runtime.errors import InputError


@dataclass(frozen=True)
class _Extension:
    note: str
    source: str


_SYSTEM = _Extension(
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

_TOOLS = _Extension(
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
    {%- set stoker.text = stoker.text + 'You can call these tools:\\n<tools>\\n' + tools | map('tojson') | join('\\n')
        + '\\n</tools>\\nTo call one, write:\\n<tool_call>\\n{"name": ..., "arguments": {...}}\\n</tool_call>' %}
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
        {%- set plain = dict(plain, reasoning_content=message.reasoning_content, thinking=message.reasoning_content) %}
    {%- endif %}
    {%- set stoker.turns = stoker.turns + [plain] %}
    {%- set stoker.previous = message.role %}
{%- endfor %}
{%- set messages = stoker.turns %}
{%- set tools = none %}
""",
)

_REASONING = _Extension(
    "The chat template drops reasoning, so it is extended: reasoning opens the answer, in <think>.",
    """\
{#- Added by stoker: reasoning opens the answer. #}
{%- set stoker = namespace(turns=[]) %}
{%- for message in messages %}
    {%- set thought = '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' if message.reasoning_content %}
    {%- set stoker.turns = stoker.turns + [dict(message, content=thought + (message.content or ''))
        if thought else message] %}
{%- endfor %}
{%- set messages = stoker.turns %}
""",
)
_NO_REASONING = _Extension("The chat template removes all reasoning, so that of these rows is left out.", "")

_SYSTEM_TEXT, _THOUGHT, _SCHEMA, _RESULT = "Zq4system", "Zq5thought", "Zq6schema", "Zq7result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_SCHEMAS = ({"type": "function", "function": {"name": "f", "description": _SCHEMA, "parameters": _PARAMETERS}},)


@dataclass
class _Needs:
    """What the rows hold besides questions and answers."""

    system: bool = False
    reasoning: bool = False
    schemas: bool = False
    results: bool = False
    text_beside_call: bool = False
    most_calls: int = 0
    call_id: str = "call00001"

    def add(self, conversation: Conversation) -> None:
        self.schemas |= bool(conversation.tools)
        for message in conversation.messages:
            self.system |= message["role"] == SYSTEM
            self.results |= message["role"] == TOOL
            self.reasoning |= "reasoning_content" in message
            if calls := message.get("tool_calls"):
                self.text_beside_call |= bool(message["content"].strip())
                self.most_calls = max(self.most_calls, len(calls))
                self.call_id = calls[0]["id"]


def extend(template: Template, conversations: Iterable[Conversation]) -> tuple[Template, list[str]]:
    """A template that writes every part of these conversations, and a sentence on each change that this took."""
    needs = _Needs()
    for conversation in conversations:
        needs.add(conversation)
    lacks_tools = not all(_writes(template, *probe) for probe in _tool_probes(needs))
    with_system = Conversation((turn(SYSTEM, _SYSTEM_TEXT), *EXCHANGE))
    with_reasoning = Conversation((EXCHANGE[0], EXCHANGE[1] | {"reasoning_content": _THOUGHT}))
    added = []
    if (needs.system or lacks_tools) and not _writes(template, with_system, [_SYSTEM_TEXT], []):
        added.append(_SYSTEM)
    if lacks_tools:
        added.append(_TOOLS)
    if needs.reasoning and not _writes(template, with_reasoning, [], [_THOUGHT]):
        can_be_added = _writes(template.preceded_by(_REASONING.source), with_reasoning, [], [_THOUGHT])
        added.append(_REASONING if can_be_added else _NO_REASONING)
    for extension in added:
        template = template.preceded_by(extension.source)
    return template, [extension.note for extension in added]


def _tool_probes(needs: _Needs) -> Iterator[tuple[Conversation, list[str], list[str]]]:
    """Conversations that use tools as the rows do, each with what its last prompt and its last answer must show."""
    asking = Conversation(EXCHANGE[:1], _SCHEMAS if needs.schemas else ())
    if needs.schemas:
        yield _followed_by(asking, EXCHANGE[1]), [_SCHEMA], [ANSWER]
    if not needs.most_calls and not needs.results:
        return
    values = ["Zq8first", "Zq9second"][: max(needs.most_calls, 1)]
    functions = [{"name": "f", "arguments": {"x": value}} for value in values]
    calls = [{"type": "function", "function": function, "id": needs.call_id} for function in functions]
    text = ANSWER if needs.text_beside_call else ""
    calling = _followed_by(asking, turn(ASSISTANT, text) | {"tool_calls": calls})
    yield calling, [], [*values, text]
    if needs.results:
        results = [turn(TOOL, _RESULT) | {"name": "f", "tool_call_id": needs.call_id} for _ in calls]
        yield _followed_by(calling, *results, EXCHANGE[1]), [*values, _RESULT], [ANSWER]


def _followed_by(conversation: Conversation, *messages: Message) -> Conversation:
    return replace(conversation, messages=conversation.messages + messages)


def _writes(template: Template, conversation: Conversation, in_prompt: list[str], in_answer: list[str]) -> bool:
    try:
        prompt, answer = template.split_at(conversation, len(conversation.messages) - 1)
    except InputError:
        return False
    return all(text in prompt for text in in_prompt) and all(text in answer for text in in_answer)
