"""Constrained beam search: the guarantee on any model, and natural placement on a known one."""

import random
import unicodedata
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings, strategies as st

from stoker.data.tokenizer import build_tokenizer
from stoker.generation.generator import Generator, Prompt
from stoker.generation.keywords.prompt_format import PromptFormat
from stoker.generation.keywords.requirements import Requirements
from stoker.generation.options import DecodingOptions
from stoker.models.gpt.config import GPTConfig
from stoker.runtime.errors import InputError

WORDS = ["cat", "category", "red door", "door", "dog", "白色", "白", "上衣", "café", "🙂", "a", "ran far", "a上衣"]


class Reciter(torch.nn.Module):
    """Knows a few texts with their odds, and finds everything else very unlikely. It keeps no cache."""

    def __init__(self, tokenizer, odds):
        super().__init__()
        self.config = GPTConfig(vocab_size=tokenizer.vocab_size, block_size=200)
        self.unused = torch.nn.Parameter(torch.zeros(1))
        self.texts = [
            ([tokenizer.end_id, *tokenizer.encode(text), tokenizer.end_id], odd) for text, odd in odds.items()
        ]

    def get_input_embeddings(self):
        return torch.nn.Embedding(self.config.vocab_size, 1)

    def forward(self, input_ids, use_cache=False):
        weights = torch.full((len(input_ids), 1, self.config.vocab_size), 1e-7)
        for row, ids in enumerate(input_ids.tolist()):
            for text, odd in self.texts:
                if text[: len(ids)] == ids:
                    weights[row, 0, text[len(ids)]] += odd
        return SimpleNamespace(logits=weights.log())


def recite(odds, keywords, require=True):
    tokenizer = build_tokenizer("char", lambda: odds)
    options = DecodingOptions(temperature=0, num_beams=2, max_new_tokens=40)
    [output] = Generator(Reciter(tokenizer, odds), tokenizer).generate(
        [Prompt("", keywords)], options, require_keywords=require
    )
    return output.text


@settings(max_examples=25)
@given(
    keywords=st.lists(st.sampled_from(WORDS), min_size=1, max_size=4, unique=True),
    spare=st.sampled_from([0, 0, 1, 6]),
    beams=st.sampled_from([1, 3]),
    temperature=st.sampled_from([0, 1]),
    by_character=st.booleans(),
)
def test_every_keyword_appears_even_from_an_untrained_model_with_no_token_to_spare(
    random_gpt, bpe, characters, keywords, spare, beams, temperature, by_character
):
    tokenizer = characters if by_character else bpe
    needed = Requirements(keywords, tokenizer, [tokenizer.end_id]).progress(()).needed
    assert needed <= sum(len(tokenizer.encode(" " + keyword)) for keyword in keywords)
    options = DecodingOptions(
        max_new_tokens=needed + spare, num_beams=beams, temperature=temperature, no_repeat_ngram_size=2
    )
    generator = Generator(random_gpt(tokenizer), tokenizer, PromptFormat())
    [output] = generator.generate([Prompt("", tuple(keywords))], options, require_keywords=True)
    assert output.missing == []


def stands_alone(keyword, text):
    """Judge by the two characters on either side, with nothing of stoker's. The spelling must be exact."""

    def is_han(character):
        return unicodedata.name(character, "").startswith("CJK")

    def clings(edge, near, far):
        if is_han(edge) or is_han(near):
            return False
        carries_number_on = edge.isdigit() and near in ".,:/-" and far.isdigit()
        return near.isalnum() or near in "$€¥%°_" or carries_number_on

    padded = f"  {text}  "
    for start in range(len(padded)):
        end = start + len(keyword)
        if padded[start:end] == keyword:
            is_signed = padded[start - 1] in "-+" and (keyword[0].isdigit() or keyword[0] in "$€¥")
            before = clings(keyword[0], padded[start - 1], padded[start - 2])
            if not (is_signed or before or clings(keyword[-1], padded[end], padded[end + 1])):
                return True
    return False


def awkward_keyword(chance):
    number = chance.choice(["5", "50", "2,500", "500", "1.7", "7", "4,5", "49", "49.99"])
    shapes = [
        "{}",
        "${}",
        "€{}",
        "-{}°C",
        "{}°C",
        "+{}%",
        "{} kg",
        "{} W",
        "{} mW",
        "{} km/h",
        "{}元",
        "¥{}起",
        "RTX-{}",
    ]
    names = ["US", "C++", ".NET", "AT&T", "(TV)", "U.S.", "#1", "iPhone", "T恤", "白色", "СССР", "USB线", "🙂"]
    return chance.choice(shapes).format(number) if chance.random() < 0.7 else chance.choice(names)


