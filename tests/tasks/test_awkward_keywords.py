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
