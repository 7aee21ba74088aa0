"""The Trainer and every command, once each. test_systems.py runs this in processes that play another machine.

It runs on the device that STOKER_TEST_DEVICE names, and holds what comes out against the CPU's results.
"""

import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from toys import Crash, CrashAt, assert_identical, rows_of

from stoker import EarlyStopping, Run, Trainer

DEVICE = os.environ.get("STOKER_TEST_DEVICE", "cpu")
TINY = ("--preset", "nano", "--n-layer", 1, "--n-head", 2, "--n-embd", 16)
SHORT = ("--max-steps", 3, "--batch-size", 4, "--eval-steps", 0, "--logging-steps", 1, "--precision", "fp32")

pytestmark = pytest.mark.filterwarnings(r"error::EncodingWarning:stoker\..*")


@pytest.fixture
def run(tmp_path, hurried):
    return tmp_path / "运行"


@pytest.fixture
def train(cli, run, tmp_path):
    """Train, and check that the run ends the same if it is resumed, or if it is made on the CPU."""

    def train(command, *arguments, has_dropout=False, reward=()):
        arguments = (
            command,
            *arguments,
            *reward,
            *SHORT,
            "--save-steps",
            1,
            *(("--dropout", 0.1) if has_dropout else ()),
        )
        cli(*arguments, "--output-dir", run, "--device", DEVICE, "--deterministic")

        resumed = tmp_path / "resumed"
        shutil.copytree(run, resumed, ignore=shutil.ignore_patterns("final", "checkpoint-[23]"))
        cli(command, "--output-dir", resumed, "--device", DEVICE, "--keep-checkpoints", 1, *reward)
        assert_identical(weights(resumed), weights(run))
        assert [path.name for path in resumed.glob("*checkpoint*")] == ["checkpoint-3"]

        if DEVICE != "cpu" and not has_dropout and not reward:  # Each device draws other numbers.
            cli(*arguments, "--output-dir", tmp_path / "on-cpu", "--device", "cpu")
            assert losses(run) == pytest.approx(losses(tmp_path / "on-cpu"), rel=1e-2)

    return train


@pytest.fixture
def use(cli, run):
    """What a command prints for the run's model, on the device and on the CPU."""

    def use(command, *arguments):
        devices = dict.fromkeys((DEVICE, "cpu"))
        printed = [cli(command, run, *arguments, "--device", each, "--precision", "fp32").out for each in devices]
        assert printed[0].strip()
        return printed[0], printed[-1]

    return use


def weights(run):
    [file] = (run / "final").glob("*.safetensors")
    return load_file(file)


def losses(run):
    return [row["train/loss"] for row in rows_of(run) if "train/loss" in row]


def assert_same_scores(printed):
    found, expected = ({k: v for k, v in json.loads(each).items() if isinstance(v, float)} for each in printed)
    assert found and found == pytest.approx(expected, rel=1e-2)


def assert_same_text(printed):
    assert printed[0] == printed[1]


def assert_exports(cli, run, name, *flags):
    said = cli("export", run, run.with_name(name), *flags).err
    if name.endswith(".gguf"):  # Only llama.cpp can run it, which the tests of exporting do.
        with run.with_name(name).open("rb") as file:
            assert file.read(4) == b"GGUF"
    else:
        assert "Loaded again" in said
    assert run.with_name(name).exists()
    assert not list(run.parent.glob(".*"))


def test_the_trainer(tmp_path):
    X = torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(0))
    batches = [(x, (x[:, 0] > 0).long()) for x in X]

    def fit(name, *callbacks):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
        model[0].requires_grad_(False)
        trainer = Trainer(model.to(DEVICE))
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0], device=DEVICE))
        metrics = ["acc", "f1", "auc", "perplexity", MeanScore()]
        trainer.compile(loss, torch.optim.AdamW(model.parameters()), metrics=metrics, grad_accumulation_steps=2)
        callbacks = [EarlyStopping("val_loss", patience=5, restore_best_weights=True), *callbacks]
        run = Run(tmp_path / name, save_steps=1, keep_checkpoints=1, log_to=["csv", "tensorboard"])
        trainer.fit(batches, epochs=2, validation_data=batches, run_dir=run, callbacks=callbacks, verbose=0)
        return trainer

    whole = fit("whole")
    with pytest.raises(Crash):
        fit("cut", CrashAt(3))
    fit("cut")
    assert_identical(weights(tmp_path / "cut"), weights(tmp_path / "whole"))

    scores = whole.evaluate(batches)
    logits = whole.predict(X.flatten(0, 1).to(DEVICE)).cpu()
    labels = torch.cat([y for _, y in batches])
    expected = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))(logits, labels).item()
    assert scores["loss"] == pytest.approx(expected, rel=1e-2)
    assert scores["MeanScore"] == pytest.approx(logits.mean().item(), abs=1e-3)


class MeanScore:
    """A metric of the user's, whose result stays on the device."""

    def reset(self):
        self.scores = []

    def update(self, scores, labels):
        self.scores.append(scores.detach())

    def compute(self):
        return torch.cat(self.scores).mean()


