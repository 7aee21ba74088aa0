"""`stoker generate` as it is typed."""

import json

import pytest
import torch

from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.options import DecodingOptions
from stoker.tasks.text import GenerateSettings

GREEDY = ("--temperature", 0, "--max-new-tokens", 10)


@pytest.fixture
def model(random_gpt, characters):
    return random_gpt(characters, block_size=32)


@pytest.fixture
def folder(model, characters, save_model):
    return save_model(model, characters)


def rows_of(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_plain_output_is_prompt_and_sequel_and_json_holds_the_sequel_only(cli, folder, model, characters):
    greedy = DecodingOptions(temperature=0, max_new_tokens=10)
    [sequel] = (each.text for each in Generator(model, characters).generate([Prompt("The cat")], greedy))
    arguments = ("generate", folder, "--prompt", "The cat", "--precision", "fp32", *GREEDY)
    assert cli(*arguments).out == f"The cat{sequel}\n"
    assert rows_of(cli(*arguments, "--json")) == [{"index": 0, "prompt": "The cat", "text": sequel, "ended": False}]


def test_a_file_gives_its_outputs_in_order(cli, folder, tmp_path, write_rows):
    file = write_rows(tmp_path / "in.jsonl", [{"prompt": "The cat sat"}, {"Prompt": "白色"}, {"prompt": ""}])
    rows = rows_of(cli("generate", folder, "--input", file, "--num-samples", 2, "--max-new-tokens", 5, "--json"))
    assert [(row["index"], row["prompt"]) for row in rows[::2]] == [(0, "The cat sat"), (1, "白色"), (2, "")]
    assert [row["index"] for row in rows[1::2]] == [0, 1, 2]


def test_a_seed_repeats_its_sample(cli, folder):
    texts = [cli("generate", folder, "--seed", seed, "--max-new-tokens", 20).out for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_a_prompt_longer_than_the_context_is_read_from_its_end(cli, folder):
    prompt = "The cat sat by a red door, and a category of dogs ran"
    whole, end = (cli("generate", folder, "--prompt", text, "--json", *GREEDY) for text in (prompt, prompt[-32:]))
    assert rows_of(whole)[0]["text"] == rows_of(end)[0]["text"]
    assert "longer than the model's context of 32" in whole.err


def test_it_stops_at_any_end_token_of_the_generation_config(cli, folder, characters):
    text = rows_of(cli("generate", folder, "--prompt", "a", "--json", *GREEDY))[0]["text"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": characters.encode(text[-1])}))
    [row] = rows_of(cli("generate", folder, "--prompt", "a", "--json", *GREEDY))
    assert (row["text"], row["ended"]) == (text[: text.index(text[-1])], True)


def test_it_reports_which_keywords_appear(cli, folder):
    PromptFormat(max_new_tokens=16).save(folder)
    arguments = ("generate", folder, "--keywords", "dog，door", "red cat", "--prompt", "dogs ")
    assert "Keywords used: dog. Missing: door, red cat." in cli(*arguments).err
    [row] = rows_of(cli(*arguments, "--require-keywords", "--json"))
    assert (row["keywords"], row["missing"]) == (["dog", "door", "red cat"], [])


def test_keywords_can_be_required_of_a_model_that_was_not_trained_on_them(cli, folder):
    assert "白色" in cli("generate", folder, "--keywords", "白色", "--require-keywords", "--max-new-tokens", 6).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keywords", "cat"], "was not trained on keywords"),
        (["--require-keywords"], "no keywords to require"),
        (["--keywords", "category", "--require-keywords", "--max-new-tokens", 3], "cannot fit in --max-new-tokens 3"),
        (["--keywords", "黑", "--require-keywords"], "cannot spell the keyword '黑'"),
        (["--input", "absent.jsonl"], "absent.jsonl"),
        (["--input", "absent.jsonl", "--prompt", "a"], "Leave out --prompt"),
        (["--top-p", 0], "--top-p"),
    ],
)
def test_bad_usage_is_explained_before_any_output(cli, folder, arguments, message):
    outcome = cli("generate", folder, *arguments, status=2)
    assert message in outcome.err
    assert outcome.out == ""


def test_a_bad_row_is_named_before_any_output(cli, folder, tmp_path, write_rows):
    file = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"promt": "b"}])
    outcome = cli("generate", folder, "--input", file, status=2)
    assert "in.jsonl, line 2" in outcome.err
    assert outcome.out == ""


@pytest.mark.parametrize(
    ("flags", "keyword_model", "beams", "temperature"),
    [
        ({}, False, 1, 0.8),
        ({"num_beams": 3}, False, 3, 0),
        ({}, True, 5, 0),
        ({"top_p": 0.9}, True, 1, 0.8),
        ({"temperature": 0}, True, 1, 0),
        ({"num_samples": 3}, True, 1, 0.8),
        ({"num_samples": 3, "num_beams": 4}, True, 4, 0),
        ({"num_beams": 1}, True, 1, 0),
        ({"require_keywords": True}, False, 5, 0),
        ({"require_keywords": True, "temperature": 1}, True, 5, 1),
    ],
)
def test_unset_flags_suit_the_model_and_the_other_flags(flags, keyword_model, beams, temperature):
    options = GenerateSettings.from_values(flags).decoding(PromptFormat() if keyword_model else None)
    assert (options.num_beams, options.temperature) == (beams, temperature)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.hub(model=name))
        for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ],
)
def test_a_published_model_writes_what_it_writes_in_transformers(cli, tmp_path, write_rows, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompts = ["The capital of France is", "One, two,"]
    stock, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    written = [
        stock.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=10, do_sample=False)[0]
        for text in prompts
    ]
    file = write_rows(tmp_path / "in.jsonl", [{"prompt": text} for text in prompts])
    rows = rows_of(cli("generate", name, "--input", file, "--json", "--precision", "fp32", *GREEDY))
    assert [row["prompt"] + row["text"] for row in rows] == tokenizer.batch_decode(written, skip_special_tokens=True)
