"""Answers get the scores that fit them, and `evaluate` hands back each row."""

import csv
import io
import json
import random
import re

import pytest
from chat_samples import WEATHER, assistant, user, write_model
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import stoker
from stoker.generation.generator import Completion, Generator
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.tasks.finetune.judging import Answer, JudgedAnswers, Turn


def said(text):
    return Turn(text, text)


def calling(*calls):
    return Turn("", "", [{"name": name, "arguments": arguments} for name, arguments in calls])


def scores_of(*pairs, **about):
    return JudgedAnswers([Answer("", expected, own, **about) for expected, own in pairs]).scores()


def test_field_and_argument_f1_are_scikit_learns_mean_over_rows():
    draw = random.Random(0)
    expected, given = (
        [{key: draw.choice("xy") for key in draw.sample("abcde", draw.randint(1, 4))} for _ in range(200)]
        for _ in range(2)
    )
    matrix = MultiLabelBinarizer().fit_transform([map(str, row.items()) for row in expected + given])
    wanted = 100 * f1_score(matrix[:200], matrix[200:], average="samples")
    pairs = list(zip(expected, given, strict=True))
    assert scores_of(*((said(json.dumps(a)), said(json.dumps(b))) for a, b in pairs))["field_f1"] == pytest.approx(
        wanted
    )
    assert scores_of(*((calling(("f", a)), calling(("f", b))) for a, b in pairs))["argument_f1"] == pytest.approx(
        wanted
    )


@pytest.mark.parametrize(
    ("generated", "valid", "f1", "exact"),
    [
        ('{"tags":["b","a"],"n":2.0,"at":{"city":"Rome"}}', 100, 100, 0),
        ('{"tags":["a","b"],"n":2.0,"at":{"city":"Rome"}}', 100, 100, 100),
        ('{"at": {"city": "Oslo"}, "n": 2, "tags": ["a"]}', 100, 100 * 4 / 7, 0),
        ('{"n": "2"}', 100, 0, 0),
        ('{"n": 2', 0, 0, 0),
        ('{"n": NaN}', 0, 0, 0),
        ("2", 0, 0, 0),
        ("[" * 100_000, 0, 0, 0),
    ],
    ids=range(8),
)
def test_json_is_compared_by_what_it_holds(generated, valid, f1, exact):
    scores = scores_of((said('{"at": {"city": "Rome"}, "n": 2, "tags": ["a", "b"]}'), said(generated)))
    assert (scores["valid_json"], scores["field_f1"], scores["exact_match"]) == pytest.approx((valid, f1, exact))


@pytest.mark.parametrize(
    ("generated", "tool", "f1"),
    [
        (calling(("g", {}), ("f", {"a": 1})), 100, 100),
        (calling(("f", {"a": True}), ("g", {})), 100, 50),
        (calling(("f", {"a": 1})), 0, 100 * 2 / 3),
        (calling(("h", {"a": 1})), 0, 0),
        (said("I cannot."), 0, 0),
    ],
)
def test_calls_count_in_any_order_and_arguments_only_for_the_right_tool(generated, tool, f1):
    scores = scores_of((calling(("f", {"a": 1}), ("g", {})), generated))
    assert (scores["tool_acc"], scores["argument_f1"]) == pytest.approx((tool, f1))


def test_a_call_is_right_only_with_all_its_arguments():
    call = calling(("f", {"a": 1, "b": 2}))
    scores = scores_of((call, calling(("f", {"b": 2.0, "a": 1}))), (call, calling(("f", {"a": 1, "b": 3}))))
    assert (scores["call_acc"], scores["tool_acc"], scores["argument_f1"]) == (50, 100, 75)


def test_a_model_that_always_calls_is_found_out():
    call = calling(("f", {}))
    scores = scores_of((call, call), (said("No tool does that."), call), may_call=True)
    assert (scores["tool_acc"], scores["no_call_acc"], scores["exact_match"]) == (100, 0, 50)


def test_labels_get_balanced_accuracy_and_their_confusions():
    expected, given = list("aaaaaabb"), list("aaaaabaa")
    judged = JudgedAnswers([Answer("text", said(a), said(b)) for a, b in zip(expected, given, strict=True)])
    assert judged.scores()["balanced_acc"] == pytest.approx(100 * balanced_accuracy_score(expected, given))
    assert judged.tables()[0].rows[0] == {"expected": "b", "prediction": "a", "rows": 2, "examples": ["text"] * 2}
    assert judged.unfit == ("chrf",)


def test_free_text_gets_sacrebleus_chrf_even_with_a_row_that_is_json():
    from sacrebleu import corpus_chrf

    expected, given = ["card", "cash", "[1]"], ["card", "Cash", "pin"]
    scores = scores_of(*zip(map(said, expected), map(said, given), strict=True))
    assert scores.pop("intervals").keys() == {"exact_match", "ended"}
    assert scores == pytest.approx({"exact_match": 100 / 3, "chrf": corpus_chrf(given, [expected]).score, "ended": 100})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), context=1024)


