"""`stoker pretrain`, `evaluate`, `export` and `demo`, as a user runs them."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from toys import rows_of

from stoker.models.language import load_language_model


def stock(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def direct_loss(folder, text, block):
    model, tokenizer = stock(folder)
    ids, total = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"]), 0.0
    for start in range(0, len(ids) - 1, block):
        window = ids[start : start + block + 1]
        total += F.cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="sum").item()
    return total / (len(ids) - 1), len(ids) - 1


def test_the_run_folder_has_what_the_docs_promise(cli, small, tmp_path):
    said = cli(*small, "--output-dir", tmp_path).err
    names = {"config.json", "metrics.jsonl", "summary.json", "log.txt", "logs", "checkpoint-20", "best", "final"}
    assert names <= {path.name for path in tmp_path.iterdir()}
    rows, summary = rows_of(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    assert [row["step"] for row in rows] == list(range(1, 21))
    assert {"epoch", "train/loss", "train/lr", "train/grad_norm", "train/tokens_per_sec"} <= rows[0].keys()
    assert rows[-1]["eval/perplexity"] == pytest.approx(math.exp(rows[-1]["eval/loss"]))
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    assert (summary["status"], summary["step"]) == ("finished", 20)
    assert summary["best_evaluation"]["loss"] == rows[-1]["eval/loss"]
    assert "Picked: " in said and "\r" not in said
    assert all(line in (tmp_path / "log.txt").read_text() for line in said.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "tokenizer"), [("gpt2", "bpe"), ("modern", "char")])
def test_stock_transformers_gives_the_same_logits_and_scores(cli, small, book, tmp_path, architecture, tokenizer):
    run, text = tmp_path / "run", book.read_text(encoding="utf-8")[:1000]
    cli(*small, "--output-dir", run, "--architecture", architecture, "--tokenizer", tokenizer)
    cli("export", run / "checkpoint-20", tmp_path / "exported")
    ids = torch.arange(16)[None]
    ours = load_language_model(run / "final")(ids).logits
    for folder in (run / "final", tmp_path / "exported"):
        torch.testing.assert_close(stock(folder)[0](ids).logits, ours, atol=1e-4, rtol=0)

    (tmp_path / "held.txt").write_text(text, encoding="utf-8")
    scores = json.loads(cli("evaluate", run, tmp_path / "held.txt", "--json", "--precision", "fp32").out)
    loss, count = direct_loss(run / "best", text, 16)
    assert (scores["loss"], scores["count"]) == (pytest.approx(loss, rel=1e-4), count)
    assert scores["bits_per_byte"] == pytest.approx(loss * count / math.log(2) / len(text.encode()), rel=0.01)


@pytest.mark.parametrize("model", ["modern", "gpt2", pytest.param("llama", marks=pytest.mark.slow)])
def test_labels_are_shifted_exactly_once(cli, small, tmp_path, model):
    (tmp_path / "abc.txt").write_text("abc" * 600)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "llama.json").write_text(json.dumps({"model_type": "llama", **shape}))
    flags = ["--model-config", tmp_path / "llama.json"] if model == "llama" else ["--architecture", model]
    recipe = ["--optimizer", "adamw", "--lr", 0.01, "--max-steps", 80, "--n-embd", 32]
    cli(*small, "--train-file", tmp_path / "abc.txt", "--output-dir", tmp_path / "run", *flags, *recipe)
    written = cli("generate", tmp_path / "run", "--prompt", "a", "--temperature", 0, "--max-new-tokens", 5, "--json")
    assert json.loads(written.out)["text"] == "bcabc"


def test_how_an_update_is_cut_up_does_not_change_the_result(cli, small, tmp_path):
    cuts = {"a": ["--batch-size", 6], "b": ["--batch-size", 2, "--accum_iter", 3], "c": ["--global-batch-size", 6]}
    for name, flags in cuts.items():
        cli(
            *small,
            "--output-dir",
            tmp_path / name,
            "--precision",
            "fp32",
            "--optimizer",
            "sgd",
            "--num-workers",
            int(name == "b"),
            *flags,
        )
    whole, *others = ([row["train/loss"] for row in rows_of(tmp_path / name)] for name in cuts)
    assert others == [pytest.approx(whole, rel=1e-5)] * 2


def test_a_prepared_folder_and_a_bare_token_file_train(cli, book, tmp_path):
    cli("prepare", book, "--output-dir", tmp_path / "data", "--tokenizer", "bpe", "--vocab-size", 300)
    nano = ["--preset", "nano", "--max-steps", 2]
    cli("pretrain", tmp_path / "data", *nano, "--output-dir", tmp_path / "a")
    np.arange(2000, dtype="<u2").__mod__(300).tofile(tmp_path / "ids.bin")
    cli("pretrain", tmp_path / "ids.bin", *nano, "--tokenizer", tmp_path / "data", "--output-dir", tmp_path / "b")
    for name in "ab":
        assert json.loads((tmp_path / name / "final" / "config.json").read_text())["vocab_size"] == 300


def test_data_from_another_tokenizer_of_the_same_size_is_refused(cli, small, tmp_path):
    for name, text in {"a": "abc" * 400, "b": "xyz" * 400}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    cli(*small, "--train-file", tmp_path / "a.txt", "--output-dir", tmp_path / "model", "--max-steps", 1)
    cli("prepare", tmp_path / "b.txt", "--output-dir", tmp_path / "data", "--tokenizer", "char")
    refusal = cli(
        "pretrain",
        tmp_path / "data",
        "--pretrained-model",
        tmp_path / "model",
        "--output-dir",
        tmp_path / "run",
        status=2,
    )
    assert "tokenizer" in refusal.err


def test_epochs_are_kept_and_patience_stops_the_run(cli, small, tmp_path):
    flags = ["--max-steps", -1, "--epochs", 9, "--batch-size", 512, "--lr", 0, "--patience", 2, "--save-each-epoch"]
    assert "Stopping early" in cli(*small, "--output-dir", tmp_path, *flags).err
    assert sorted(path.name for path in tmp_path.glob("model_epoch*")) == [f"model_epoch{n}" for n in (1, 2, 3)]


def test_a_diverging_run_exits_one_and_names_the_step(cli, small, tmp_path):
    failure = cli(*small, "--output-dir", tmp_path, "--optimizer", "sgd", "--lr", 1e30, "--max-grad-norm", 0, status=1)
    assert "not finite at step" in failure.err
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_a_dry_run_shows_the_plan_and_writes_nothing(cli, small, tmp_path):
    shown = " ".join(cli(*small, "--output-dir", tmp_path / "run", "--dry-run", "--accum-iter", 2).out.split())
    for fact in (
        "Parameters:",
        "Tokens per update: 128",
        "Updates: 20",
        "Estimated time",
        "free on the disk",
        "book.txt:",
    ):
        assert fact in shown
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train-file", "missing.txt"], "missing.txt"),
        (["--train-file", "empty.txt"], "empty.txt"),
        (["--train-file", "short.txt"], "too short for one block"),
        (["--n-embd", 30, "--n-head", 4], "not divisible"),
        (["--model-config", "gpt2.json"], "longer than the model's context"),
        (["--scheduler", "cosine"], "warmupcosine"),
        (["--preset", "nanno"], "Did you mean nano"),
        (["--max-step", 3], "Did you mean --max-steps"),
        (["--max-steps", 0], "no update"),
        (["--batch-size", 0], "at least 1"),
        (["--lr", "fast"], "takes a number"),
        (["--skip-steps", "9-3"], "A-B"),
        (["--device", "cuda:99"], "not available"),
        (["--fp16", "--bf16"], "contradicts"),
        (["--fork", "nowhere"], "Cannot fork"),
        (["--monitors", "speed"], "speed"),
        (["--config", "short.txt"], ".toml"),
    ],
)
def test_bad_input_exits_two_and_leaves_nothing(cli, small, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short")
    shape = {"n_positions": 8, "n_layer": 1, "n_head": 2, "n_embd": 16}
    (tmp_path / "gpt2.json").write_text(json.dumps({"model_type": "gpt2", **shape}))
    assert message in cli(*small, "--output-dir", "run", *flags, status=2).err
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_left_alone(cli, small, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "thesis.txt").write_text("mine")
    assert "not a stoker run" in cli(*small, "--output-dir", tmp_path, status=2).err
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "thesis.txt"]


@pytest.mark.slow
def test_a_named_model_without_a_network_is_a_clear_error(book, tmp_path):
    command = ["pretrain", book, "--pretrained-model", "distilbert/distilgpt2", "--output-dir", tmp_path / "run"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-m", "stoker", *command], env=offline, capture_output=True, text=True)
    assert done.returncode == 2
    assert "network" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.sweep
@pytest.mark.hub
def test_published_gpt2_scores_as_in_transformers(cli, shared_data, tmp_path):
    text = (shared_data / "wikitext2_test.txt").read_text(encoding="utf-8")[:5000]
    (tmp_path / "slice.txt").write_text(text, encoding="utf-8")
    scores = json.loads(cli("evaluate", "openai-community/gpt2", tmp_path / "slice.txt", "--json").out)
    loss, count = direct_loss("openai-community/gpt2", text, 1024)
    assert (scores["loss"], scores["count"]) == (pytest.approx(loss, rel=1e-3), count)


@pytest.mark.sweep
def test_the_demo_learns_and_prints_a_sample(cli, tmp_path):
    shown = cli("demo", "--output-dir", tmp_path)
    assert rows_of(tmp_path)[-1]["eval/loss"] < 2
    assert len(shown.out) > 200 and "Try next" in shown.err
    assert cli("demo", "--output-dir", tmp_path).out == shown.out


def test_a_test_split_is_scored_once_and_chooses_nothing(cli, small, book, tmp_path):
    text = book.read_text(encoding="utf-8")
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text(text, encoding="utf-8")
    (data / "test.txt").write_text(text[::-1][:2000], encoding="utf-8")
    said = cli(*small, "--train-file", data, "--output-dir", tmp_path / "run").err
    cli(*small, "--output-dir", tmp_path / "without")

    summary, without = (json.loads((tmp_path / run / "summary.json").read_text()) for run in ("run", "without"))
    assert summary["best_evaluation"] == without["best_evaluation"]
    scores = json.loads(cli("evaluate", tmp_path / "run", data / "test.txt", "--json").out)
    assert summary["test_evaluation"]["loss"] == pytest.approx(scores["loss"], rel=1e-4)
    assert f"{scores['loss']:.4f}" in said


@pytest.mark.parametrize(("steps", "evaluated"), [(102, [26, 52, 78, 102]), (25, [13, 25]), (12, [12])])
def test_a_short_run_is_validated_at_even_steps(cli, book, tmp_path, steps, evaluated):
    shape = "--n-layer 1 --n-head 2 --n-embd 8 --block-size 16 --val-fraction 0.01 --log-to"
    cli("pretrain", book, *shape.split(), "--max-steps", steps, "--output-dir", tmp_path)
    assert [row["step"] for row in rows_of(tmp_path) if "eval/loss" in row] == evaluated
