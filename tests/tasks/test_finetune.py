"""`stoker finetune` from the command line, and the commands that use what it made."""

import gzip
import io
import itertools
import json
import math
import re
import shutil

import pytest
import torch
from chat_samples import assistant, stock_ids, stock_tokenizer, user, write_model, write_tokenizer
from safetensors.torch import load_file
from torch.nn import functional as F

import stoker
from stoker.cli.main import main
from stoker.data.chat.loading import stored_rows_of
from stoker.runtime import clock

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
    outcome = cli("evaluate", run, table, "--json", "--max-scored", 6)
    assert "trained on 36 of these 40" in outcome.err
    scores = json.loads(outcome.out)
    peer, tokenizer = stock_model(base, run / "best"), stock_tokenizer(run / "best")
    losses = []
    for prompt, answer in ROWS:
        asked = stock_ids(tokenizer, [{"role": "system", "content": SYSTEM}, user(prompt)], add_generation_prompt=True)
        ids = torch.tensor([*asked, *tokenizer.encode(answer), tokenizer.eos_token_id])
        losses += F.cross_entropy(peer(ids[None]).logits[0, :-1], ids[1:], reduction="none")[len(asked) - 1 :].tolist()
    expected = {"loss": sum(losses) / len(losses), "count": len(losses), "exact_match": 100, "chrf": 100, "ended": 100}
    assert scores.pop("intervals").keys() == {"exact_match", "ended"}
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
    ("kind", "processor"),
    [("lora", "bf16"), *(pytest.param(kind, "no-bf16", marks=pytest.mark.sweep) for kind in ("full", "dpo"))],
    indirect=["processor"],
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


@pytest.mark.sweep
def test_dpo_makes_the_chosen_answer_the_likelier(base, tmp_path, cli):
    rows = [{"prompt": prompt, "chosen": "three is six", "rejected": "two"} for prompt, _ in ROWS]
    pairs = write_rows(tmp_path / "pairs.jsonl", rows)
    flags = ("--output-dir", tmp_path / "run", "--max-steps", 20, "--lr", 0.01, *QUICK)
    cli("finetune", pairs, "--model", base, *flags)
    assert logged(tmp_path / "run", "eval/preference_accuracy")[20] == 100
    assert json.loads(cli("evaluate", tmp_path / "run", pairs, "--json").out)["preference_accuracy"] > 90


@pytest.mark.sweep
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


@pytest.mark.sweep
def test_a_run_refuses_a_base_that_has_changed(base, rows, tmp_path, cli):
    own = shutil.copytree(base, tmp_path / "base")
    command = ("finetune", rows, "--model", own, "--output-dir", tmp_path / "run", "--max-steps", 1, "--max-scored", 0)
    cli(*command, *QUICK)
    model = stock_model(base)
    model.model.norm.weight.data[0] += 1e-3
    model.save_pretrained(own)
    assert "has changed" in cli(*command, status=2).err
    assert "has changed" in cli("generate", tmp_path / "run", "--prompt", "two", status=2).err


@pytest.mark.slow
def test_a_continued_run_replays_the_old_rows_and_shows_their_score(run, tmp_path):
    new = [{"prompt": f"Hello {number}", "completion": "there"} for number in range(20)]
    options = {"model": run, "max_steps": 15, "learning_rate": 0.01, "precision": "fp32", "log_to": []}
    kept = stoker.finetune(new, output_dir=tmp_path / "kept", **options)
    lost = stoker.finetune(new, output_dir=tmp_path / "lost", replay=False, **options)
    assert kept.scores_before["earlier_exact_match"] == lost.scores_before["earlier_exact_match"] == 100
    assert kept.scores["earlier_exact_match"] == kept.scores["exact_match"] == 100 > lost.scores["earlier_exact_match"]
    assert "54 conversations for training" in (kept.path / "log.txt").read_text()
    assert "earlier exact match" in (lost.path / "log.txt").read_text()


@pytest.mark.sweep
def test_replayed_rows_outlive_the_run_that_they_came_from(run, tmp_path, cli):
    first = shutil.copytree(run, tmp_path / "first")
    new = write_rows(tmp_path / "new.jsonl", [{"prompt": f"Hello {n}", "completion": "there"} for n in range(20)])
    second = tmp_path / "second"
    command = ("finetune", new, "--model", first, "--output-dir", second, "--max-steps", 2, "--save-steps", 1, *QUICK)
    assert "--no-replay" in cli(*command).err
    shutil.rmtree(first)
    assert "already finished" in cli(*command).err
    cli("finetune", "--fork", second / "checkpoint-1", "--output-dir", tmp_path / "fork")
    assert logged(tmp_path / "fork", "train/loss")[2] == logged(second, "train/loss")[2]


@pytest.mark.slow
def test_a_test_split_is_scored_once_and_the_model_remembers_what_its_rows_share(base, tmp_path):
    rows = [{"system": SYSTEM, "subject": a, "body": "Hello", "reply": b} for a, b in ROWS]
    (data := tmp_path / "data").mkdir()
    write_rows(data / "train.jsonl", rows[:34])
    test = write_rows(data / "test.jsonl", rows[34:])
    options = {"model": base, "max_steps": 2, "precision": "fp32", "log_to": [], "prompt_field": "subject,body"}
    result = stoker.finetune(data, output_dir=tmp_path / "run", **options)
    scores = stoker.evaluate(result.best, test, max_scored=3)
    assert result.test_scores["intervals"] == scores["intervals"]
    assert result.test_scores | {"intervals": 0} == pytest.approx(scores | {"intervals": 0}, rel=1e-4)
    assert result.scores.keys() == result.scores_before.keys() == result.test_scores.keys()

    expected = stock_answer(stock_model(base, result.best), result.best, [user("two 1\n\nHello")])
    [row] = stoker.predict(result.best, [{"body": "Hello", "subject": "two 1"}], precision="fp32", max_new_tokens=8)
    assert row["prediction"] == expected
    assert SYSTEM in stock_tokenizer(result.best).apply_chat_template([user("two")], tokenize=False)


