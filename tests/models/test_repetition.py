"""The frequency penalty, the recipe that sets it, and the score that it is judged by."""

import json
from types import SimpleNamespace

import pytest
import torch

from stoker.data.tokenizer import build_tokenizer
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.models.gpt.config import GPTConfig
from stoker.tasks.keywords.scores import repetition


class Stubborn(torch.nn.Module):
    """Gives the same scores whatever came before."""

    def __init__(self, tokenizer, scores):
        super().__init__()
        self.config = GPTConfig(vocab_size=tokenizer.vocab_size, block_size=200)
        self.scores = torch.nn.Parameter(torch.full((tokenizer.vocab_size,), -50.0), requires_grad=False)
        for character, score in scores.items():
            self.scores[tokenizer.encode(character)] = score

    def get_input_embeddings(self):
        return torch.nn.Embedding(self.config.vocab_size, 1)

    def forward(self, input_ids, use_cache=False):
        return SimpleNamespace(logits=self.scores.repeat(len(input_ids), 1, 1))


def written(scores, **options):
    tokenizer = build_tokenizer("char", lambda: scores)
    options = DecodingOptions(temperature=0, max_new_tokens=6, **options)
    [output] = Generator(Stubborn(tokenizer, scores), tokenizer).generate([Prompt()], options)
    return output.text


def test_each_use_of_a_word_costs_the_penalty_and_punctuation_is_free():
    scores = {"秋": 0.0, "風": -1.5, "，": -2.2}
    assert written(scores) == "秋秋秋秋秋秋"
    assert written(scores, frequency_penalty=1) == "秋秋風秋，，"
    assert sorted(written(scores, frequency_penalty=1, num_beams=3)) == sorted("秋秋風秋，，")


def test_repetition_is_the_share_of_pairs_that_their_own_text_had_before():
    assert repetition(["秋風，秋風月", "秋風"]) == pytest.approx(100 / 5)
    assert repetition(["The cat and the cat."]) == pytest.approx(100 / 4)
    assert repetition(["", "a"]) == 0


@pytest.mark.slow
def test_a_new_chinese_model_writes_with_a_penalty_by_default(cli, tmp_path, write_rows):
    rows = [{"keywords": [text[:2]], "text": text} for text in ("白日依山盡，黃河入海流。", "欲窮千里目，更上一層樓。")]
    file = write_rows(tmp_path / "poems.jsonl", rows)
    shape = ["--n-layer", 1, "--n-head", 1, "--n-embd", 8, "--max-steps", 1, "--val-fraction", 0, "--log-to"]
    cli("keywords", file, *shape, "--output-dir", tmp_path / "run")
    command = ["evaluate", tmp_path / "run", file, "--json", "--no-repeat-ngram-size", 0, "--num-beams", 1]
    default, without = (json.loads(cli(*command, *flags).out) for flags in ([], ["--frequency-penalty", 0]))
    assert default["reference_repetition"] == 0
    assert default["repetition"] < 20 < without["repetition"]
