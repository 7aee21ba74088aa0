"""Generated answers are those of transformers' own decoding, and are scored against the last turn."""

import pytest
import torch
from chat_samples import assistant, stock_ids, stock_tokenizer, user, write_model, write_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation
from stoker.generation.generator import Generator, Prompt
from stoker.generation.options import DecodingOptions
from stoker.generation.prefix_cache import PrefixCache
from stoker.tasks.finetune.scores import Answer, answer_scores, generate_answers, scored_rows, summarize

SYSTEM = "Be brief, and say what two and two is. " * 2
QUESTIONS = ["Hello", "What is three and three?", "two"]
GREEDY = DecodingOptions(max_new_tokens=5, temperature=0)


def tokens_read(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("family", ["chatml", "gemma"])
def test_answers_are_what_transformers_generates_for_the_last_turn(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path, family))
    chat = ChatFormat.load(tmp_path, system=SYSTEM)
    rows = [Conversation((user("Hello"), assistant("a"), user(text), assistant(" six "))) for text in QUESTIONS]
    answers = generate_answers(model, chat, rows, max_new_tokens=6)
    chat.save(tmp_path)
    stock = stock_tokenizer(tmp_path)
    for row, answer in zip(rows, answers, strict=True):
        ids = stock_ids(stock, [{"role": "system", "content": SYSTEM}, *row.messages[:3]], add_generation_prompt=True)
        generated = model.generate(torch.tensor([ids]), max_new_tokens=6, eos_token_id=sorted(chat.end_ids))
        text = stock.decode(generated[0, len(ids) :], skip_special_tokens=True)
        assert answer.generated == text.rstrip("\ufffd").strip()  # A character that the limit cut in two is left out.
        assert (answer.prompt, answer.expected) == (row.messages[2]["content"], "six")
    assert answer_scores(model, chat, rows, 0) == ({}, [])


@pytest.mark.parametrize(
    ("kind", "options", "is_shared"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("gpt_neo", {"window_size": 8, "attention_types": [[["global", "local"], 1]]}, False),
    ],
)
def test_a_shared_beginning_is_read_once_where_that_changes_no_answer(tmp_path, kind, options, is_shared):
    chat = ChatFormat.load(write_tokenizer(tmp_path, "chatml"), system=SYSTEM)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {"vocab_size": chat.tokenizer.vocab_size, "num_key_value_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape, **sizes, **options))
    prompts = [Prompt(tokens=tuple(chat.prompt_ids(Conversation((user(text),))))) for text in QUESTIONS * 2]
    generator = Generator(model, chat.tokenizer, rows=4)
    alone = [output.text for prompt in prompts for output in generator.generate([prompt], GREEDY)]
    counts = tokens_read(model)
    assert [output.text for output in generator.generate(prompts, GREEDY)] == alone
    assert (sum(counts) < sum(len(prompt.tokens) for prompt in prompts)) == is_shared


def test_a_kept_prefix_is_reused_as_far_as_it_agrees(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path))
    tokenizer = ChatFormat.load(tmp_path).tokenizer
    keeping = Generator(model, tokenizer, prefix_cache=PrefixCache(model))
    first = tuple(range(10, 60))
    counts = tokens_read(model)
    for tokens, new in [(first, 49), ((*first, 7, 8, 9), 3), ((*first[:30], 5, 6), 1)]:
        [expected] = Generator(model, tokenizer).generate([Prompt(tokens=tokens)], GREEDY)
        counts.clear()
        [found] = keeping.generate([Prompt(tokens=tokens)], GREEDY)
        assert (found.text, found.token_ids) == (expected.text, expected.token_ids)
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert counts[0] == new


def test_scores_are_percentages():
    from sacrebleu import corpus_chrf

    answers = [Answer("", "card", "card", True), Answer("", "cash", "Cash", True), Answer("", "pin", "pin pin", False)]
    chrf = corpus_chrf(["card", "Cash", "pin pin"], [["card", "cash", "pin"]]).score
    assert summarize(answers) == pytest.approx({"exact_match": 100 / 3, "chrf": chrf, "ended": 200 / 3})


def test_the_scored_rows_come_from_the_whole_file():
    chosen = scored_rows(range(1000), 40)
    assert len(set(chosen)) == 40 and min(chosen) < 200 and max(chosen) > 800


def test_short_rows_are_generated_in_larger_batches_with_the_same_answers(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path))
    chat = ChatFormat.load(tmp_path)
    rows = [Conversation((user(f"What is {number}?"), assistant("six"))) for number in range(40)]
    in_small_batches = generate_answers(model, chat, rows, max_new_tokens=3, rows_at_once=8)
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert generate_answers(model, chat, rows, max_new_tokens=3) == in_small_batches
    assert max(sizes) == 40
