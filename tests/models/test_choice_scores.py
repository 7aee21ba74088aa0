"""Multiple-choice scores are those of each choice taken alone, at the cost of one pass over the query."""

import json

import numpy as np
import pytest
import torch
from gpt_samples import in_transformers

from stoker.data.readers import ReadOptions
from stoker.runtime.errors import InputError
from stoker.tasks.text.multiple_choice import (
    Question,
    choice_log_probabilities,
    choice_results,
    holds_questions,
    read_questions,
)

QUESTIONS = [
    Question("The cat sat by a", ("red door", "red", "category of dogs", "白色的上衣"), 0),
    Question("The cat sat by a category of ", ("dogs", "cat"), 1),
    Question("", ("The cat", "a door", "far"), 2),
    Question("The cat sat by a red door, and a category of dogs ran. " * 6, ("far", "café 🙂"), 1),
]
ROW = {"query": "Which, then?", "choices": ["a", "b"], "gold": 1}


@torch.no_grad()
def alone(model, tokenizer, query, choice, context=64):
    opening = tokenizer.encode(query.rstrip()) or [tokenizer.end_id]
    own = tokenizer.encode(query[len(query.rstrip()) :] + " " + choice)
    ids = torch.tensor([*opening, *own][-context - 1 :])
    log_probs = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return log_probs[range(-len(own), 0), own].sum().item()


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
def test_each_choice_scores_as_it_does_alone(random_gpt, characters, architecture, batch_size):
    model = random_gpt(characters, architecture)
    expected = [[alone(model, characters, q.query, choice) for choice in q.choices] for q in QUESTIONS]
    for found, wanted in zip(choice_log_probabilities(model, characters, QUESTIONS, batch_size), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
def test_the_query_goes_through_the_model_once(random_gpt, save_model, characters, stock):
    model = random_gpt(characters, "llama")
    model = in_transformers(save_model(model, characters)) if stock else model
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    choice_log_probabilities(model, characters, [Question("The cat sat", ("by", "at", "red"), 0)])
    assert seen[-1] == len("The cat sat ") + len("b" + "a" + "re")


def test_evaluate_tells_questions_from_text(cli, random_gpt, save_model, characters, write_rows, tmp_path):
    model = random_gpt(characters)
    likeliest = [int(np.argmax([alone(model, characters, q.query, c) for c in q.choices])) for q in QUESTIONS]
    golds = [*likeliest[:3], 1 - likeliest[3]]
    rows = [{"query": q.query, "choices": q.choices, "gold": gold} for q, gold in zip(QUESTIONS, golds, strict=True)]
    command = ["evaluate", save_model(model, characters), write_rows(tmp_path / "q.jsonl", rows), "--json"]
    scores = json.loads(cli(*command).out)
    assert (scores["acc"], scores["count"]) == (75, 4)
    cli(*command, "--predictions", tmp_path / "out.jsonl")
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in written] == [q.choices[n] for q, n in zip(QUESTIONS, likeliest, strict=True)]
    assert [row["acc"] for row in written] == [100, 100, 100, 0]
    assert "loss" in json.loads(cli(*command, "--text-field", "query").out)


def test_acc_norm_divides_by_the_characters_of_a_choice(characters, monkeypatch):
    # By bytes, or with the space counted, the second choice would lose both times.
    found = [np.array([-1.0, -1.9])] * 2
    monkeypatch.setattr("stoker.tasks.text.multiple_choice.choice_log_probabilities", lambda *_: found)
    questions = [Question("", ("白", "ab"), 1), Question("", ("a", "b"), 0)]
    results = choice_results(None, characters, questions)
    assert sorted((own["acc"], own["acc_norm"]) for own in results) == [(0, 100), (100, 100)]


def test_questions_are_read_from_a_table_too(tmp_path):
    (tmp_path / "q.csv").write_text('Query,Choices,Gold\n"Which, then?","[""a"", 2]",1.0\n')
    assert holds_questions([str(tmp_path / "q.csv")], ReadOptions())
    [question] = read_questions([str(tmp_path / "q.csv")], ReadOptions())
    assert (question.query, question.choices, question.gold) == ("Which, then?", ("a", "2"), 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gold": 2}, "from 0 to 1, not 2"),
        ({"gold": -1}, "from 0 to 1"),
        ({"gold": True}, "from 0 to 1"),
        ({"gold": "B"}, "from 0 to 1"),
        ({"choices": "a, b"}, "list of two or more"),
        ({"choices": ["a", " "]}, "empty"),
        ({"query": None}, "must be text"),
    ],
)
def test_a_bad_question_is_named_by_its_line_or_skipped(tmp_path, change, message):
    path = tmp_path / "q.jsonl"
    path.write_text(json.dumps(ROW) + "\n" + json.dumps(ROW | change) + "\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_questions([str(path)], ReadOptions())
    assert len(read_questions([str(path)], ReadOptions(skip_bad_rows=True))) == 1


def test_a_questions_other_fields_are_named_or_refused(tmp_path):
    def read(**more):
        (tmp_path / "q.jsonl").write_text(json.dumps(ROW | more))
        read_options = ReadOptions()
        read_questions([str(tmp_path / "q.jsonl")], read_options)
        return read_options.report.lines()

    prose = "The tide comes in twice a day."
    assert read(id=7, explanation=prose) == ["Left out the fields 'id', 'explanation'."]
    with pytest.raises(InputError, match="'story' holds text that the model would not see"):
        read(story=prose)
    with pytest.raises(InputError, match="stands for a missing value"):
        read(query="#N/A")
    with pytest.raises(InputError, match="the limit is 500,000"):
        read(query=prose * 10_000)


def test_skipping_bad_rows_does_not_hide_answers_that_count_from_one(tmp_path):
    def read(golds):
        rows = (json.dumps({"query": "Which?", "choices": ["a", "b", "c"], "gold": gold}) for gold in golds)
        (tmp_path / "q.jsonl").write_text("\n".join(rows))
        return read_questions([str(tmp_path / "q.jsonl")], ReadOptions(skip_bad_rows=True))

    with pytest.raises(InputError, match="count from 1"):
        read([1, 3, 2, 3])
    assert [question.gold for question in read([0, 3, 2, 3])] == [0, 2]
