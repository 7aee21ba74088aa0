"""A folder export holds the run's model and a card that tells of it; one that fails leaves everything as it was."""

import errno
import json
import os
import re
import runpy
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml
from chat_samples import write_model
from image_samples import write_classes
from safetensors.torch import load_file, save_file

from stoker import InputError, export, load_model
from stoker.cli.main import main
from stoker.exporting import destination

IDS = torch.arange(10)[None]
SHAPE = ("--n-layer", 1, "--n-head", 2, "--n-embd", 16, "--block-size", 16, "--batch-size", 4, "--tokenizer", "char")


@pytest.fixture(scope="module")
def run(book, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private") / "run"
    flags = (*SHAPE, "--architecture", "llama", "--max-steps", 6, "--save-steps", 3, "--precision", "fp32")
    assert main([*map(str, ("pretrain", book, *flags, "--output-dir", folder))]) == 0
    return folder


@pytest.fixture
def model(random_gpt, save_model, bpe):
    return save_model(random_gpt(bpe), bpe)


def stock(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def card_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def snippet_output(folder, monkeypatch, capsys):
    script = folder.with_name("snippet.py")
    script.write_text(re.search(r"```python\n(.*?)```", card_of(folder), re.DOTALL)[1], encoding="utf-8")
    monkeypatch.chdir(folder)
    runpy.run_path(str(script))
    return capsys.readouterr().out


def assert_names_no_path(folder, root):
    for file in folder.iterdir():
        assert bytes(root) not in file.read_bytes(), file.name


@pytest.mark.parametrize(("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_transformers_loads_the_weights_in_the_format_that_was_asked_for(cli, run, tmp_path, name, dtype):
    cli("export", run, tmp_path / "out", "--dtype", name)
    rounded = {key: weight.to(dtype) for key, weight in load_file(run / "best" / "model.safetensors").items()}
    torch.testing.assert_close(stock(tmp_path / "out").state_dict(), rounded, atol=0, rtol=0)
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def test_the_card_has_the_runs_record_and_a_snippet_that_runs(
    cli, run, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    cli("export", run, tmp_path / "out")
    card = card_of(tmp_path / "out")
    loss = json.loads((run / "summary.json").read_text())["closing_evaluation"]["loss"]
    assert yaml.safe_load(card.split("---\n")[1])["pipeline_tag"] == "text-generation"
    for fact in ("`book.txt`", "| `architecture` | `llama` |", f"| `loss` | {loss:.4f} |"):
        assert fact in card
    assert_names_no_path(tmp_path / "out", tmp_path_factory.getbasetemp())
    flags = ["--temperature", 0, "--max-new-tokens", 10, "--precision", "fp32", "--json"]
    greedy = cli("generate", run, "--prompt", "The", *flags).out
    assert snippet_output(tmp_path / "out", monkeypatch, capsys).startswith(json.loads(greedy)["text"])


@pytest.mark.sweep
def test_a_keyword_models_snippet_writes_what_generate_does(cli, toy_file, tmp_path, monkeypatch, capsys):
    cli("keywords", toy_file, *SHAPE, "--tokenizer", "bpe", "--max-steps", 5, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "out")
    greedy = ["--temperature", 0, "--num-beams", 1, "--no-repeat-ngram-size", 0, "--max-new-tokens", 1, "--json"]
    text = json.loads(cli("generate", tmp_path / "out", "--keywords", "river", "morning", *greedy).out)["text"]
    assert "river, morning =" in card_of(tmp_path / "out")
    assert snippet_output(tmp_path / "out", monkeypatch, capsys).lstrip().startswith(text.strip())


def test_the_card_has_the_scores_of_the_saved_model_and_of_the_test_split(cli, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    step = summary["best_evaluation"]["step"]
    summary |= {"closing_evaluation": {"step": step, "loss": 1.5}, "test_evaluation": {"step": step, "loss": 2.5}}
    (copy / "summary.json").write_text(json.dumps(summary))
    cli("export", copy, tmp_path / "out")
    assert "Validation | Test |" in card_of(tmp_path / "out")
    assert "1.5000 | 2.5000 |" in card_of(tmp_path / "out")


def test_what_lies_beside_a_model_is_not_exported(cli, model, tmp_path):
    own = {path.name for path in model.iterdir()}
    for name in ("customer_rows.json", "notes.txt", "model-old.safetensors", "mail.jinja"):
        (model / name).write_text("{}")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"_name_or_path": str(model)}))
    (model / "README.md").write_text(f"---\nbase_model: /mnt/my models/base\n---\nSaved in {model}. See /v1/models.")
    cli("export", model, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*own, "README.md"}
    assert card_of(tmp_path / "out") == "---\nbase_model: base\n---\nSaved in model. See /v1/models."
    assert_names_no_path(tmp_path / "out", tmp_path)


def test_the_card_of_a_checkpoint_has_no_scores_of_other_weights(cli, run, tmp_path):
    cli("export", run / "checkpoint-3", tmp_path / "out")
    assert "| Steps | 3 |" in card_of(tmp_path / "out")
    assert "`loss`" not in card_of(tmp_path / "out")


@pytest.mark.slow
def test_a_classifiers_snippet_gives_the_probabilities_of_predict(cli, tmp_path, monkeypatch, capsys):
    from PIL import Image

    photos = write_classes(tmp_path / "photos", {"a|`a": 4, "b": 4})
    cli("classify", photos, "--n-embd", 32, "--max-steps", 2, "--output-dir", tmp_path / "run")
    cli("export", tmp_path / "run", tmp_path / "out")
    assert "`` a|`a ``" in card_of(tmp_path / "out")
    assert_names_no_path(tmp_path / "out", tmp_path)
    Image.new("RGB", (256, 256), "green").save(tmp_path / "green.png")
    _, label, probability = cli("predict", tmp_path / "run", tmp_path / "green.png").out.splitlines()[1].split(",")
    printed = dict(line.split() for line in snippet_output(tmp_path / "out", monkeypatch, capsys).splitlines())
    assert float(printed[label]) == pytest.approx(float(probability), abs=2e-4)
    assert not load_model(tmp_path / "run").training


@pytest.mark.sweep
def test_scores_of_a_sample_of_the_validation_rows_are_said_to_be_so(cli, write_rows, tmp_path):
    base = write_model(tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n} and one?", "response": "More."} for n in range(10)])
    flags = ["--max-steps", 1, "--val-fraction", 0.4, "--max-scored", 2]
    cli("finetune", rows, "--model", base, *flags, "--output-dir", tmp_path / "run")
    note = "are of 2 of the 4 validation rows"
    assert note in (tmp_path / "run" / "log.txt").read_text().split("On the validation data")[1]
    page = Path(cli("report", tmp_path / "run").out.strip()).read_text(encoding="utf-8")
    assert "<dt>generated answers scored</dt> <dd>at most 2</dd>" in page
    cli("export", tmp_path / "run", tmp_path / "out")
    assert "answers to at most 2 rows" in card_of(tmp_path / "out")


@pytest.mark.slow
def test_an_adapter_is_merged_into_a_folder_that_needs_no_base(cli, write_rows, tmp_path, monkeypatch, capsys):
    from peft import PeftModel

    base = write_model(tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n} and one?", "response": "More."} for n in range(10)])
    flags = ["--system", "Be brief.", "--max-steps", 3, "--lr", 0.01, "--max-scored", 0, "--precision", "fp32"]
    cli("finetune", rows, "--model", base, *flags, "--output-dir", tmp_path / "run")
    expected = PeftModel.from_pretrained(stock(base), tmp_path / "run" / "best")(IDS).logits
    assert not torch.allclose(stock(base)(IDS).logits, expected, atol=0.1)
    torch.testing.assert_close(load_model(tmp_path / "run")(IDS).logits, expected, atol=1e-3, rtol=0)
    flags = ["--temperature", 0, "--max-new-tokens", 40, "--precision", "fp32"]  # The card's snippet computes in fp32.
    greedy = cli("generate", tmp_path / "run", "--prompt", "Hello!", *flags).out

    for folder in (base, tmp_path / "run" / "best"):
        (folder / "customer_rows.json").write_text("{}")
    cli("export", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out" / "customer_rows.json").exists()
    shutil.rmtree(base)
    torch.testing.assert_close(stock(tmp_path / "out")(IDS).logits, expected, atol=1e-3, rtol=0)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    before, after = (summary[name]["loss"] for name in ("first_evaluation", "closing_evaluation"))
    assert f"| `loss` | {before:.4f} | {after:.4f} |" in card_of(tmp_path / "out")
    assert "| Base model | `base` |" in card_of(tmp_path / "out")
    assert f"| Parameters | {stock(tmp_path / 'out').num_parameters():,} |" in card_of(tmp_path / "out")
    assert_names_no_path(tmp_path / "out", tmp_path)
    assert snippet_output(tmp_path / "out", monkeypatch, capsys).strip() == greedy.strip()


@pytest.mark.parametrize("part", ["", "final", "checkpoint-6"])
def test_load_model_gives_the_model_that_transformers_loads(run, part):
    loaded = load_model(run / part)
    assert not any(module.training for module in loaded.modules())
    torch.testing.assert_close(loaded(IDS).logits, stock(run / "final")(IDS).logits)


def test_load_model_refuses_a_folder_without_a_model(tmp_path):
    with pytest.raises(InputError, match="not a model"):
        load_model(tmp_path)


def test_the_current_folder_or_a_mount_point_is_filled_and_not_replaced(cli, run, tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat().st_ino
    cli("export", run, ".")
    assert tmp_path.stat().st_ino == before
    assert {path.name for path in Path().iterdir()} == {"lost+found", "README.md", *os.listdir(run / "best")}  # noqa: PTH208


@pytest.mark.parametrize("target", ["out", "out.gguf"])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_truncated_model_is_refused(cli, run, tmp_path, name, target):
    file = shutil.copytree(run, tmp_path / "run") / "best" / name
    file.write_bytes(file.read_bytes()[:-20])
    assert str(file.parent) in cli("export", tmp_path / "run", tmp_path / "new" / target, status=2).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("target", ["out", "out.gguf"])
@pytest.mark.parametrize(
    ("value", "flags", "message"),
    [(1e6, ["--dtype", "fp16"], "too large for fp16"), (torch.nan, [], "not finite"), (torch.inf, [], "not finite")],
)
def test_weights_that_would_not_survive_are_refused(cli, model, tmp_path, value, flags, message, target):
    weights = load_file(model / "model.safetensors")
    weights["transformer.h.0.mlp.c_fc.weight"][0, 0] = value
    save_file({name: weight.clone() for name, weight in weights.items()}, model / "model.safetensors")
    assert message in cli("export", model, tmp_path / target, *flags, status=2).err
    assert list(tmp_path.iterdir()) == [model]


def test_a_copy_that_computes_something_else_never_takes_its_name(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.exporting.export._rounded", lambda _, weight, __: weight.flip(0))
    assert "failed its check" in cli("export", model, tmp_path / "out", "--dtype", "bf16", status=1).err
    assert list(tmp_path.iterdir()) == [model]


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (full_disk, 1),
        (lambda *_: signal.raise_signal(signal.SIGINT), 130),
        (lambda *_: signal.raise_signal(signal.SIGTERM), 143),
    ],
)
def test_an_export_that_is_cut_short_leaves_nothing(cli, model, tmp_path, monkeypatch, fault, status, exists):
    if exists:
        (tmp_path / "out").mkdir()
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("stoker.exporting.export.model_card", fault)
    cli("export", model, tmp_path / "out", status=status)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("target", "exists"), [("new/out", False), ("out", True), ("out.gguf", False)])
def test_of_two_exports_to_one_target_one_wins_and_the_other_is_told(cli, model, tmp_path, monkeypatch, target, exists):
    target = tmp_path / target
    if exists:
        target.mkdir()
    is_written, is_told, sync = threading.Event(), threading.Event(), destination.sync
    monkeypatch.setattr(destination, "sync", lambda path: (is_written.set(), is_told.wait(), sync(path)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(export, model, target)
        first.add_done_callback(lambda _: is_written.set())  # If it fails, there is nothing to wait for.
        try:
            is_written.wait()
            # Calls from Python take turns, so a second one would wait for the first.
            assert "Another export is writing" in cli("export", model, target, status=2).err
        finally:
            is_told.set()
    assert first.result() == target
    assert target.is_file() or load_model(target)
    assert list(tmp_path.rglob(".*")) == []


def test_a_file_that_appears_meanwhile_is_not_replaced(cli, model, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(
        "stoker.exporting.export.compare", lambda *_: (tmp_path / "out" / "README.md").write_text("mine")
    )
    assert "README.md exists" in cli("export", model, tmp_path / "out", status=2).err
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]


def test_a_missing_exporter_is_told_with_its_install_line(cli, model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert 'pip install "stoker[gguf]"' in cli("export", model, tmp_path / "out.gguf", status=2).err
