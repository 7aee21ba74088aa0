"""What a template writes for a turn is parsed back into that turn, whole and as a stream."""

import pytest
from chat_samples import WEATHER, assistant, call, user, write_tokenizer

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation, link_calls
from stoker.data.chat.replies import Reply

TURNS = """{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content }}CALLS{{ '<|im_end|>' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
IN_TAGS = """{% for c in m.tool_calls or [] %}{{ '<call>\\n<function=' + c.function.name + '>\\n' }}
{%- for key, value in c.function.arguments.items() %}{{ '<key=' ~ key ~ '>\\n' ~ value ~ '\\n</key>\\n' }}{% endfor %}
{{- '</function>\\n</call>' }}{% endfor %}"""
IN_A_LIST = """{% if m.tool_calls %}{{ '<|endoftext|>[' }}{% for c in m.tool_calls %}
{{- (c.function | tojson)[:-1] + ', "id": "' + c.id + '"}' + ('' if loop.last else ', ') }}{% endfor %}]{% endif %}"""
AFTER_A_MARKER = """{% for c in m.tool_calls or [] %}
{{- '<|endoftext|>' + c.function.name + '<|endoftext|>' + c.function.arguments | tojson }}{% endfor %}"""
ASKED = Conversation((user("Hi"),), (WEATHER,))


def chat_of(folder, family="chatml", calls=None):
    template = calls and TURNS.replace("CALLS", calls)
    return ChatFormat.load(write_tokenizer(folder, family, template)).extended_for([ASKED])


def parsed(chat, text, **options):
    """Also checks that each beginning of the text gives only beginnings of the parts."""
    whole = chat.replies.parse(text, [WEATHER], **options)
    for end in range(len(text) + 1):
        part = chat.replies.parse(text[:end], [WEATHER], is_whole=False, **options)
        assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning)
    return whole


@pytest.mark.parametrize(
    ("family", "form", "count"),
    [("chatml", None, 2), ("gemma", None, 2), ("llama", None, 1)]
    + [("chatml", form, 2) for form in (IN_TAGS, IN_A_LIST, AFTER_A_MARKER)],
    ids=["extended", "sentencepiece", "bare json", "tags", "list with ids", "hidden marker"],
)
def test_calls_come_back_from_the_templates_own_form(tmp_path, family, form, count):
    chat = chat_of(tmp_path, family, form)
    calls = [call('a "}</tool_call>\nb'), call("12")][:count]
    calls[-1]["function"]["arguments"] |= {"days": [1, 2], "hourly": True}
    link_calls(messages := [user("Hi"), assistant("", tool_calls=calls)])
    _, written = chat.split_at(Conversation(tuple(messages), (WEATHER,)), 1)
    text = chat.tokenizer.decode(chat.ids_of(written)).removesuffix("<end_of_turn>")
    assert parsed(chat, text) == Reply("", "", [each["function"] for each in calls])
    assert chat.replies.parse(text) == Reply("", text, [])
    assert len(parsed(chat, text[:-3]).calls) < count


def test_reasoning_text_and_calls_are_told_apart(tmp_path):
    chat = chat_of(tmp_path)
    made = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    calls = [{"name": "f", "arguments": {}}]
    assert parsed(chat, f"<think>\nMaybe {made}\n</think>\n\nOne moment.\n{made}") == (
        f"Maybe {made}",
        "One moment.",
        calls,
    )
    assert parsed(chat, made.replace("\n", "").replace(" ", "")) == ("", "", calls)
    assert parsed(chat, "Hm.\n</think>\n\nFour.", is_thinking=True) == ("Hm.", "Four.", [])
    assert parsed(chat, "<reasoning>\nHm, and") == ("Hm, and", "", [])
    for text in (
        " a < b <think> \n",
        made.replace("{}", "{1}"),
        made.replace("{}", '{"a": NaN}'),
        made.replace("{}", "3"),
    ):
        assert parsed(chat, text) == ("", text, [])
    assert chat.replies.parse("It is a", [WEATHER], is_whole=False).content == "It is a"
