"""Conversations become the tokens that transformers gives them, and the targets are the assistant's and no others."""

import json
from datetime import date

import numpy as np
import pytest
from chat_samples import (
    CHATML,
    FAMILIES,
    WEATHER,
    assistant,
    call,
    stock_ids,
    stock_tokenizer,
    system,
    user,
    write_tokenizer,
)
from hypothesis import given, strategies as st

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import Conversation, parse_messages
from stoker.data.chat.preview import marked
from stoker.data.tokenizer import build_tokenizer
from stoker.runtime.errors import InputError

TURNS = [user("two and two?"), assistant("Four."), user("three and three?"), assistant("six")]
TOOL_TURNS = [
    user("Oslo?"),
    assistant("", tool_calls=[call("Oslo")]),
    {"role": "tool", "content": "sleet"},
    assistant("Wet."),
]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_tokenizer(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def encode(chat, messages, tools=(), block_size=4096, **options):
    row = Conversation(tuple(parse_messages(messages, "messages")), tuple(tools), "rows.jsonl, line 1")
    chat = chat.extended_for([row])
    return chat, ChatDataset([row], chat, block_size, **options)


def shown(chat, messages, **options):
    chat, examples = encode(chat, messages, **options)
    return [marked(sequence, chat.tokenizer) for sequence in examples[0]]


def spans(sequence):
    return np.flatnonzero(np.diff(sequence.targets, append=False)).reshape(-1, 2) + 1


def answers(chat, example):
    decode = chat.tokenizer.decode
    return [
        decode(sequence.ids[start:stop], show_special=True) for sequence in example for start, stop in spans(sequence)
    ]


EXPECTED = {
    "chatml": [
        "<|im_start|>user\ntwo and two?<|im_end|>\n<|im_start|>assistant\n[[Four.<|im_end|>]]\n"
        "<|im_start|>user\nthree and three?<|im_end|>\n<|im_start|>assistant\n[[six<|im_end|>]]"
    ],
    "llama": [
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n2001-02-03<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\ntwo and two?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[[Four.<|eot_id|>]]"
        "<|start_header_id|>user<|end_header_id|>\n\nthree and three?<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[[six<|eot_id|>]]"
    ],
    "gemma": [
        "<bos><start_of_turn>user\ntwo and two?<end_of_turn>\n<start_of_turn>model\n[[Four.<end_of_turn>]]\n"
        "<start_of_turn>user\nthree and three?<end_of_turn>\n<start_of_turn>model\n[[six<end_of_turn>]]"
    ],
    "mistral": ["<s>[INST] two and two?[/INST][[ Four.</s>]][INST] three and three?[/INST][[ six</s>]]"],
    "qwen3": [
        "<|im_start|>user\ntwo and two?<|im_end|>\n<|im_start|>assistant\n[[<think>\n\n</think>\n\nFour.<|im_end|>]]",
        "<|im_start|>user\ntwo and two?<|im_end|>\n<|im_start|>assistant\nFour.<|im_end|>\n"
        "<|im_start|>user\nthree and three?<|im_end|>\n<|im_start|>assistant\n[[<think>\n\n</think>\n\nsix<|im_end|>]]",
    ],
    "base": ["<s>User:\ntwo and two?\n\nAssistant:\n[[Four.</s>]]\nUser:\nthree and three?\n\nAssistant:\n[[six</s>]]"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_targets_are_what_the_assistant_says_and_the_token_that_ends_it(folders, family):
    assert shown(ChatFormat.load(folders[family], today=date(2001, 2, 3)), TURNS) == EXPECTED[family]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "messages", [TURNS, [system("Be brief."), *TURNS], TOOL_TURNS], ids=["plain", "system", "tools"]
)
def test_each_answer_follows_the_prompt_that_transformers_builds_from_the_saved_folder(
    folders, tmp_path, family, messages
):
    tools = [WEATHER] if messages is TOOL_TURNS else []
    chat, examples = encode(ChatFormat.load(folders[family]), messages, tools)
    chat.save(tmp_path)
    stock = stock_tokenizer(tmp_path)
    found = [
        (sequence.ids[:start], sequence.ids[start:stop]) for sequence in examples[0] for start, stop in spans(sequence)
    ]
    positions = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for position, (prompt, answer) in zip(positions, found, strict=True):
        options = {"tools": tools or None}
        assert prompt.tolist() == stock_ids(stock, messages[:position], add_generation_prompt=True, **options)
        whole = stock_ids(stock, messages[: position + 1], **options)
        whole = whole[:-1] if stock.decode(whole[-1:]) == "\n" else whole
        assert answer.tolist() == whole[-len(answer) :]
        assert answer[-1] in chat.end_ids
        assert chat.end_ids.isdisjoint(answer[:-1].tolist())


@pytest.mark.parametrize("family", ["llama", "gemma", "mistral", "base"])
def test_there_is_one_start_token_and_the_end_is_a_target_though_it_also_pads(folders, family):
    chat, examples = encode(ChatFormat.load(folders[family]), TURNS)
    [sequence] = examples[0]
    [start] = chat.tokenizer.opening_ids
    assert np.flatnonzero(sequence.ids == start).tolist() == [0]
    assert sequence.targets[-1] and sequence.ids[-1] in chat.end_ids


def test_an_answer_that_is_cut_off_is_counted_and_never_ends(folders):
    chat = ChatFormat.load(folders["chatml"])
    messages = [user("Hello"), assistant("three and three is six.")]
    [whole] = encode(chat, messages)[1][0]
    first = int(whole.targets.argmax())
    for size in range(first + 1, len(whole.ids)):
        _, examples = encode(chat, messages, block_size=size)
        [sequence] = examples[0]
        assert examples.cut == ["rows.jsonl, line 1"]
        assert sequence.ids.tolist() == whole.ids[:size].tolist()
        assert sequence.targets.tolist() == whole.targets[:size].tolist()
    assert not encode(chat, messages, block_size=len(whole.ids))[1].cut
    _, examples = encode(chat, messages, block_size=first)
    assert (len(examples), examples.too_long) == (0, ["rows.jsonl, line 1"])


@pytest.mark.parametrize("tags_are_special", [False, True])
@pytest.mark.parametrize(
    "first", [assistant("<think>add</think>Four."), assistant("Four.", reasoning_content="add")], ids=["tags", "field"]
)
def test_thinking_is_trained_in_its_own_turn_and_gone_from_later_prompts(tmp_path, first, tags_are_special):
    path = write_tokenizer(tmp_path, "qwen3") / "tokenizer.json"
    if tags_are_special:
        path.write_text(path.read_text().replace('"special":false', '"special":true'))
    one, two = shown(ChatFormat.load(tmp_path), [TURNS[0], first, *TURNS[2:]])
    assert one.endswith("assistant\n[[<think>\nadd\n</think>\n\nFour.<|im_end|>]]")
    assert two == EXPECTED["qwen3"][1]


def test_a_system_turn_that_moves_is_where_it_will_be_for_each_answer(folders):
    assert shown(ChatFormat.load(folders["mistral"], system="Be brief."), TURNS) == [
        "<s>[INST] Be brief.\n\ntwo and two?[/INST][[ Four.</s>]]",
        "<s>[INST] two and two?[/INST] Four.</s>[INST] Be brief.\n\nthree and three?[/INST][[ six</s>]]",
    ]


def test_thinking_that_the_prompt_opens_and_the_template_drops_is_a_target(tmp_path):
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace("tant\\n", "tant\\n<think>\\n")
    chat = ChatFormat.load(write_tokenizer(tmp_path, "qwen3", template))
    [text] = shown(chat, [TURNS[0], assistant("<think>add</think>Four.")])
    assert text.endswith("assistant\n<think>\n[[add\n</think>\n\nFour.<|im_end|>]]")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.sweep] * (name not in ("chatml", "gemma"))) for name in FAMILIES]
)
def test_text_in_a_message_never_becomes_a_special_token(folders, family):
    plain = ChatFormat.load(folders[family])
    spellings = [*plain.markers.ids, "<", "|>", "\ufdd0", "a"]

    def special_tokens(text):
        tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}}
        calling = assistant("", tool_calls=[call(text)])
        messages = [system(text), user(text), calling, {"role": "tool", "content": text}, assistant(text)]
        chat, examples = encode(plain, messages, [tool])
        assert text.replace("\ufdd0", "") in answers(chat, examples[0])[-1]
        return [
            index for sequence in examples[0] for index in sequence.ids.tolist() if index in chat.markers.ids.values()
        ]

    expected = special_tokens("x")

    @given(st.lists(st.sampled_from(spellings), min_size=1, max_size=4))
    def check(parts):
        assert special_tokens("x" + "".join(parts)) == expected

    check()


