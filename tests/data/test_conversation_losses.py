"""Nothing of a row is lost in silence: each field is used or named, and each piece of text is in the tokens once."""

import csv
import json
from dataclasses import replace

import pytest
from chat_samples import CHATML, WEATHER, assistant, call, stock_ids, stock_tokenizer, system, user, write_tokenizer
from tokenizers import Tokenizer

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.columns import Columns
from stoker.data.chat.loading import encode_split, questions_in, read_split
from stoker.data.chat.messages import Conversation
from stoker.data.chat.preview import marked
from stoker.data.readers import ReadOptions, find_held_out, read_records
from stoker.generation.chat import ChatPrompter
from stoker.runtime.errors import InputError
from stoker.tasks.finetune import FinetuneSettings

GOOD = {"prompt": "Q", "completion": "A"}
PROSE = "The ferry leaves the north quay at nine on weekdays."
ASKED = "When does the ferry leave?"


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return ChatFormat.load(write_tokenizer(tmp_path_factory.mktemp("chatml"), "chatml"))


@pytest.fixture
def load(chatml, tmp_path, write_rows):
    def load(rows, chat=chatml, skip=False, prompt_field=None, context=1024, **options):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        read_options = ReadOptions(skip_bad_rows=skip)
        split, _ = read_split([str(path)], read_options, Columns(prompt_field), val_fraction=0)
        return encode_split(split, chat, read_options, context=context, **options)

    return load


@pytest.fixture
def with_template(tmp_path):
    def with_template(source, *special_tokens):
        path = write_tokenizer(tmp_path / "model", "chatml", source) / "tokenizer.json"
        backend = Tokenizer.from_file(str(path))
        backend.add_special_tokens(list(special_tokens))
        backend.save(str(path))
        return ChatFormat.load(path.parent)

    return with_template


def brief(data, index=0):
    text = marked(data.train[index][-1], data.chat.tokenizer)
    return " ".join(text.replace("<|im_start|>", "|").replace("<|im_end|>", "").replace("\n|", "|").split())


