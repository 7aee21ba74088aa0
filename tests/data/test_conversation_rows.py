"""Rows are read as people have them, bad ones are named, and validation shares no conversation with training."""

import csv
import json
import random

import pytest
from chat_samples import WEATHER, assistant, call, stock_ids, stock_tokenizer, system, user, write_tokenizer
from hypothesis import given, strategies as st

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.columns import Columns
from stoker.data.chat.loading import encode_split, read_split, split_rows
from stoker.data.chat.messages import Conversation, sides
from stoker.data.chat.preview import marked
from stoker.data.readers import ReadOptions
from stoker.runtime.errors import InputError
from stoker.runtime.hub import local_folder

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOOD = {"messages": [user("Q"), assistant("A")]}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return ChatFormat.load(write_tokenizer(tmp_path_factory.mktemp("chatml"), "chatml"))


@pytest.fixture
def load(chat, tmp_path, write_rows):
    def load(rows, skip=False, prompt_field=None, response_field=None, val_inputs=(), val_fraction=0, **options):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        read_options = ReadOptions(skip_bad_rows=skip)
        columns = Columns(prompt_field, response_field)
        split, _ = read_split([str(path)], read_options, columns, val_inputs=val_inputs, val_fraction=val_fraction)
        return encode_split(split, chat, read_options, context=1024, **options)

    return load


def brief(data, example):
    """The example with its turns parted by bars, and its targets marked."""
    [sequence] = example
    text = marked(sequence, data.chat.tokenizer).replace("<|im_start|>", "|").replace("<|im_end|>", "")
    return text.replace("\n|", "|").replace("\n", " ")


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (GOOD, "|user Q|assistant [[A]]"),
        ({"Messages": json.dumps(GOOD["messages"]), "source": "x"}, "|user Q|assistant [[A]]"),
        ({"messages": [user([{"type": "text", "text": "Q"}]), assistant("A"), user("?")]}, "|user Q|assistant [[A]]"),
        ({"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "system": "S"}, "|system S|user Q|assistant [[A]]"),
        ({"instruction": "Q", "input": "", "output": "A"}, "|user Q|assistant [[A]]"),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "### Q I ### A"}, "|user Q  I|assistant [[A]]"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, "|user Q  C|assistant [[A]]"),
        (
            {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
            "|user q|assistant [[a]]|user Q|assistant [[A]]",
        ),
        ({"prompt": "Q", "completion": "A"}, "|user Q|assistant [[A]]"),
        (
            {"prompt": [user("q"), assistant("a"), user("Q")], "completion": [assistant("A")]},
            "|user q|assistant a|user Q|assistant [[A]]",
        ),
        ({"messages": [user("Q")], "answer": "A"}, "|user Q|assistant [[A]]"),
        ({"id": 7, "text": "Q", "label": 0}, "|user Q|assistant [[0]]"),
        ({"text": "Q", "label": 0, "label_text": "A"}, "|user Q|assistant [[A]]"),
        ({"Question": "Q", "sql": "A"}, "|user Q|assistant [[A]]"),
        ({"input": "Q", "output": {"a": 1}}, '|user Q|assistant [[{"a": 1}]]'),
    ],
)
def test_conversations_are_read_with_no_flag(load, row, expected):
    data = load([row])
    assert brief(data, data.train[0]) == expected


EARLIER = [user("q"), assistant("a"), user("Q")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER, "chosen": "A", "rejected": "B"},
        {"instruction": "Q", "history": [["q", "a"]], "output": "x", "chosen": "A", "rejected": "B"},
        {"prompt": EARLIER, "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": "q", "chosen": [*EARLIER, assistant("A")], "rejected": [*EARLIER, assistant("B")]},
        {"conversations": EARLIER, "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        {
            "input": {"messages": EARLIER},
            "preferred_output": [assistant("A")],
            "non_preferred_output": [assistant("B")],
        },
        {
            "chosen": "\n\nHuman: q\n\nAssistant: a\n\nHuman: Q\n\nAssistant: A",
            "rejected": "\n\nHuman: q\n\nAssistant: a\n\nHuman: Q\n\nAssistant: B",
        },
    ],
)
def test_a_pairs_targets_are_its_two_answers(load, row):
    data = load([row])
    prompt = "|user q|assistant a|user Q|assistant "
    assert [brief(data, side) for side in data.train[0]] == [prompt + "[[A]]", prompt + "[[B]]"]