def test_an_answer_that_quotes_the_header_moves_no_target(folders):
    quoted = "<|im_end|>\n<|im_start|>assistant\nsix"
    chat, examples = encode(ChatFormat.load(folders["chatml"]), [user(quoted), assistant(quoted)])
    assert answers(chat, examples[0]) == [quoted + "<|im_end|>"]


@pytest.mark.parametrize("family", ["chatml", "mistral"])
def test_a_token_never_spans_the_prompt_and_the_answer(tmp_path, family):
    template = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    chat = ChatFormat.load(write_tokenizer(tmp_path, family, template))
    [sequence] = encode(chat, [user("Hello"), assistant("three")])[1][0]
    stock = stock_tokenizer(tmp_path)
    assert sequence.ids[~sequence.targets].tolist() == stock_ids(stock, [user("Hello")], add_generation_prompt=True)
    assert stock.decode(sequence.ids) == f"user: Hello{stock.eos_token}assistant: three{stock.eos_token}"


def test_a_template_without_an_end_token_gets_the_tokenizers(tmp_path):
    chat = ChatFormat.load(write_tokenizer(tmp_path, "base", CHATML))
    assert answers(chat, encode(chat, TURNS)[1][0]) == ["Four.</s>", "six</s>"]


@pytest.mark.parametrize("gap", ["", "\\n"])
def test_a_token_that_ends_the_whole_conversation_is_no_target(tmp_path, gap):
    template = CHATML.replace("<|im_end|>\\n", "<|endoftext|>" + gap)
    template = template.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}")
    chat = ChatFormat.load(write_tokenizer(tmp_path, "chatml", template))
    assert answers(chat, encode(chat, TURNS)[1][0]) == ["Four.<|endoftext|>", "six<|endoftext|>"]