@pytest.fixture
def answering(monkeypatch):
    """Has any model answer each question as a dict says."""

    def answer_with(answers):
        def generate(self, prompts, options, **_):
            return (Completion(prompt, answers[prompt.text], (1, 2), (0, 0), 1, "stop") for prompt in prompts)

        monkeypatch.setattr(Generator, "generate", generate)

    return answer_with


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def call_of(city):
    return assistant("") | {"tool_calls": [{"function": {"name": "weather", "arguments": {"city": city}}}]}


def written_call(city):
    return f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': {'city': city}})}\n</tool_call>"


@pytest.mark.parametrize("tools", [[{"name": "weather"}], []], ids=["declared", "undeclared"])
def test_calls_are_judged_also_in_the_middle_of_a_row(base, answering, tmp_path, cli, tools):
    whole = [user("In Oslo?"), call_of("Oslo"), {"role": "tool", "content": "rain"}, assistant("Rain.")]
    rows = [{"id": 7, "messages": [user("In Rome?"), call_of("Rome")]}, {"id": 8, "messages": whole}]
    data = write_rows(tmp_path / "calls.jsonl", [row | {"tools": tools} for row in rows])
    answering({"In Rome?": written_call("Rome"), "In Oslo?": written_call("Bergen"), "rain": "Rain."})
    outcome = cli("evaluate", base, data, "--predictions", tmp_path / "out.jsonl")
    assert re.search(r"tool acc +100\.0+\nargument f1 +50\.0+\n", outcome.out)
    assert "chrf" not in outcome.out
    assert "tool acc 34.2 to 100.0" in outcome.err
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["id"], first["prediction"], first["argument_f1"]) == (7, written_call("Rome"), 100)
    assert (second["id"], second["prediction"], second["argument_f1"]) == (8, "Rain.", 0)
    assert second["predicted_calls"] == [{"name": "weather", "arguments": {"city": "Bergen"}}]


def test_a_run_keeps_its_worst_answers_and_the_scores_that_evaluate_gives(base, answering, tmp_path):
    rows = [{"prompt": f"q{n}", "completion": json.dumps({"a": n, "b": "x"})} for n in range(12)]
    answering({f"q{n}": json.dumps({"b": "x", "a": n if n else "wrong"}) for n in range(12)})
    flags = {"max_steps": 1, "precision": "fp32", "log_to": []}
    run = stoker.finetune(rows[4:], val_data=rows[:4], model=base, output_dir=tmp_path / "run", **flags)
    scores = stoker.evaluate(run.best, rows[:4])
    assert (scores["valid_json"], scores["field_f1"], scores["exact_match"]) == (100, 87.5, 75)
    assert run.scores["intervals"] == scores["intervals"]
    assert run.scores.keys() == run.scores_before.keys() == scores.keys()
    closing = (run.path / "log.txt").read_text().partition("On the validation data")[2]
    assert re.search(r"field f1 +87\.5% +87\.5% +47\.7 to 100\.0", closing) and "chrf" not in closing
    page = stoker.report(run.path).read_text(encoding="utf-8")
    assert "<del>0</del>" in page and "<ins>&#34;wrong&#34;</ins>" in page
    assert "1 of 4 answers are not as expected" in page


def test_predictions_keep_every_row_and_column_and_stay_text(base, answering, tmp_path, cli):
    data = tmp_path / "rows.csv"
    data.write_text("id,question,answer,ended\n007,a,yes,Monday\n008,b,,Friday\n009,c,no,Sunday\n")
    answering({"a": "yes", "c": "=1+1"})
    for _ in range(2):  # Earlier predictions are replaced.
        cli("evaluate", base, data, "--predictions", tmp_path / "out.csv", "--skip-bad-rows")
    with (tmp_path / "out.csv").open(newline="") as file:
        written = [(row["id"], row["ended"], row["prediction"], row["exact_match"]) for row in csv.DictReader(file)]
    assert written == [("007", "Monday", "yes", "100.0"), ("008", "Friday", "", ""), ("009", "Sunday", "'=1+1", "0.0")]


@pytest.mark.parametrize("name", ["rows.csv", "other.csv", "out.txt"])
def test_predictions_replace_no_other_file(base, tmp_path, name):
    for each in ("rows.csv", "other.csv"):
        (tmp_path / each).write_text("question,answer\na,b\n")
    with pytest.raises(InputError, match="predictions"):
        stoker.evaluate(base, tmp_path / "rows.csv", predictions=tmp_path / name)
    assert {path.read_text() for path in tmp_path.iterdir()} == {"question,answer\na,b\n"}