def write_table(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.mark.parametrize(
    ("header", "cells", "expected", "left_out"),
    [
        ("question,passage,answer", "Q,P,A", "|user Q P|assistant [[A]]", ""),
        ("instruction,input,context,output", "Q,I,C,A", "|user Q I C|assistant [[A]]", ""),
        ("input,context,output", "I,C,A", "|user I C|assistant [[A]]", ""),
        ("System Message,question,answer", "S,Q,A", "|system S|user Q|assistant [[A]]", ""),
        ("ticket_id,text,label", "T-1,Q,A", "|user Q|assistant [[A]]", "field 'ticket_id'"),
        ("Questions,Answers", "Q,A", "|user Q|assistant [[A]]", ""),
        ("Q,A", "Why?,So.", "|user Why?|assistant [[So.]]", ""),
        ("input_text,target_text", "Q,A", "|user Q|assistant [[A]]", ""),
        ("id,dialogue,summary", "1,Ann: Hi,A", "|user Ann: Hi|assistant [[A]]", "field 'id'"),
        ("Nr,Frage,Antwort", "1,Q,A", "|user Q|assistant [[A]]", "field 'Nr'"),
        ("问题,答案", "Q,A", "|user Q|assistant [[A]]", ""),
        ("System Message,User Message,Assistant Message", "S,Q,A", "|system S|user Q|assistant [[A]]", ""),
        ("Agent,Customer Message,Agent Reply", "Ann,Q,A", "|user Q|assistant [[A]]", "field 'Agent'"),
        ("user,question,answer", "ann@example.org,Q,A", "|user Q|assistant [[A]]", "field 'user'"),
        ("text,label,rating,plan", "Q,A,1,Pro", "|user Q|assistant [[A]]", "fields 'rating', 'plan'"),
        ("question,answer,answer_html", f"Q,A,<p>{PROSE}</p>", "|user Q|assistant [[A]]", "field 'answer_html'"),
        (
            "question,answer,Modified",
            "Q,A,Tuesday the 5th of March 2024 at 3:00 PM CET",
            "|user Q|assistant [[A]]",
            "field 'Modified'",
        ),
        ("question,answer,label", "Q,A,true", "|user Q|assistant [[A]]", "field 'label'"),
        ("instruction,input,output", "Q,N/A,A", "|user Q|assistant [[A]]", ""),
        (
            "id,createdAt,category,question,answer",
            "7,2024-05-01,Returns and refunds,Q,A",
            "|user Q|assistant [[A]]",
            "fields 'id', 'createdAt', 'category'",
        ),
    ],
)
def test_each_column_is_used_or_named_as_left_out(load, tmp_path, header, cells, expected, left_out):
    data = load(write_table(tmp_path / "table.csv", header.split(","), *[cells.split(",")] * 3))
    assert brief(data) == expected
    assert [note for note in data.notes if note.startswith("Left out")] == [f"Left out the {left_out}."] * bool(
        left_out
    )


@pytest.mark.parametrize(
    ("row", "rival", "named", "expected"),
    [
        ({"user": "ann@example.org", "message": "Hi", "reply": "A"}, "message", "message", "|user Hi|"),
        ({"user": "ann@example.org", "body": ASKED, "reply": "A"}, "body", "body", f"|user {ASKED}|"),
        ({"user": "ann7", "subject": "Refund", "reply": "A"}, "subject", "subject", "|user Refund|"),
        ({"question": "Q", "schema": "t(a,b)", "answer": "A"}, "schema", "question,schema", "|user Q t(a,b)|"),
        ({"question": "Q", "article": PROSE, "answer": "A"}, "article", "article,question", f"|user {PROSE} Q|"),
        ({"question": "Q", "A": "x", "B": "y", "answer": "A"}, "A", "question,A,B", "|user Q x y|"),
        ({"messages": [user("Q"), assistant("A")], "document": PROSE}, "document", "messages", "|user Q|"),
        ({"messages": [user("Q"), assistant("A")], "notes": PROSE}, "notes", "messages,notes", f"|user {PROSE} Q|"),
        (GOOD | {"images": ["door.jpg"]}, "images", "prompt", "|user Q|"),
    ],
)
def test_other_content_is_asked_about_and_the_answer_is_followed(load, row, rival, named, expected):
    with pytest.raises(InputError, match=f'"{rival}".*--prompt-field'):
        load([row])
    assert brief(load([row], prompt_field=named)) == expected + "assistant [[A]]"


def test_a_field_that_only_a_late_row_has_is_asked_about_too(load):
    with pytest.raises(InputError, match=r'line 301: "document"'):
        load([GOOD] * 300 + [GOOD | {"document": PROSE}])


def test_a_column_that_repeats_the_turns_is_no_loss(load):
    data = load([{"prompt": ASKED, "messages": [user(ASKED) | {"name": "Ann"}, assistant(PROSE)]}])
    assert "Left out the fields 'prompt', 'messages.name'." in data.notes


@pytest.mark.parametrize(("good", "bad"), [(True, False), ("TRUE", "FALSE"), (1, 0)])
@pytest.mark.parametrize(
    "form", [lambda answer: GOOD | {"completion": answer}, lambda answer: {"messages": [user("Q"), assistant(answer)]}]
)
def test_answers_that_are_marked_bad_are_left_out_and_counted(load, form, good, bad):
    data = load([form("B") | {"label": bad}, form("A") | {"label": good}, form("C") | {"label": bad}])
    assert (len(data.train), brief(data)) == (1, "|user Q|assistant [[A]]")
    assert any(note.startswith('Left out 2 rows whose "label"') for note in data.notes)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Correct?", "TRUE", "FALSE"),
        ("wasHelpful", "Y", "N"),
        ("label", "desirable", "undesirable"),
        ("User feedback", "", "Thumbs down"),
        ("rating", 1, -1),
        ("is_bad", 0, 1),
        ("rejected", "", "x"),
        ("weight", 0.5, 0.0),
    ],
)
def test_any_of_several_fields_may_mark_an_answer_as_bad(load, name, good, bad):
    data = load([GOOD | {"train": True, name: bad, "completion": "B"}, GOOD | {"train": True, name: good}])
    assert (len(data.train), brief(data)) == (1, "|user Q|assistant [[A]]")
    assert f'"{name}" marks the answer as bad' in data.notes[-1]


