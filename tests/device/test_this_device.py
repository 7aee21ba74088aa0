"""Exactness and resuming on this machine's own device. `make check-device` runs these."""

import copy
import json
import shutil
from pydoc_data.topics import topics

import pytest
import torch
from chat_samples import write_model
from encoder_samples import catalogue, write_encoder
from huggingface_samples import gradients, loss_alone, sample_rows, tiny_model
from image_samples import write_classes
from safetensors.torch import load_file
from toys import assert_identical, rows_of

from stoker import Trainer
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.scoring import padded
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.registry import TASKS
from stoker.runtime.device import autocast, choose_device, choose_precision

pytestmark = [pytest.mark.device, pytest.mark.slow]

SMALL_GPT = ["--n-layer", 2, "--n-head", 2, "--n-embd", 32, "--tokenizer", "char"]
OTHER_JOBS = ["classify texts", "finetune in 4 bits", "finetune on pairs", "finetune on a reward"]


@pytest.fixture
def device(pytestconfig):
    named = pytestconfig.getoption("on_device")
    found = choose_device(named or "auto")
    if found.type == "cpu" and not named:
        pytest.skip("no accelerator; --on-device cpu runs it on the CPU")
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # A command leaves TF32 on.
    yield found.type
    torch.set_float32_matmul_precision(precision)


@pytest.mark.parametrize("architecture", ["gpt2", "modern", "llama"])
def test_uneven_micro_batches_give_the_update_of_a_plain_loop_on_the_cpu(device, architecture):
    assert_update_of_a_plain_loop(device, architecture)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_labels_that_a_gpt_shifts_and_pads_are_counted_on_the_cpu_too(architecture):
    assert_update_of_a_plain_loop("cpu", architecture)


def assert_update_of_a_plain_loop(device, architecture):
    config = GPTConfig(
        architecture=architecture, vocab_size=50, block_size=16, n_layer=2, n_head=2, n_embd=32, dropout=0
    )
    torch.manual_seed(0)
    plain, ours = GPT(config), GPT(config)
    ours.load_state_dict(plain.state_dict())
    ids = torch.randint(50, (6, 16))
    labels = ids.masked_fill(torch.arange(16) > 2 + 3 * torch.arange(6)[:, None], -100)

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        plain(ids, labels=labels).loss.backward()
        optimizer.step()
    trainer = Trainer(ours.to(device))
    trainer.compile(None, torch.optim.SGD(ours.parameters(), lr=0.1), grad_accumulation_steps=3)
    batches = [{"input_ids": ids[rows], "labels": labels[rows]} for rows in (slice(1), slice(1, 4), slice(4, 6))]
    trainer.fit(batches, epochs=3, verbose=0)
    torch.testing.assert_close(ours.cpu().state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_packed_rows_in_the_device_s_own_precision_give_the_update_of_rows_alone_on_the_cpu(device, family):
    stock, rows, device = tiny_model(family, initializer_range=0.05), sample_rows(), choose_device(device)
    model = ready_for_rows(copy.deepcopy(stock).to(device)).train()
    assert model.forward.packs
    with autocast(device, choose_precision("auto", device)):
        loss = model(**padded(rows)).loss
    found, expected = (
        torch.cat([gradient.flatten().cpu() for gradient in each.values()])
        for each in (gradients(model, 256 * loss), gradients(stock, 256 * loss_alone(stock, rows)))
    )
    assert (found - expected).norm() < 0.1 * expected.norm()


def command_for(job, folder):
    def table(rows):
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return folder / "rows.jsonl"

    if job == "classify":
        return [job, write_classes(folder / "photos", {"a": 12, "b": 12}), "--model", "convnet", "--n-embd", 16]
    if job == "classify texts":
        rows = [{"text": row["query"], "label": "l" in row["query"]} for row in catalogue()]
        return ["classify", table(rows), "--model", write_encoder(folder / "encoder")]
    if job == "embed":
        return [job, table(catalogue()), "--model", write_encoder(folder / "encoder")]
    if job.startswith("finetune"):
        answers = {"chosen": "Four", "rejected": "six"} if job.endswith("pairs") else {"completion": "Four"}
        rows = [{"prompt": "two " * n} | answers for n in range(1, 25)]
        command = ["finetune", table(rows), "--model", write_model(folder / "base"), "--max-scored", 1]
        if job.endswith("reward"):
            (folder / "checks.py").write_text("def low(completion_ids): return [-sum(ids) for ids in completion_ids]")
            command += ["--reward", f"{folder / 'checks.py'}:low", "--num-generations", 2, "--max-new-tokens", 4]
        if job.endswith("4 bits"):
            pytest.importorskip("bitsandbytes")
            command.append("--load-in-4bit")
        return command
    if job == "keywords":
        rows = [{"keywords": [str(n)], "text": f"{n} cats"} for n in range(24)]
        return [job, table(rows), *SMALL_GPT, "--dropout", 0.1]
    assert job == "pretrain", f"Add a command for {job}."
    (folder / "book.txt").write_text("\n".join(topics.values())[:8000], encoding="utf-8")
    return [job, folder / "book.txt", *SMALL_GPT, "--block-size", 32, "--dropout", 0.1]


def final_weights(run):
    [file] = (run / "final").glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("job", [*(task.name for task in TASKS), *OTHER_JOBS])
def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(cli, device, job, tmp_path):
    arguments = [*command_for(job, tmp_path), "--device", device, "--deterministic", "--val-fraction", 0.2]
    arguments += ["--batch-size", 4, "--max-steps", 4, "--save-steps", 2, "--output-dir"]
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    cli(*arguments, unbroken)
    shutil.copytree(unbroken, resumed, ignore=shutil.ignore_patterns("final", "checkpoint-4", "summary.json"))
    assert "after step 2" in cli(*arguments, resumed).err
    assert_identical(final_weights(resumed), final_weights(unbroken))


def test_a_run_in_the_device_s_own_precision_follows_fp32_on_the_cpu(cli, device, tmp_path):
    arguments = [*command_for("pretrain", tmp_path), "--preset", "nano", "--dropout", 0, "--max-steps", 10]
    cli(*arguments, "--device", device, "--output-dir", tmp_path / "own")
    cli(*arguments, "--device", "cpu", "--precision", "fp32", "--output-dir", tmp_path / "cpu")
    own, on_cpu = rows_of(tmp_path / "own"), rows_of(tmp_path / "cpu")
    assert own[-1]["eval/loss"] == pytest.approx(on_cpu[-1]["eval/loss"], rel=0.02)
    assert own[-1]["eval/loss"] < 0.9 * own[0]["train/loss"]