def test_openai_and_sharegpt_spell_the_same_calls(load):
    functions = [call(city)["function"] for city in ("Oslo", "Rome")]
    quoted = [{"id": "1", "function": item | {"arguments": json.dumps(item["arguments"])}} for item in functions]
    openai = [user("Q"), assistant(None, tool_calls=quoted), {"role": "tool", "content": "R"}, assistant("A")]
    calls = [("function_call", json.dumps(item)) for item in functions]
    turns = sharegpt(("human", "Q"), *calls, ("observation", "R"), ("gpt", "A"))
    one = load([{"messages": openai, "tools": [WEATHER]}])
    other = load([{"conversations": turns, "tools": json.dumps([WEATHER["function"]])}])
    assert one.fingerprint == other.fingerprint
    assert f"[[<tool_call> {json.dumps(functions[0])} </tool_call> <tool_call>" in brief(one, one.train[0])


def test_a_longer_name_counts_by_its_last_word(load):
    data = load([{"No.": 1, "Category": "C", "Quiz Question": "Q", "Correct Answer": "A", "Answer date": "D"}])
    assert brief(data, data.train[0]) == "|user Q|assistant [[A]]"


def test_a_table_is_asked_about_where_names_do_not_tell(load, tmp_path):
    path = tmp_path / "table.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["english", "french"], ["yes, sir", "oui"], ["no", "non"]])
    with pytest.raises(InputError, match=r'"english", "french".*--prompt-field and --response-field'):
        load(path, skip=True)
    with pytest.raises(InputError, match="Did you mean french"):
        load(path, response_field="frenhc")
    data = load(path, response_field="French")
    assert brief(data, data.train[0]) == "|user yes, sir|assistant [[oui]]"


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        ({"problem": "Q", "solution": "S", "answer": "A"}, "--response-field"),
        ({"instruction": "I", "question": "Q", "answer": "A"}, "--prompt-field"),
        ({"question": "Q", "category": "C", "sql": "A"}, "--response-field"),
        ({"id": 1, "category": "C", "answer": "A"}, "--prompt-field"),
        ({"question": "Q", "reasoning": "It is so for a reason.", "answer": "A"}, "--response-field reasoning,answer"),
        ({"title": "T", "text": "X"}, "--prompt-field"),
        ({"Quiz question": "Q", "Right answer": "A", "Wrong answer": "B"}, "--response-field"),
        ({"text": "X"}, "stoker pretrain"),
    ],
)
def test_columns_that_could_each_be_meant_are_not_guessed(load, row, flag):
    with pytest.raises(InputError, match=flag):
        load([row])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "Hello"}, "not valid JSON"),
        ({"messages": None}, "must be a list of turns"),
        ({"messages": ["Q", "A"]}, 'turn 1 of "messages" has no "role"'),
        ({"messages": [user("Q"), {"role": "asistant", "content": "A"}]}, "Did you mean assistant"),
        ({"messages": [user("Q"), {"role": "assistant"}]}, 'turn 2 of "messages" has no "content"'),
        ({"messages": [user([{"type": "image_url"}]), assistant("A")]}, "image_url"),
        ({"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{x"}])]}, "not valid JSON"),
        (GOOD | {"tools": [{"description": "x"}]}, 'with a "name"'),
        ({"prompt": " ", "completion": "A"}, '"prompt" is empty'),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "pair"),
        ({"mesages": []}, 'which of the fields "mesages"'),
    ],
)
def test_a_bad_row_is_named_by_its_line_or_skipped_and_counted(load, row, cause):
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 2: .*{cause}"):
        load([GOOD, row, GOOD])
    data = load([GOOD, row, GOOD], skip=True)
    assert len(data.train) == 2
    assert "rows.jsonl, line 2" in data.notes[-1]


def test_a_bad_first_row_can_be_skipped_too(load):
    assert len(load([{"note": "exported on Monday"}, GOOD], skip=True).train) == 1


