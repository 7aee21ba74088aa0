"""`stoker finetune` from the command line, and the commands that use what it made."""

import io
import json
import math
import re
import shutil

import pytest
import torch
from chat_samples import assistant, stock_ids, stock_tokenizer, user, write_model, write_tokenizer
from safetensors.torch import load_file
from torch.nn import functional as F

from stoker.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SYSTEM = "Be brief."
ROWS = [(f"{word} {number}", answer) for number in range(20) for word, answer in [("two", "Four"), ("three", "six")]]
QUICK = ("--precision", "fp32", "--log-to", "--logging-steps", 1)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def logged(run, tag):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[tag] for row in rows if tag in row}


def stock_model(base, adapter=None):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base)
    return PeftModel.from_pretrained(model, adapter) if adapter else model


def stock_answer(model, folder, messages, tokens=8):
    from transformers import GenerationConfig

    tokenizer = stock_tokenizer(folder)
    ids = stock_ids(tokenizer, messages, add_generation_prompt=True)
    ends = GenerationConfig.from_pretrained(folder).eos_token_id
    written = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, eos_token_id=ends)
    return tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True).rstrip("\ufffd")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "sums.csv"
    path.write_text("id,asked,said,note\n" + "".join(f"1,{a},{b},x\n" for a, b in ROWS), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", [{"prompt": a, "completion": b} for a, b in ROWS])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    pairs = [{"prompt": prompt, "chosen": "Four", "rejected": "six"} for prompt, _ in ROWS]
    return write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", pairs)


@pytest.fixture(scope="module")
def run(base, table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "run"
    columns = ("--prompt-field", "asked", "--response-field", "said", "--system", SYSTEM)
    flags = ("--model", base, "--output-dir", folder, "--lr", 0.01, "--max-steps", 50, *columns, *QUICK)
    assert main(["finetune", str(table), *map(str, flags)]) == 0
    return folder


@pytest.mark.slow
def test_a_table_is_learnt_and_the_run_shows_its_targets_and_answers(run):
    assert logged(run, "eval/exact_match")[50] == logged(run, "eval/ended")[50] == 100
    log = (run / "log.txt").read_text()
    assert "[[Four<|im_end|>]]" in log
    assert logged(run, "eval/exact_match")[0] == 0
    assert re.search(r"exact match +0\.0% +100\.0%", log)
    assert "  before    " in log and "expected  Four" in log and "after     Four" in log
    assert "config.json" not in {path.name for path in (run / "best").iterdir()}
    assert all("lora_" in name or "token" in name for name in load_file(run / "best" / "adapter_model.safetensors"))


@pytest.mark.slow
def test_stock_peft_gives_the_answers_of_generate_and_chat(run, base, table, cli, monkeypatch):
    peer = stock_model(base, run / "best")
    turns = [{"role": "system", "content": SYSTEM}, user("three 7")]
    first = stock_answer(peer, run / "best", turns)
    assert cli("generate", run, "--prompt", "three 7", "--precision", "fp32").out == first + "\n" == "six\n"
    second = stock_answer(peer, run / "best", [*turns, assistant(first), user("What is")])
    alone = stock_answer(peer, run / "best", [turns[0], user("What is")])
    monkeypatch.setattr("sys.stdin", io.StringIO("three 7\n\nWhat is\n/help\n/reset\nWhat is\n/exit\nnever read\n"))
    assert cli("chat", run, "--precision", "fp32", "--max-new-tokens", 8).out == f"{first}\n{second}\n{alone}\n"
    written = cli("generate", run / "checkpoint-50", "--input", table, "--json").out.splitlines()
    assert [(row["prompt"], row["text"]) for row in map(json.loads, written)] == ROWS


@pytest.mark.slow
def test_evaluate_gives_the_loss_of_stock_peft_on_the_answers_alone(run, base, table, cli):
    scores = json.loads(cli("evaluate", run, table, "--json", "--max-scored", 6).out)
    peer, tokenizer = stock_model(base, run / "best"), stock_tokenizer(run / "best")
    losses = []
    for prompt, answer in ROWS:
        asked = stock_ids(tokenizer, [{"role": "system", "content": SYSTEM}, user(prompt)], add_generation_prompt=True)
        ids = torch.tensor([*asked, *tokenizer.encode(answer), tokenizer.eos_token_id])
        losses += F.cross_entropy(peer(ids[None]).logits[0, :-1], ids[1:], reduction="none")[len(asked) - 1 :].tolist()
    expected = {"loss": sum(losses) / len(losses), "count": len(losses), "exact_match": 100, "chrf": 100, "ended": 100}
    assert scores == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_evaluate_goes_by_the_data_so_that_a_run_can_be_set_beside_its_base(run, base, rows, cli, tmp_path):
    assert json.loads(cli("evaluate", base, rows, "--json", "--max-scored", 0).out).keys() == {"loss", "count"}
    texts = write_rows(tmp_path / "texts.jsonl", [{"text": "two and two"}])
    assert "perplexity" in json.loads(cli("evaluate", run, texts, "--json").out)


@pytest.mark.slow
def test_a_runs_adapter_is_trained_further_with_itself_as_the_reference(run, base, pairs, cli, tmp_path):
    further = ("finetune", pairs, "--model", run, "--output-dir", tmp_path / "dpo", "--max-steps", 2, *QUICK)
    assert "cannot change" in cli(*further, "--lora-rank", 4, status=2).err
    cli(*further)
    assert logged(tmp_path / "dpo", "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    assert json.loads((tmp_path / "dpo/best/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert json.loads((tmp_path / "dpo/best/chat.json").read_text())["system"] == SYSTEM


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "processor"), [("lora", "bf16"), ("full", "no-bf16"), ("dpo", "no-bf16")], indirect=["processor"]
)
def test_a_run_resumes_bit_for_bit_and_micro_batches_change_nothing(kind, base, rows, pairs, cli, tmp_path, processor):
    whole = tmp_path / "whole"
    flags = (
        "--model",
        base,
        "--global-batch-size",
        8,
        "--max-steps",
        4,
        "--save-steps",
        2,
        "--max-scored",
        0,
        "--log-to",
    )
    command = ("finetune", pairs if kind == "dpo" else rows, "--lora-rank", 0 if kind == "full" else 2, *flags)
    cli(*command, "--output-dir", whole)
    cut = shutil.copytree(whole, tmp_path / "cut", ignore=shutil.ignore_patterns("final", "best", "checkpoint-4"))
    assert "Resuming" in cli(*command, "--output-dir", cut).err
    name = "final/model.safetensors" if kind == "full" else "final/adapter_model.safetensors"
    torch.testing.assert_close(load_file(cut / name), load_file(whole / name), rtol=0, atol=0)
    if kind == "dpo":
        cli(*command, "--output-dir", tmp_path / "split", "--batch-size", 3)
        assert logged(tmp_path / "split", "eval/loss") == pytest.approx(logged(whole, "eval/loss"), rel=1e-4)
    if kind == "lora":
        assert "]]" in cli("inspect", whole, "--step", 3).out


@pytest.mark.slow
def test_dpo_makes_the_chosen_answer_the_likelier(base, tmp_path, cli):
    rows = [{"prompt": prompt, "chosen": "three is six", "rejected": "two"} for prompt, _ in ROWS]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    flags = ("--output-dir", tmp_path / "run", "--max-steps", 20, "--lr", 0.01, *QUICK)
    cli("finetune", pairs, "--model", base, *flags)
    assert logged(tmp_path / "run", "eval/preference_accuracy")[20] == 100
    assert json.loads(cli("evaluate", tmp_path / "run", pairs, "--json").out)["preference_accuracy"] > 90


@pytest.mark.slow
def test_lora_learns_to_stop_with_a_token_that_was_never_trained(rows, tmp_path, cli):
    base = write_model(tmp_path / "base", "gemma")
    model = stock_model(base)
    with torch.no_grad():
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[stock_tokenizer(base).convert_tokens_to_ids(["<start_of_turn>", "<end_of_turn>"])] = 0
    model.save_pretrained(base)
    write_tokenizer(base, "gemma")
    cli("finetune", rows, "--model", base, "--output-dir", tmp_path / "run", "--max-steps", 50, "--lr", 0.01, *QUICK)
    assert logged(tmp_path / "run", "eval/ended")[50] == 100
    best = tmp_path / "run" / "best"
    assert stock_answer(stock_model(base, best), best, [user("two 3")]) == "Four"


@pytest.mark.slow
def test_a_run_refuses_a_base_that_has_changed(base, rows, tmp_path, cli):
    own = shutil.copytree(base, tmp_path / "base")
    command = ("finetune", rows, "--model", own, "--output-dir", tmp_path / "run", "--max-steps", 1, "--max-scored", 0)
    cli(*command, *QUICK)
    model = stock_model(base)
    model.model.norm.weight.data[0] += 1e-3
    model.save_pretrained(own)
    assert "has changed" in cli(*command, status=2).err
    assert "has changed" in cli("generate", tmp_path / "run", "--prompt", "two", status=2).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--lora-rank", 0, "--load-in-4bit"), "needs an adapter"),
        (("--dpo-beta", 0.2), "these have none"),
        (("--block-size", 999), "context of 256"),
        (("--lora-targets", "q_prj"), "Did you mean q_proj"),
        (("--chat-template", "absent.jinja"), "Cannot read --chat-template"),
    ],
)
def test_flags_that_cannot_work_are_refused_and_leave_nothing(flags, cause, base, rows, tmp_path, cli):
    assert cause in cli("finetune", rows, "--model", base, "--output-dir", tmp_path / "run", *flags, status=2).err
    assert not (tmp_path / "run").exists()