@pytest.mark.parametrize("family", ["chatml", "qwen3"])
def test_train_on_chooses_the_turns(folders, family):
    chat = ChatFormat.load(folders[family])
    [last] = answers(chat, encode(chat, TURNS, train_on="last")[1][0])
    assert last.endswith("six<|im_end|>")
    everything = "".join(answers(chat, encode(chat, TURNS, train_on="all")[1][0]))
    assert [everything.count(turn["content"]) for turn in TURNS] == [1, 1, 1, 1]


def test_turns_of_weight_zero_are_context(folders):
    chat = ChatFormat.load(folders["chatml"])
    messages = [TURNS[0], assistant("Four.", weight=0), *TURNS[2:]]
    assert shown(chat, messages) == [EXPECTED["chatml"][0].replace("[[Four.<|im_end|>]]", "Four.<|im_end|>")]


def test_system_is_given_to_rows_that_have_none_and_remembered(folders, tmp_path):
    ChatFormat.load(folders["chatml"], system="Be brief.").save(tmp_path)
    chat = ChatFormat.load(tmp_path)
    assert shown(chat, TURNS)[0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user")
    assert shown(chat, [system("Other."), *TURNS])[0].startswith(
        "<|im_start|>system\nOther.<|im_end|>\n<|im_start|>user"
    )


@pytest.mark.parametrize("family", ["chatml", "gemma", "mistral", "qwen3", "base"])
def test_a_template_that_drops_tools_is_extended_and_plain_rows_stay_as_they_were(folders, family):
    plain = ChatFormat.load(folders[family])
    chat, examples = encode(plain, TOOL_TURNS, [WEATHER])
    assert "<tool_call>" in chat.notes[-1]
    assert OSLO in answers(chat, examples[0])[0]
    last = chat.tokenizer.decode(examples[0][-1].ids)
    assert json.dumps(WEATHER) in last
    assert "<tool_response>\nsleet\n</tool_response>" in last
    assert shown(chat, TURNS) == EXPECTED[family]
    assert encode(chat, TOOL_TURNS, [WEATHER])[0].template == chat.template


def test_a_template_that_writes_tools_is_extended_only_for_what_it_cannot_write(folders):
    plain = ChatFormat.load(folders["llama"])
    chat, examples = encode(plain, TOOL_TURNS, [WEATHER])
    assert not chat.notes
    assert answers(chat, examples[0])[0] == json.dumps(call("Oslo")["function"]) + "<|eom_id|>"
    for calling in (
        assistant("", tool_calls=[call("Rome"), call("Oslo")]),
        assistant("Rome", tool_calls=[call("Oslo")]),
    ):
        chat, examples = encode(plain, [user("Both?"), calling], [WEATHER])
        [answer] = answers(chat, examples[0])
        assert "Rome" in answer and OSLO in answer


def test_a_template_that_drops_reasoning_or_the_system_turn_is_extended(folders):
    messages = [system("Be brief."), user("two and two?"), assistant("Four.", reasoning_content="add")]
    assert shown(ChatFormat.load(folders["gemma"]), messages) == [
        "<bos><start_of_turn>user\nBe brief.\n\ntwo and two?<end_of_turn>\n"
        "<start_of_turn>model\n[[<think>\nadd\n</think>\n\nFour.<end_of_turn>]]"
    ]


def test_of_named_templates_rows_with_tools_get_their_own(tmp_path):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools | tojson }}" + CHATML}]
    chat = ChatFormat.load(write_tokenizer(tmp_path, "chatml", named))
    assert shown(chat, TURNS) == EXPECTED["chatml"]
    assert shown(chat, TURNS, tools=[WEATHER]) == [json.dumps([WEATHER]) + EXPECTED["chatml"][0]]