@pytest.mark.parametrize("answer", [{}, {"completion": "one two"}], ids=["prompts alone", "with answers"])
def test_a_reward_is_averaged_over_the_rows_that_it_applies_to(base, answering, tmp_path, answer):
    def has_word(completions, word, **_):
        return [
            None if wanted == "-" else float(wanted in text) for text, wanted in zip(completions, word, strict=True)
        ]

    rows = [{"prompt": name, "word": word} | answer for name, word in zip("abc", ["two", "six", "-"], strict=True)]
    answering(dict.fromkeys("abc", "one two"))
    scores = stoker.evaluate(base, rows, reward=has_word, predictions=tmp_path / "out.jsonl")
    assert scores["reward"] == 0.5 and "reward" in scores["intervals"]
    assert scores.get("exact_match") == (100 if answer else None)
    assert [json.loads(line)["reward"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [1, 0, None]


def test_choices_and_a_schema_hold_in_predict_and_evaluate(base, tmp_path):
    rows = [{"prompt": f"two {number}", "completion": "six"} for number in range(3)]
    assert stoker.evaluate(base, rows, choices=["six"])["exact_match"] == 100
    schema = {"properties": {"n": {"enum": [1]}}, "required": ["n"], "additionalProperties": False, "type": "object"}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    predicted = stoker.predict(base, rows, chat=True, json_schema=tmp_path / "schema.json")
    assert [json.loads(row["prediction"]) for row in predicted] == [{"n": 1}] * 3


def test_a_choice_may_be_longer_than_the_expected_answers(base):
    assert stoker.evaluate(base, [{"prompt": "two", "completion": "a"}], choices=["z" * 40])["ended"] == 100


def test_a_choice_is_printed_apart_from_a_plain_prompt(base, cli):
    asked = ("generate", base, "--prompt", "It is", "--choices", "six")
    assert cli(*asked).out == "It is six\n"
    assert cli(*asked, "--num-samples", 2).out == "It is six\n\nIt is six\n"


@pytest.mark.parametrize(
    ("expected", "generated", "score"),
    [("```json\n%s\n```", "```json\n%s\n```", 100), ("```\n%s\n```", "%s", 100), ("%s", "```json\n%s\n```", 0)],
)
def test_json_counts_in_a_code_block_where_the_expected_answer_has_one(base, answering, expected, generated, score):
    answering({"two": generated % '{"b":2,"a":1}'})
    scores = stoker.evaluate(base, [{"prompt": "two", "completion": expected % '{"a": 1, "b": 2}'}])
    assert scores["valid_json"] == scores["field_f1"] == scores["exact_match"] == score


def test_predict_keeps_rows_that_it_cannot_answer(base, tmp_path, cli):
    (tmp_path / "rows.csv").write_text("id,question\n1,two\n2,\n3,four\n")
    flags = ("--chat", "--choices", "six")
    printed = cli("predict", base, tmp_path / "rows.csv", *flags).out
    assert printed.splitlines()[1:] == ["1,two,six", "2,,", "3,four,six"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("two")]}, {"messages": [{"role": "wizard"}]}])
    assert "--skip-bad-rows" in cli("predict", base, rows, *flags, status=2).err
    predicted = csv.DictReader(cli("predict", base, rows, *flags, "--skip-bad-rows").out.splitlines())
    assert [row["prediction"] for row in predicted] == ["six", ""]


@pytest.mark.parametrize(
    ("command", "row", "flag"),
    [
        ("evaluate", {"prompt": "two", "completion": "six"}, "--label-field"),
        ("evaluate", {"text": "two and four"}, "--max-new-tokens"),
        ("evaluate", {"text": "two and four"}, "--choices"),
        ("predict", {"prompt": "two"}, "--min-probability"),
    ],
)
def test_a_flag_of_another_kind_of_model_is_refused(base, tmp_path, cli, command, row, flag):
    assert flag in cli(command, base, write_rows(tmp_path / "rows.jsonl", [row]), flag, 1, status=2).err


def test_progress_counts_a_batch_at_once(base, monkeypatch, capsys):
    monkeypatch.setattr(console, "PLAIN_PROGRESS_SECONDS", 0)
    stoker.generate(base, ["two"] * 8, batch_size=4, max_new_tokens=1)
    assert re.findall(r"Generating (\d+)%", capsys.readouterr().err) == ["50"]


def test_chat_shows_the_model_its_tools_in_every_turn(base, tmp_path, cli, monkeypatch):
    prompts, generate = [], Generator.generate

    def recording(self, asked, *others, **options):
        prompts.append(self.tokenizer.decode(asked[0].tokens))
        return generate(self, asked, *others, **options)

    monkeypatch.setattr(Generator, "generate", recording)
    monkeypatch.setattr("sys.stdin", io.StringIO("two\nfour\n"))
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    cli("chat", base, "--tools", tmp_path / "tools.json", "--max-new-tokens", 2)
    assert [prompt.count('"weather"') for prompt in prompts] == [1, 1]