def test_a_rating_on_a_scale_marks_no_answer(load):
    assert len(load([GOOD | {"rating": number} for number in range(6)]).train) == 6


@pytest.mark.parametrize("row", [{"email": "ann@example.org", "answer": "A"}, {"question": "Q", "to": "a@example.org"}])
def test_mail_addresses_are_not_taken_for_the_column_that_is_missing(load, row):
    with pytest.raises(InputError, match="no telling"):
        load([row])


def test_an_answer_in_squads_form_is_its_text(load):
    row = {"question": "Q", "context": "C", "answers": {"text": ["A", "B"], "answer_start": [0, 1]}}
    assert brief(load([row])) == "|user Q C|assistant [[A]]"


def test_a_label_that_numbers_classes_marks_no_answer(load):
    assert len(load([GOOD | {"label": number} for number in range(3)]).train) == 3
    with pytest.raises(InputError, match=r"line 251: .*rename"):
        load([GOOD | {"label": number // 250 * 2} for number in range(251)])


@pytest.mark.parametrize(
    "part",
    [
        lambda text: {"type": "text", "value": text},
        lambda text: {"text": text},
        lambda text: {"value": text},
        lambda text: {"type": "text", "text": {"value": text, "annotations": []}},
    ],
)
def test_content_in_parts_is_their_text(load, part):
    data = load([{"system": [part("S")], "messages": [user([part("Q")]), assistant([part("A"), part("B")])]}])
    assert brief(data) == "|system S|user Q|assistant [[AB]]"


def test_parts_may_be_plain_texts_or_stand_alone(load):
    turns = [user({"type": "text", "text": "Q"}), {"role": "model", "parts": ["A", "B"]}]
    row = {"systemInstruction": {"role": "system", "parts": [{"text": "S"}]}, "contents": turns}
    assert brief(load([row])) == "|system S|user Q|assistant [[AB]]"


@pytest.mark.parametrize("answer", [["a", "b"], [{"value": 3}], [{"text": "Ann", "label": 0}], {"parts": [1], "n": 1}])
def test_a_structured_answer_is_not_taken_for_parts(load, answer):
    assert brief(load([{"messages": [user("Q"), assistant(answer)]}])) == f"|user Q|assistant [[{json.dumps(answer)}]]"


OSLO = {"city": "Oslo"}


@pytest.mark.parametrize(
    ("calling", "result"),
    [
        (
            assistant([{"type": "thinking", "thinking": "R"}, {"type": "tool_use", "name": "weather", "input": OSLO}]),
            user([{"type": "tool_result", "content": [{"type": "text", "text": '{"c": 3}'}]}]),
        ),
        (
            {
                "role": "model",
                "parts": [{"text": "R", "thought": True}, {"functionCall": {"name": "weather", "args": OSLO}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"c": 3}}}]},
        ),
        (
            assistant("", reasoning="R", tool_calls=[{"name": "weather", "args": OSLO}]),
            {"role": "tool", "content": {"c": 3}},
        ),
    ],
    ids=["anthropic", "gemini", "langchain"],
)
def test_calls_and_results_are_the_same_in_each_spelling(load, calling, result):
    plain = [assistant("", reasoning_content="R", tool_calls=[call("Oslo")]), {"role": "tool", "content": '{"c": 3}'}]
    one, other = (load([{"messages": [user("Q"), *turns, assistant("A")]}]) for turns in ([calling, result], plain))
    assert brief(one) == brief(other)


def test_a_turn_whose_parts_are_marked_is_context_only(load):
    turns = [user("Q"), assistant([{"type": "text", "text": "B", "train": False}]), user("R"), assistant("A")]
    assert brief(load([{"messages": turns}])) == "|user Q|assistant B|user R|assistant [[A]]"


def test_parts_may_be_reasoning_and_calls(load):
    parts = [{"type": "reasoning", "value": "R"}, {"type": "tool_call", "value": json.dumps(call("Oslo")["function"])}]
    spelt_out = assistant("", reasoning_content="R", tool_calls=[call("Oslo")])
    one, other = (load([{"messages": [user("Q"), answer]}]) for answer in (assistant(parts), spelt_out))
    assert brief(one) == brief(other)


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"train": False}, {"masked": True}, {"loss_weight": 0.0}, {"label": "bad"}]
)
def test_a_turn_that_is_marked_is_context_only(load, mark):
    turns = [user("Q"), assistant("B", **mark), user("R"), assistant("A")]
    assert brief(load([{"messages": turns}])) == "|user Q|assistant B|user R|assistant [[A]]"
    text = brief(
        load(
            [{"messages": [user("Q"), assistant("A"), assistant(None, tool_calls=[call("Oslo")], **mark), *turns[2:]]}]
        )
    )
    assert text.startswith("|user Q|assistant [[A]]|assistant <tool_call>")
    assert text.count("[[") == 2