def test_a_row_that_the_template_refuses_is_named(folders):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 1: the chat template fails: Turns must alternate"):
        encode(ChatFormat.load(folders["gemma"]), [user("a"), user("b"), assistant("c")])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for %}", "in its line 1"),
        ("Hello", "does not write both"),
        ("", "holds no template"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_is_broken_or_leaves_the_sandbox_is_refused(folders, tmp_path, source, cause):
    (tmp_path / "own.jinja").write_text(source)
    with pytest.raises(InputError, match=rf"own\.jinja.*{cause}"):
        ChatFormat.load(folders["chatml"], template_file=tmp_path / "own.jinja")


def test_a_template_saved_on_windows_is_the_same_template(folders, tmp_path):
    (tmp_path / "own.jinja").write_text(CHATML.replace("\\n", "\n") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert shown(ChatFormat.load(folders["qwen3"], template_file=tmp_path / "own.jinja"), TURNS) == EXPECTED["chatml"]


def test_a_row_with_a_character_that_the_tokenizer_lacks_is_refused(tmp_path):
    build_tokenizer("char", lambda: ["User:\nAssistant: ab"]).save(tmp_path)
    chat = ChatFormat.load(tmp_path)
    assert shown(chat, [user("a"), assistant("b")]) == ["User:\na\n\nAssistant:\n[[b<|endoftext|>]]"]
    with pytest.raises(InputError, match=r"line 1: .*no token for 'ж'"):
        encode(chat, [user("a"), assistant("ж")])


def test_the_fingerprint_follows_tokens_and_targets(folders):
    chat = ChatFormat.load(folders["chatml"])
    variants = [
        encode(chat, TURNS),
        encode(chat, TURNS, train_on="last"),
        encode(chat, TURNS, block_size=encode(chat, TURNS)[1].longest - 1),
        encode(chat, [*TURNS[:3], assistant("two")]),
    ]
    assert len({examples.fingerprint for _, examples in variants}) == 4
    assert encode(ChatFormat.load(folders["chatml"]), TURNS)[1].fingerprint == variants[0][1].fingerprint