@pytest.mark.parametrize("architecture", ["modern", "gpt2"])
def test_pretraining(cli, train, use, run, text, architecture):
    shape = (*TINY, "--architecture", architecture, "--block-size", 8, "--tokenizer", "bpe", "--vocab-size", 300)
    is_modern = architecture == "modern"
    more = ("--optimizer", "muon", "--gradient-stats-steps", 1) if is_modern else ("--activation-checkpointing",)
    train("pretrain", text, *shape, *more, "--gradient-accumulation", 2, has_dropout=not is_modern)
    assert_same_scores(use("evaluate", text, "--json"))
    decoding = ("--num-samples", 2) if is_modern else ("--num-beams", 2, "--temperature", 0)
    assert_same_text(use("generate", "--prompt", "白色", "--max-new-tokens", 9, *decoding))
    assert "examples" in cli("inspect", run, "--step", 2, "--device", DEVICE).out
    assert_exports(cli, run, *(("folder", "--dtype", "bf16") if is_modern else ("model.gguf",)))


def test_preparing_dry_runs_forks_and_reports(cli, run, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A report of several runs is written there.
    cli("prepare", text, "--tokenizer", "char", "--output-dir", tmp_path / "tokens")
    flags = (*TINY, "--block-size", 16, *SHORT, "--device", DEVICE)
    cli("pretrain", tmp_path / "tokens", *flags, "--output-dir", run)
    cli("pretrain", "--fork", run, "--max-steps", 4, "--output-dir", tmp_path / "fork", "--device", DEVICE)
    cli("report", run, tmp_path / "fork")
    assert len(losses(tmp_path / "fork")) >= 1

    arguments = ("pretrain", text, "--tokenizer", "char", *flags, "--output-dir", tmp_path / "other")
    assert "Estimated time" in cli(*arguments, "--dry-run").out
    assert "--min-lr" in cli(*arguments, "--min-lr", 9, status=2).err  # Refused once its data is mapped.
    cli(*arguments)


@pytest.mark.parametrize("method", ["lora", "full", "dpo"])
def test_finetuning(cli, train, use, run, base, answers, pairs, monkeypatch, method):
    rows = pairs if method == "dpo" else answers
    flags = ("--model", base, "--val-fraction", 0.3, "--lora-rank", 0 if method == "full" else 2)
    train("finetune", rows, *flags, has_dropout=method == "lora")
    assert_same_scores(use("evaluate", rows, "--json"))
    if method == "lora":
        monkeypatch.setattr("sys.stdin", io.StringIO("two\nthree\n/exit\n" * 2))
        assert_same_text(use("chat", "--max-new-tokens", 4, "--temperature", 0))
        assert_exports(cli, run, "folder")


def test_training_on_a_reward(train, base, answers, reward):
    train("finetune", answers, "--model", base, "--val-fraction", 0.3, reward=reward)


def test_serving(cli, base):
    pytest.importorskip("fastapi")
    from stoker.cli.serve import ServeSettings
    from stoker.serving.server import Server

    server = Server(ServeSettings(model=str(base), port=0, device=DEVICE, precision="fp32"))
    body = {"model": "any", "messages": [{"role": "user", "content": "two"}], "max_tokens": 5, "temperature": 0}

    def ask():
        connection = HTTPConnection(server.url.removeprefix("http://"), timeout=120)
        try:
            connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())["choices"][0]["message"]["content"]
        finally:
            connection.close()
            server.stop()

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask)
        server.run()
    greedy = ("--max-new-tokens", 5, "--temperature", 0, "--device", "cpu", "--precision", "fp32")
    assert answer.result().strip() == cli("generate", base, "--chat", "--prompt", "two", *greedy).out.strip()


def test_embedding(cli, train, use, run, encoder, queries):
    train("embed", queries, "--model", encoder, "--val-fraction", 0.3)
    assert_same_scores(use("evaluate", queries, "--json"))
    assert_exports(cli, run, "folder")


def test_classifying_texts(train, use, encoder, tickets):
    train("classify", tickets, "--model", encoder)
    assert_same_scores(use("evaluate", tickets, "--json"))


def test_keywords(train, use, passages):
    train("keywords", passages, "--val-fraction", 0.25, *TINY, "--block-size", 16, has_dropout=True)
    assert_same_scores(use("evaluate", passages, "--json", "--max-new-tokens", 3))
    assert_same_text(use("generate", "--keywords", "cat", "--require-keywords", "--max-new-tokens", 5))


@pytest.mark.parametrize("model", ["convnet", "backbone", "head"])
def test_classifying(cli, train, use, run, photos, tmp_path, model):
    from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetModel

    flags = ("--model", "convnet", "--n-embd", 16, "--ema", "--mixup", 0.8)
    if model != "convnet":
        ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path / "resnet")
        ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(tmp_path / "resnet")
        flags = ("--model", tmp_path / "resnet", *(("--freeze-backbone",) if model == "head" else ()))
    train("classify", photos, *flags, "--num-workers", 2)
    assert_same_scores(use("evaluate", photos, "--json"))
    found, expected = ([line.split(",")[:2] for line in each.splitlines()] for each in use("predict", photos / "val"))
    assert found == expected
    if model == "backbone":
        assert_exports(cli, run, "folder", "--dtype", "fp16")