def test_calls_from_parquet_are_those_from_json_in_the_schemas_order(load, tmp_path):
    import pyarrow.parquet

    properties = {"day": {"type": "string"}, "hour": {"type": "string"}, "port": {"type": "string"}}
    tide = {"name": "tide", "parameters": {"type": "object", "properties": properties, "required": ["hour"]}}
    calls = [{"name": "tide", "arguments": {"port": "quay", "hour": "9"}}, call("Oslo")["function"]]
    rows = [
        {"messages": [user("Q"), assistant("", tool_calls=[{"function": one}])], "tools": json.dumps([tide])}
        for one in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    data = load(tmp_path / "rows.parquet")
    assert data.fingerprint == load(rows).fingerprint
    assert '"arguments": {"hour": "9", "port": "quay"}}' in brief(data)


@pytest.mark.parametrize(
    "row",
    [
        *(
            GOOD | {"completion": value}
            for value in ("#N/A", "#REF!", "#¡VALOR!", "#N/D", "nan", "NULL", float("nan"), None)
        ),
        GOOD | {"prompt": "#N/A"},
        {"messages": [user("Q"), assistant("NULL")]},
        {"messages": [user(" "), assistant("A")]},
        {"messages": [user("Q"), assistant("", tool_calls=[{"name": "weather", "params": OSLO}])]},
        {"messages": [user("Q"), assistant([{"type": "text", "text": "A", "weight": weight} for weight in (0, 1)])]},
        {"messages": [user("Q") | {"images": ["door.jpg"]}, assistant("A")]},
        {"messages": [user([{"text": "Q"}, {"image": {"format": "png"}}]), assistant("A")]},
        GOOD | {"completion": "a " * 500_001},
    ],
)
def test_what_is_missing_or_cannot_be_trained_on_is_a_bad_row(load, row):
    with pytest.raises(InputError, match="line 2"):
        load([GOOD, row])
    assert len(load([GOOD, row], skip=True).train) == 1


def test_a_table_without_a_header_is_told_to_get_one(tmp_path):
    path = write_table(tmp_path / "faq.csv", [ASKED, "At nine."], ["Do you ship abroad?", "Only to Ireland."])
    with pytest.raises(InputError, match="question,answer") as caught:
        read_split([str(path)], ReadOptions.from_settings(FinetuneSettings()), Columns())
    assert "--text-field" not in str(caught.value)


def test_long_rows_are_trained_on_and_only_a_few_may_be_lost_to_the_context(load):
    long = GOOD | {"prompt": "two " * 4200}
    assert load([long] * 6 + [GOOD] * 2, context=8192).train.target_counts.tolist() == [2] * 8
    with pytest.raises(InputError, match=r"6 of 8 rows are longer.*--block-size 4096"):
        load([long] * 6 + [GOOD] * 2, context=4096)
    assert len(load([long] * 6 + [GOOD] * 2, context=4096, block_size=4096).train) == 2
    assert len(load([long] + [GOOD] * 7, context=4096).train) == 7


def test_a_test_split_is_kept_out_of_training_and_need_not_have_answers(tmp_path, write_rows):
    rows = [GOOD | {"prompt": f"Q{number}"} for number in range(40)]
    write_rows(tmp_path / "train.jsonl", rows[:31])
    write_rows(tmp_path / "test.jsonl", rows[30:])
    split, _ = read_split([str(tmp_path)], ReadOptions(), Columns())
    assert (len(split.train), len(split.val), len(split.test)) == (27, 3, 10)
    write_rows(tmp_path / "test.jsonl", [{"prompt": "R"}])
    assert read_split([str(tmp_path)], ReadOptions(), Columns())[0].test == []


THINKING_OFF = """\
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
    {%- set parts = m.content.replace('<think>', '').rpartition('</think>') %}
    {{- '<think>\\n' + (m.reasoning_content or parts[0]) | trim + '\\n</think>\\n' if m.role == 'assistant' }}
    {{- parts[2] | trim + '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' + ('' if enable_thinking else '\\n</think>\\n') if add_generation_prompt }}"""


@pytest.mark.parametrize("answer", [assistant("<think>R</think>A"), assistant("A", reasoning_content="R")])
def test_reasoning_is_trained_once_where_thinking_is_off_by_default(load, with_template, answer):
    data = load([{"messages": [user("Q"), answer]}], with_template(THINKING_OFF))
    assert brief(data) == "|user Q|assistant <think> [[R </think> A]]"


def test_reasoning_that_a_template_writes_only_beside_a_call_is_trained_once(load, with_template):
    calls = "{{ '(' + m.reasoning_content + ')' if m.tool_calls and m.reasoning_content }}"
    calls += "{{ m.tool_calls[0].function.arguments.values() | join if m.tool_calls }}"
    chat = with_template(CHATML.replace("+ m.content + ", "}}" + calls + "{{ m.content + "))
    turns = [
        user("Q"),
        assistant("", reasoning_content="R", tool_calls=[call("Oslo")]),
        {"role": "tool", "content": "T"},
        assistant("A"),
    ]
    assert brief(load([{"messages": turns}], chat)) == "|user Q|assistant [[(R)Oslo]]|tool T|assistant [[A]]"


def test_later_system_turns_reach_the_prompt(load, with_template):
    chat = with_template(
        CHATML.replace(
            "{{ '<|im_start|>' + m", "{% if m.role != 'system' or loop.first %}{{ '<|im_start|>' + m"
        ).replace("{% endfor", "{% endif %}{% endfor")
    )
    turns = [
        system("T"),
        {"role": "developer", "content": "U"},
        user("Q"),
        assistant("A"),
        system("V"),
        user("R"),
        assistant("B"),
    ]
    assert (
        brief(load([{"system": "S", "messages": turns}], chat))
        == "|system S T U|user Q|assistant [[A]]|user V R|assistant [[B]]"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("m.content[:30]", "drops .* from the user's turn"),
        ("m.content * (1 + (loop.index == 3))", "repeats the user's turn"),
    ],
)
def test_a_loss_that_no_extension_mends_stops_the_run(load, with_template, content, cause):
    turns = [user(PROSE), assistant("A"), user("R"), assistant("B")]
    with pytest.raises(InputError, match=f"line 2: the chat template {cause}"):
        load([GOOD, {"messages": turns}], with_template(CHATML.replace("m.content", content)))