@pytest.fixture(scope="module")
def awkward_tokenizers():
    chance = random.Random(0)
    words = [awkward_keyword(chance) for _ in range(2000)]
    spaced = [" ".join(words), "costs us ="]
    return [build_tokenizer("bpe", lambda: spaced, 330), build_tokenizer("char", lambda: spaced)]


@pytest.mark.parametrize("seed", range(40))
def test_prices_signs_units_and_mixed_scripts_come_out_as_words_of_their_own(random_gpt, awkward_tokenizers, seed):
    chance = random.Random(seed)
    tokenizer = chance.choice(awkward_tokenizers)
    keywords = tuple(dict.fromkeys(awkward_keyword(chance) for _ in range(chance.randint(1, 4))))
    opening = chance.choice(["", "costs", "1.", "2,", "-", "白色"])
    needed = Requirements(keywords, tokenizer, [tokenizer.end_id], opening).progress(()).needed
    options = DecodingOptions(
        max_new_tokens=max(1, needed + chance.choice([0, 0, 1, 5])),
        num_beams=chance.choice([1, 3]),
        temperature=chance.choice([0, 1]),
        seed=seed,
    )
    [output] = Generator(random_gpt(tokenizer), tokenizer).generate(
        [Prompt(opening, keywords)], options, require_keywords=True
    )
    assert [keyword for keyword in keywords if not stands_alone(keyword, opening + output.text)] == []


def test_a_keyword_that_begins_with_a_sign_is_not_glued_to_the_word_before():
    assert recite({"it costs$5.": 100, "it costs $5.": 1e-3}, ("$5",)) == "it costs $5."


def test_a_tokenizer_without_a_space_parts_latin_keywords_by_another_mark(random_gpt):
    tokenizer = build_tokenizer("char", lambda: ["5元，T恤US"])
    keywords = ("US", "5元", "T恤")
    needed = Requirements(keywords, tokenizer, [tokenizer.end_id]).progress(()).needed
    options = DecodingOptions(temperature=0, max_new_tokens=needed)
    [output] = Generator(random_gpt(tokenizer), tokenizer).generate(
        [Prompt("5", keywords)], options, require_keywords=True
    )
    assert all(stands_alone(keyword, "5" + output.text) for keyword in keywords)


def test_keywords_go_where_the_model_finds_them_natural():
    odds = {"the sun is out.": 100, "the rain is out.": 20, "the wet dog is out.": 0.01}
    assert recite(odds, ("dog", "wet"), require=False) == "the sun is out."
    assert recite(odds, ("dog", "wet")) == "the wet dog is out."


def test_the_model_may_inflect_a_keyword():
    assert recite({"he sat down, run.": 1e-4, "he sat down.": 100, "he ran down.": 1}, ("run",)) == "he ran down."


def test_a_longer_word_does_not_pass_for_the_keyword():
    assert recite({"a category here.": 100, "a big cat here.": 1}, ("cat",)) == "a big cat here."


def test_chinese_keywords_need_no_spaces():
    assert recite({"这件上衣很好。": 100, "这件白色上衣很好。": 0.1}, ("白色", "上衣")) == "这件白色上衣很好。"


def test_a_keyword_in_the_prompt_is_not_forced_again(characters):
    assert Requirements(["cat", "dog"], characters, characters.encode("The cat"), "The cat").progress(()).needed == 4


def test_several_samples_differ_and_all_have_the_keywords(random_gpt, characters):
    options = DecodingOptions(max_new_tokens=16, temperature=0, num_beams=2, num_samples=3)
    outputs = list(
        Generator(random_gpt(characters), characters).generate(
            [Prompt("", ("cat", "door"))], options, require_keywords=True
        )
    )
    assert len({output.text for output in outputs}) == 3
    assert not any(output.missing for output in outputs)


def test_keywords_that_cannot_fit_are_refused_with_their_row(random_gpt, characters):
    prompts = [Prompt("", ("cat",)), Prompt("", ("cat", "red door"), "in.jsonl, line 2")]
    with pytest.raises(InputError, match=r"line 2: The keywords take 13 tokens.*--max-new-tokens 5"):
        Generator(random_gpt(characters), characters).generate(
            prompts, DecodingOptions(max_new_tokens=5), require_keywords=True
        )


def test_a_keyword_that_the_tokenizer_cannot_spell_is_named(characters):
    with pytest.raises(InputError, match="cannot spell the keyword '黑色'"):
        Requirements(["白色", "黑色"], characters, [characters.end_id])