@pytest.mark.sweep
def test_the_reference_pass_keeps_to_a_time_budget_and_the_run_replays(base, tmp_path, cli, monkeypatch):
    """On this clock, each batch takes a second. There are over 200 of them."""
    from stoker.tasks.finetune.batches import Batches

    seconds, fetch, now = itertools.count(1), Batches.fetch, [0]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    monkeypatch.setattr(Batches, "fetch", lambda self, batch: now.insert(0, next(seconds)) or fetch(self, batch))
    pairs = [{"prompt": f"two {number}", "chosen": "Four", "rejected": "six"} for number in range(500)]
    run, again = tmp_path / "run", tmp_path / "again"
    flags = ("--model", base, "--batch-size", 2, "--global-batch-size", 2, "--time-budget", "40s", *QUICK)
    cli("finetune", write_rows(tmp_path / "pairs.jsonl", pairs), "--output-dir", run, *flags)
    assert now[0] <= 40
    assert logged(run, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-5)
    cli("finetune", "--config", run / "config.json", "--output-dir", again)
    assert logged(again, "train/loss") == logged(run, "train/loss")


@pytest.mark.slow
def test_a_run_of_an_earlier_release_keeps_its_tokens_unless_its_file_has_grown(base, tmp_path, cli):
    rows = [{"prompt": a, "completion": b} for a, b in ROWS]
    path, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    command = ("finetune", path, "--model", base, "--output-dir", run, "--max-steps", 1, "--max-scored", 0, *QUICK)
    cli(*command)
    copy = run / "data" / "rows.jsonl.gz"
    copy.write_bytes(gzip.compress(gzip.decompress(copy.read_bytes()).replace(b'version": 2', b'version": 1', 1)))
    write_rows(path, [row | {"passage": "Which 0.2.0 did not read."} for row in rows])
    assert "already finished" in cli(*command).err
    write_rows(path, [*rows, {"prompt": "Hello", "completion": "there"}])
    assert "data has changed" in cli(*command, status=2).err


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


def with_special_token(base, folder, *, is_embedded):
    tokenizer, model = stock_tokenizer(base), stock_model(base)
    tokenizer.add_tokens(["<glad>"], special_tokens=True)
    if is_embedded:
        model.resize_token_embeddings(len(tokenizer))
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return folder


def test_a_special_token_that_the_user_added_is_learnt_as_one_token(cli, base, tmp_path):
    model = with_special_token(base, tmp_path / "model", is_embedded=True)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "two", "completion": "<glad>"}] * 4)
    flags = ("--max-steps", 20, "--lr", 0.03, "--val-fraction", 0, "--output-dir", tmp_path / "run")
    assert ", 8 are targets" in cli("finetune", data, "--model", model, *QUICK, *flags).err
    assert cli("generate", tmp_path / "run", "--prompt", "two", "--max-new-tokens", 1).out == "<glad>\n"


def test_a_token_without_an_embedding_is_refused_wherever_it_stands(cli, base, rows, tmp_path):
    model = with_special_token(base, tmp_path / "model", is_embedded=False)
    glad = write_rows(tmp_path / "glad.jsonl", [{"prompt": "Hi", "completion": "<glad>"}])
    pair = write_rows(tmp_path / "pair.jsonl", [{"prompt": "Hi", "chosen": "Four", "rejected": "<glad>"}])
    for command in (
        ("evaluate", model, glad),
        ("finetune", pair, "--model", model, "--output-dir", tmp_path / "pairs"),
        ("finetune", rows, "--val-file", glad, "--model", model, "--output-dir", tmp_path / "val"),
    ):
        assert re.search(r"line 1 holds <glad>.*resize_token_embeddings", cli(*command, status=2).err)


def test_two_sheets_and_a_blank_row_get_advice_that_the_command_can_follow(cli, base, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("More")):
        sheet.append(["question", "answer"])
        sheet.append(["two", "Four"])
    book.save(tmp_path / "faq.xlsx")
    refusal = cli("finetune", tmp_path / "faq.xlsx", "--model", base, "--output-dir", tmp_path / "run", status=2).err
    assert re.search(r"several sheets.*--prompt-field", refusal)
    (tmp_path / "asked.csv").write_text("id,question\n1,two\n2,\n", encoding="utf-8")
    refusal = cli("generate", base, "--chat", "--input", tmp_path / "asked.csv", status=2).err
    assert 'line 3: "question" is empty' in refusal and "--" not in refusal


def test_tools_from_a_file_make_calls_of_the_answers_that_spell_them(base, tmp_path):
    tools = tmp_path / "tools.json"
    tools.write_text(json.dumps({"tools": [{"name": "add"}]}))
    answers = ['{"name": "add", "parameters": {"to": 2}}', '{"name": "Ann"}']
    rows = [{"prompt": f"two {number}", "completion": answers[number % 2]} for number in range(8)]
    flags = {"model": base, "max_steps": 1, "val_fraction": 0, "precision": "fp32", "log_to": "csv"}
    result = stoker.finetune(rows, tools=tools, output_dir=tmp_path / "run", **flags)
    tools.unlink()

    call, text = (row.messages[-1] for row in stored_rows_of(result.path).train[:2])
    assert [made["function"] for made in call["tool_calls"]] == [{"name": "add", "arguments": {"to": 2}}]
    assert text == assistant(answers[1])
    assert {"call_acc", "no_call_acc"} <= stoker.evaluate(result.final, rows[:2], max_new_tokens=2).keys()