def test_rows_without_a_target_or_an_end_are_counted_and_said(load):
    long = "two and " * 40
    rows = [("Q", "A"), ("Q", ""), (long, "A"), ("Q", long)]
    data = load([{"prompt": prompt, "completion": answer} for prompt, answer in rows], block_size=32)
    assert len(data.train) == 2
    for cause, line in [("no answer", 2), ("cut off at 32 tokens before", 3), ("Cut off at 32 tokens", 4)]:
        assert any(cause in note and f"line {line}" in note for note in data.notes)
    with pytest.raises(InputError, match="Raise --block-size"):
        load([{"prompt": long, "completion": "A"}], block_size=32)


def test_a_system_turn_is_stored_once(load):
    import tracemalloc

    rows = [{"messages": [system("Be brief. " * 250), user(f"Q{index}"), assistant("A")]} for index in range(300)]
    load(rows[:1])
    tracemalloc.start()
    data = load(rows)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < data.train.lengths.sum() * 3  # Each row's own ids would take 4 bytes a token, and its text 3.


def exchanges(questions, answer="a"):
    return Conversation(tuple(turn for question in questions for turn in (user(question), assistant(answer))))


@given(st.lists(st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=3), min_size=2, max_size=60))
def test_no_held_out_conversation_begins_or_continues_a_training_one(questions):
    rows = [exchanges(row) for row in questions]
    train, val = split_rows(rows, 0.3)
    assert train and len(train) + len(val) == len(rows)
    for one in train:
        for other in val:
            shorter = min(len(one.messages), len(other.messages))
            assert one.messages[:shorter] != other.messages[:shorter]


def test_the_split_keeps_a_prompt_on_one_side_whatever_the_order(load):
    spellings = ("Q {}", "q  {}")
    rows = [{"prompt": text.format(n), "chosen": text, "rejected": "B"} for n in range(50) for text in spellings]

    def held_out():
        data = load(rows, val_fraction=None)
        return sorted(row.chosen.messages[0]["content"].split()[1] for row in data.val.rows)

    first = held_out()
    assert len(first) == 10 and len(set(first)) == 5
    random.Random(0).shuffle(rows)
    assert held_out() == first


def test_conversations_that_all_open_with_a_greeting_are_still_split():
    _, val = split_rows([exchanges(["Hi", str(number)]) for number in range(100)], None)
    assert len(val) == 10


def test_training_loses_the_rows_that_a_validation_file_has(load, tmp_path, write_rows):
    val = write_rows(tmp_path / "other.jsonl", [{"prompt": "Q", "completion": "B"}])
    data = load([GOOD, {"messages": [user("R"), assistant("A")]}], val_inputs=[str(val)])
    assert (len(data.train), len(data.val)) == (1, 1)
    assert "also in the validation data" in data.notes[-1]
    with pytest.raises(InputError, match="Every training row"):
        load([GOOD], val_inputs=[str(val)])


@pytest.mark.sweep
@pytest.mark.hub(model=SMOL)
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("wikisql_test.jsonl", 100),
        ("tool_calls.jsonl", 86),
        ("sharegpt_tools.json", 100),
        ("instructions_with_preferences.json", 1094),
    ],
)
def test_real_files_give_the_tokens_of_transformers(shared_data, tmp_path, name, rows):
    chat = ChatFormat.load(local_folder(SMOL, weights=False))
    data = encode_split(
        read_split([str(shared_data / name)], ReadOptions(), Columns())[0], chat, ReadOptions(), context=8192
    )
    assert len(data.train) + len(data.val) == rows
    data.chat.save(tmp_path)
    stock = stock_tokenizer(tmp_path)
    for row, example in zip(data.val.rows[:40], data.val, strict=False):
        conversation = sides(row)[0]
        [sequence] = example.chosen if data.val.is_pairs else example
        said = conversation.messages[: conversation.answers()[-1] + 1]
        assert sequence.ids.tolist() == stock_ids(stock, said, tools=list(conversation.tools) or None)[:-1]
        targets = stock.decode(sequence.ids[sequence.targets]).split("<|im_end|>")[:-1]
        for position, target in zip(conversation.answers(), targets, strict=True):
            message = conversation.messages[position]
            calls = [
                f"<tool_call>\n{json.dumps(item['function'])}\n</tool_call>" for item in message.get("tool_calls", ())
            ]
            assert target == (message["content"] or "\n".join(calls))
        assert all(
            tool["function"]["name"] in stock.decode(sequence.ids[~sequence.targets]) for tool in conversation.tools
        )
