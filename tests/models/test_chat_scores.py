"""Generated answers are those of transformers' own decoding, and are scored against the last turn."""

import pytest
import torch
from chat_samples import assistant, stock_ids, stock_tokenizer, user, write_model
from transformers import AutoModelForCausalLM

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import Conversation
from stoker.tasks.finetune.scores import generate_answers, scored_rows

SYSTEM = "Be brief, and say what two and two is. " * 2
QUESTIONS = ["Hello", "What is three and three?", "two"]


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
        assert (
            answer.generated.text == text.rstrip("\ufffd").strip()
        )  # A character that the limit cut in two is left out.
        assert (answer.prompt, answer.expected.text) == (row.messages[2]["content"], "six")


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
    assert sizes[-1] == 40  # A step of decoding takes a token of every row.