def test_a_channels_name_is_no_part_of_the_answer_even_while_it_streams(load, with_template):
    thought = "('<|channel|>plan<|message|>' + m.reasoning_content + '<|pause|>' if m.reasoning_content else '')"
    source = CHATML.replace(
        "+ m.content", f"+ ({thought} + '<|channel|>final<|message|>' if m.role == 'assistant' else '') + m.content"
    )
    chat = with_template(source, "<|channel|>", "<|message|>", "<|pause|>")
    for answer, expected in [
        (assistant("finally"), "finally"),
        (assistant("A", reasoning_content="R"), "<think>\nR</think>\n\nA"),
    ]:
        [(ids, targets)] = load([{"messages": [user("Q"), answer]}], chat).train[0]
        prompt = ChatPrompter(chat).prompt(Conversation((user("Q"),)))
        texts = [prompt.decode(ids[targets][:count].tolist()) for count in range(targets.sum())]
        assert texts[-1] == expected
        assert all(map(expected.startswith, texts))


def test_a_special_token_that_the_user_added_is_one_token_and_those_of_turns_are_counted(load, with_template, tmp_path):
    data = load(
        [GOOD | {"completion": "<glad>A"}, GOOD | {"completion": "A<|im_end|>"}], with_template(CHATML, "<glad>")
    )
    data.chat.save(tmp_path / "saved")
    stock = stock_tokenizer(tmp_path / "saved")
    (ids, targets), (other_ids, other_targets) = data.train[0][0], data.train[1][0]
    assert stock.convert_ids_to_tokens(ids[targets]) == ["<glad>", "A", "<|im_end|>"]
    assert stock.decode(ids[targets], skip_special_tokens=True) == data.chat.tokenizer.decode(ids[targets]) == "<glad>A"
    assert other_ids[other_targets].tolist().count(stock.eos_token_id) == 1
    assert any("marks turns" in note and "1 row" in note and "line 2" in note for note in data.notes)


