"""Prices, units and signs as keywords, through the commands."""

import json

import pytest

from stoker.data.tokenizer import build_tokenizer
from stoker.generation.keywords.prompt_format import PromptFormat


@pytest.fixture
def model(random_gpt, save_model):
    tokenizer = build_tokenizer("char", lambda: ["4,5 kg at -20°C for $5 = a cat, dog"])
    folder = save_model(random_gpt(tokenizer), tokenizer)
    PromptFormat(max_new_tokens=20).save(folder)
    return folder


@pytest.mark.parametrize(
    ("typed", "keywords"),
    [(["4,5 kg", "-20°C"], ["4,5 kg", "-20°C"]), (["-$5", "cat,", "dog"], ["-$5", "cat", "dog"])],
)
def test_keywords_are_taken_as_typed(cli, model, typed, keywords):
    output = json.loads(cli("generate", model, "--keywords", *typed, "--require-keywords", "--json").out)
    assert output["keywords"] == keywords
    assert all(keyword in output["text"].lower() or keyword in output["text"] for keyword in keywords)


def test_a_mistyped_flag_after_keywords_is_still_refused(cli, model):
    assert "Unknown flag -json" in cli("generate", model, "--keywords", "cat", "-json", status=2).err


@pytest.mark.parametrize(("keyword", "cause"), [("€9", "cannot spell '€9'"), ("fork" * 9, "does not fit")])
def test_a_keyword_that_cannot_be_written_fails_only_its_own_row(cli, model, tmp_path, write_rows, keyword, cause):
    rows = [{"keywords": ["cat", "$5"], "text": "a cat for $5"}, {"keywords": ["dog", keyword], "text": "a dog"}]
    outcome = cli("evaluate", model, write_rows(tmp_path / "rows.jsonl", rows), "--require-keywords", "--json")
    assert json.loads(outcome.out)["coverage"] == 75
    assert all(words in outcome.err for words in ("1 of 2 sets", "line 2", cause))


def test_a_run_from_before_the_rules_for_numbers_keeps_its_keywords(cli, tmp_path, write_rows):
    rows = [{"text": f"The US kettle RTX-{n}0 holds 1.{n} L for €{n}9.99, say us."} for n in range(12)]
    rows += [{"keywords": f"4,{n} kg, US, us", "text": f"4,{n} kg for us"} for n in range(4)]
    shape = ["--n-layer", 1, "--n-head", 1, "--n-embd", 8, "--tokenizer", "char", "--val-fraction", 0.2, "--log-to"]
    command = ["keywords", write_rows(tmp_path / "rows.jsonl", rows), "--max-steps", 1, *shape]
    cli(*command, "--output-dir", tmp_path / "run")
    path = tmp_path / "run" / "config.json"
    config = json.loads(path.read_text())
    of_first_release = {"train": "62a32ba142d1ebbd", "val": "3b304a438644e2e9"}  # What 0.1.0 stores for this command.
    assert config["fingerprints"]["train"] != of_first_release["train"]
    config["fingerprints"] |= of_first_release
    path.write_text(json.dumps(config))
    assert "train data has changed" in cli(*command, "--output-dir", tmp_path / "run", status=2).err

    del config["word_rules"]
    path.write_text(json.dumps(config))
    assert "already finished" in cli(*command, "--output-dir", tmp_path / "run").err
