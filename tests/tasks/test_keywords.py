"""`stoker keywords` and `stoker evaluate`, end to end on passages that only their keywords can tell."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker.cli.main import main

pytestmark = pytest.mark.slow

TINY = ("--n-layer", 2, "--n-head", 4, "--n-embd", 32, "--batch-size", 16, "--precision", "fp32", "--log-to")


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def weights(run):
    return load_file(run / "final" / "model.safetensors")


@pytest.fixture(scope="module")
def run(toy_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keywords") / "run"
    recipe = ["--epochs", 10, "--lr", 0.02, "--optimizer", "muon", "--weight-decay", 0, *TINY]
    arguments = ["keywords", toy_file, "--val-file", toy_file, "--output-dir", folder, "--save-each-epoch", *recipe]
    assert main([str(argument) for argument in arguments]) == 0
    return folder


def test_it_validates_samples_and_keeps_a_model_after_each_epoch(run):
    evaluations = [row for row in lines(run / "metrics.jsonl") if "eval/loss" in row]
    assert [row["epoch"] for row in evaluations] == list(range(1, 11))
    assert evaluations[0]["eval/coverage"] < evaluations[-1]["eval/coverage"] == 100
    samples = [event for event in lines(run / "events.jsonl") if event["kind"] == "sample"]
    assert {event["step"] for event in samples} == {row["step"] for row in evaluations}
    assert all((run / f"model_epoch{epoch}" / "keywords.json").exists() for epoch in range(1, 11))


def test_it_generates_from_keywords_in_any_order(cli, run):
    assert cli("generate", run, "--keywords", "lamp", "owl").out == "the owl is by the lamp\n"


def test_stock_transformers_gives_the_same_text_and_loss_by_the_documented_format(cli, run, tmp_path, write_rows):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "best"), AutoTokenizer.from_pretrained(run / "best")
    prompt = [tokenizer.eos_token_id, *tokenizer.encode(" fox, boat =")]
    passage = [*tokenizer.encode(" the fox is by the boat"), tokenizer.eos_token_id]
    assert model.generate(torch.tensor([prompt]), max_new_tokens=20)[0].tolist() == prompt + passage

    passage = [*tokenizer.encode(" the boat is by the fox"), tokenizer.eos_token_id]
    loss = model(torch.tensor([prompt + passage]), labels=torch.tensor([[-100] * len(prompt) + passage])).loss.item()
    file = write_rows(tmp_path / "one.jsonl", [{"keywords": "fox, boat", "text": "the boat is by the fox"}])
    scores = json.loads(cli("evaluate", run, file, "--json", "--precision", "fp32").out)
    assert (scores["loss"], scores["count"]) == (pytest.approx(loss, rel=1e-4), len(passage))
    assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)
    assert "shuffled_loss" not in scores


def test_evaluation_shows_that_the_keywords_are_used_at_any_batch_size(cli, run, toy_file):
    arguments = ("evaluate", run, toy_file, "--json", "--max-scored", 12, "--precision", "fp32")
    scores, again = (json.loads(cli(*arguments, "--batch-size", size).out) for size in (5, 64))
    assert (scores["keyword_sets"], scores["coverage"], round(scores["bleu"])) == (12, 100, 100)
    assert scores["loss"] < 0.1 < 0.5 < scores["shuffled_loss"]
    assert all(again[name] == pytest.approx(scores[name], abs=1e-4) for name in ("loss", "shuffled_loss", "bleu"))


def test_an_earlier_run_is_a_starting_point_and_its_embeddings_can_be_frozen(cli, run, toy_file, tmp_path):
    arguments = ("--pretrained-model", run, "--max-steps", 2, "--freeze-embeddings", "--log-to")
    cli("keywords", toy_file, "--output-dir", tmp_path / "more", *arguments)
    before, after = load_file(run / "best" / "model.safetensors"), weights(tmp_path / "more")
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {"model.embed_tokens.weight"}


@pytest.mark.sweep
def test_micro_batches_and_sampling_do_not_change_the_result(cli, toy_file, tmp_path):
    common = ("keywords", toy_file, *TINY, "--max-steps", 4, "--optimizer", "sgd", "--architecture", "gpt2")
    cli(*common, "--output-dir", tmp_path / "plain", "--dropout", 0.1)
    cli(*common, "--output-dir", tmp_path / "sampled", "--dropout", 0.1, "--eval-steps", 1)
    torch.testing.assert_close(weights(tmp_path / "plain"), weights(tmp_path / "sampled"), rtol=0, atol=0)
    cli(*common, "--output-dir", tmp_path / "whole", "--dropout", 0)
    cli(*common, "--output-dir", tmp_path / "split", "--dropout", 0, "--batch-size", 3, "--global-batch-size", 16)
    torch.testing.assert_close(weights(tmp_path / "whole"), weights(tmp_path / "split"))


@pytest.mark.sweep
def test_a_fork_with_nothing_changed_ends_on_the_same_weights(cli, toy_file, tmp_path):
    cli("keywords", toy_file, *TINY, "--max-steps", 6, "--save-steps", 3, "--output-dir", tmp_path / "a")
    cli("keywords", "--fork", tmp_path / "a" / "checkpoint-3", "--output-dir", tmp_path / "b")
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


@pytest.mark.sweep
def test_another_architecture_trains_from_its_config(cli, toy_file, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "llama.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    arguments = ("--model-config", tmp_path / "llama.json", "--max-steps", 20, "--output-dir", tmp_path / "run")
    cli("keywords", toy_file, *arguments, "--log-to")
    losses = [row["train/loss"] for row in lines(tmp_path / "run" / "metrics.jsonl") if "train/loss" in row]
    assert losses[-1] < losses[0]
    assert json.loads(cli("evaluate", tmp_path / "run", toy_file, "--max-scored", 2, "--json").out)["loss"] < losses[0]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["tang_poems_zh.jsonl", "advertisegen_zh.jsonl"])
def test_real_chinese_trains_and_covers_every_keyword_on_request(cli, shared_data, tmp_path, write_rows, name):
    file = write_rows(tmp_path / name, lines(shared_data / name)[:60])
    cli("keywords", file, *TINY, "--max-steps", 3, "--output-dir", tmp_path / "run")
    arguments = ("--require-keywords", "--max-scored", 3, "--max-new-tokens", 40, "--json")
    assert json.loads(cli("evaluate", tmp_path / "run", file, *arguments).out)["coverage"] == 100


def test_cut_rows_are_counted_aloud(cli, toy_file, tmp_path):
    arguments = ("--block-size", 8, "--max-steps", 1, "--val-fraction", 0, "--output-dir", tmp_path / "run")
    assert "256 of 256 rows are longer" in cli("keywords", toy_file, *TINY, *arguments).err


def test_many_rows_are_not_cut_unasked(cli, run, tmp_path, write_rows):
    rows = write_rows(tmp_path / "rows.jsonl", [{"keywords": "owl", "text": "the owl is by the lamp " * 20}] * 5)
    arguments = ("--pretrained-model", run, "--output-dir", tmp_path / "run")
    assert "5 of 5 rows are longer" in cli("keywords", rows, *arguments, status=2).err


def test_a_run_closes_with_the_scores_of_evaluate_and_its_model_remembers_its_columns(
    run, toy_file, tmp_path, write_rows
):
    rows = [{"tags": row["keywords"], "copy": row["text"]} for row in lines(toy_file)]
    rows = list({str(sorted(row["tags"])): row for row in rows}.values())[:12]
    (data := tmp_path / "data").mkdir()
    files = {
        name: write_rows(data / f"{name}.jsonl", part)
        for name, part in [("train", rows[:8]), ("val", rows[6:10]), ("test", rows[10:])]
    }
    options = {"keywords_field": "tags", "max_steps": 1, "precision": "fp32", "log_to": []}
    result = stoker.keywords(data, pretrained_model=run, output_dir=tmp_path / "run", **options)
    assert "6 training and 4 validation rows" in (result.path / "log.txt").read_text()
    assert result.scores == pytest.approx(stoker.evaluate(result.best, files["val"]), abs=1e-4)
    assert result.test_scores == pytest.approx(stoker.evaluate(result.best, files["test"]), abs=1e-4)
    assert stoker.predict(result.best, [{"tags": "lamp, owl"}])[0]["prediction"] == "the owl is by the lamp"


def test_bad_data_leaves_no_run_behind(cli, tmp_path, write_rows):
    file = write_rows(tmp_path / "rows.jsonl", [{"keywords": ["a"], "text": "a"}, {"keywords": ["b"], "txt": "b"}])
    assert "rows.jsonl, line 2" in cli("keywords", file, "--output-dir", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.sweep
def test_a_language_model_is_sampled_at_each_evaluation(cli, tmp_path):
    (tmp_path / "text.txt").write_text("abc" * 2000)
    arguments = (
        "--preset",
        "nano",
        "--max-steps",
        30,
        "--eval-steps",
        15,
        "--output-dir",
        tmp_path / "run",
        "--log-to",
    )
    cli("pretrain", tmp_path / "text.txt", *arguments)
    samples = [event for event in lines(tmp_path / "run" / "events.jsonl") if event["kind"] == "sample"]
    assert [event["step"] for event in samples] == [15, 15, 30, 30]
    assert (samples[-1]["prompt"] + samples[-1]["text"])[:20] in "abc" * 20