def test_what_every_row_shares_is_the_saved_templates_default_and_stays_text(chatml, tmp_path):
    text = 'It\'s "{{ 7 * 7 }}" %} #} \\n\r\n灯 🙂'
    tools = (WEATHER | {"function": WEATHER["function"] | {"description": text, "strict": True, "default": None}},)
    rows = [Conversation((system(text), user(question), assistant("A")), tools) for question in "QR"]
    trained = chatml.extended_for(rows)
    trained.remembering(rows, keep_system=False).save(tmp_path)
    loaded, stock = ChatFormat.load(tmp_path), stock_tokenizer(tmp_path)
    assert loaded.template.source == trained.template.source
    expected = trained.prompt_ids(rows[0].before(2))
    assert (
        loaded.prompt_ids(Conversation((user("Q"),)))
        == stock_ids(stock, [user("Q")], add_generation_prompt=True)
        == expected
    )
    own = stock.apply_chat_template([system("Other."), user("Q")], tools=[WEATHER], tokenize=False)
    assert "Other." in own and "灯" not in own
    mixed = trained.remembering([*rows, Conversation((user("Q"), assistant("A")))], keep_system=False)
    assert (mixed.system, mixed.tools) == (None, ())


def test_a_model_reads_new_tables_by_the_columns_that_it_was_trained_on(tmp_path, write_rows):
    def questions(row, columns):
        path = write_rows(tmp_path / "new.jsonl", [row])
        records = read_records(find_held_out([path], ReadOptions()), ReadOptions())
        return [question.messages[-1]["content"] for question in questions_in(records, columns, ReadOptions())]

    path = write_rows(tmp_path / "rows.jsonl", [{"subject": "S", "body": "B", "context": PROSE, "reply": "A"}])
    _, columns = read_split([str(path)], ReadOptions(), Columns("subject,body"))
    assert questions({"body": "B", "subject": "S", "context": PROSE}, columns) == ["S\n\nB"]
    assert questions({"prompt": "Q"}, columns) == ["Q"]
    with pytest.raises(InputError, match='there is no "subject"'):
        questions({"body": "B"}, columns)
    assert questions({"body": "B", "context": "C"}, replace(columns, prompt="body", is_whole_prompt=False)) == [
        "B\n\nC"
    ]
