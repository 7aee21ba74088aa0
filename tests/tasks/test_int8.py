"""Training LoRA with frozen weights in 8 bits: its gradient, when it is taken, and what never depends on it."""

import json
import shutil

import pytest
import torch
from chat_samples import write_model
from gpt_samples import relative_error
from huggingface_samples import disturb, gradients, sample_rows, tiny_model
from safetensors.torch import load_file

from stoker.generation.llama import LlamaDecoder
from stoker.kernels.int8 import Int8Matrix
from stoker.kernels.native import kernels_for
from stoker.models.huggingface import tuning
from stoker.models.huggingface.adapters import add_lora
from stoker.models.huggingface.scoring import padded
from stoker.models.huggingface.tuning import generate_in_8_bits, multiply_in_8_bits, ready_for_rows
from stoker.runner import int8

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

BATCH = padded(sample_rows())
ADAPTER = "final/adapter_model.safetensors"


@pytest.fixture
def products(monkeypatch):
    """The shape of the weight in each product that is taken in 8 bits."""
    shapes, product = [], Int8Matrix.product

    def counted(matrix, *arguments, **options):
        shapes.append((matrix.outputs, matrix.inputs))
        return product(matrix, *arguments, **options)

    monkeypatch.setattr(Int8Matrix, "product", counted)
    return shapes


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize(("family", "targets"), [("llama", ()), ("qwen3", ("q_proj", "v_proj")), ("gpt2", ())])
def test_the_gradient_is_near_that_in_fp32_and_evaluation_is_untouched(family, targets, both_ways, products):
    model = tiny_model(family, initializer_range=0.1)
    add_lora(model, 4, 8, targets)
    model = disturb(ready_for_rows(model)).train()

    def loss_and_gradient():
        loss = model(**BATCH).loss
        return loss.item(), torch.cat([each.flatten() for each in gradients(model, loss).values()])

    exact_loss, exact = loss_and_gradient()
    multiply_in_8_bits(model, torch.float32, both_ways=both_ways)
    loss, found = loss_and_gradient()
    assert loss == pytest.approx(exact_loss, rel=5e-3 if both_ways else 1e-6)
    assert 0 < (found - exact).norm() / exact.norm() < (0.1 if both_ways else 0.03)
    assert (32, 96) in products  # The head, backwards.
    assert ((96, 32) in products) == both_ways

    products.clear()
    assert model.eval()(**BATCH).loss.item() == exact_loss
    assert not products


def test_a_large_model_keeps_no_copies_and_gets_the_same_products(monkeypatch):
    def loss_and_copies(most_weights):
        monkeypatch.setattr(tuning, "_MOST_WEIGHTS_COPIED", most_weights)
        model = tiny_model("llama")
        add_lora(model, 4, 8)
        multiply_in_8_bits(ready_for_rows(model).train(), torch.float32, both_ways=True)
        vars(model.lm_head).pop("int8", None)
        loss = model(**BATCH).loss
        loss.backward()
        return loss.item(), sum(len(layer.int8._copies) for layer in model.modules() if hasattr(layer, "int8"))

    loss, copies = loss_and_copies(1e9)
    assert copies > 14
    assert loss_and_copies(0) == (loss, 0)


@pytest.mark.parametrize("options", [{"attention_bias": True}, {"intermediate_size": 2100}])
@torch.no_grad()
def test_decoding_in_c_takes_the_same_products_as_the_layers(options):
    if not kernels_for(torch.float32):
        pytest.skip("This processor has no kernels.")
    model = disturb(tiny_model("llama", initializer_range=0.05, **options)).requires_grad_(False).eval()
    rows = [tuple(ids[:12].tolist()) for ids, _ in sample_rows()[-2:]]
    exact = LlamaDecoder(model).next_logits(rows)
    generate_in_8_bits(model, torch.float32)
    found = LlamaDecoder(model).next_logits(rows)
    by_layers = torch.stack([model(input_ids=torch.tensor([row])).logits[0, -1] for row in rows])
    assert relative_error(found, by_layers) < relative_error(found, exact) / 2
    assert relative_error(found, exact) < 0.05
    assert torch.equal(LlamaDecoder(model).next_logits(rows[1:]), found[1:])


def test_a_model_generates_in_8_bits_only_when_asked(command, cli, monkeypatch, products):
    monkeypatch.setenv("STOKER_NATIVE", "0")
    asking = ("generate", command[3], "--prompt", "two", "--max-new-tokens", 2, "--temperature", 0)
    cli(*asking)
    assert not products
    cli(*asking, "--precision", "int8")
    assert products


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    (folder / "rows.csv").write_text("question,answer\n" + "".join(f"two {n},Four\n" for n in range(40)))
    flags = ("--max-steps", 4, "--save-steps", 2, "--max-scored", 0, "--log-to")
    return ("finetune", folder / "rows.csv", "--model", write_model(folder / "base"), *flags)


def precision_of(run):
    return json.loads((run / "config.json").read_text())["precision"]


def cut_short(run, to):
    return shutil.copytree(run, to, ignore=shutil.ignore_patterns("final", "best", "checkpoint-4"))


@pytest.mark.parametrize("begins_in_8_bits", [False, True])
def test_a_run_keeps_its_precision_and_resumes_bit_for_bit(begins_in_8_bits, command, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "has_fast_int8", lambda dtype: True)
    monkeypatch.setattr(int8, "_FEWEST_FROZEN_BYTES", 0 if begins_in_8_bits else 1e8)
    whole = tmp_path / "whole"
    assert ("in int8" in cli(*command, "--output-dir", whole).err) == begins_in_8_bits

    monkeypatch.setattr(int8, "_FEWEST_FROZEN_BYTES", 1e8 if begins_in_8_bits else 0)
    cut = cut_short(whole, tmp_path / "cut")
    assert "Resuming" in cli(*command, "--output-dir", cut).err
    assert (precision_of(cut) == "int8") == begins_in_8_bits
    torch.testing.assert_close(load_file(cut / ADAPTER), load_file(whole / ADAPTER), rtol=0, atol=0)


def test_it_can_be_asked_for_without_the_kernels_and_cannot_be_changed_midway(
    command, cli, tmp_path, monkeypatch, products
):
    monkeypatch.setenv("STOKER_NATIVE", "0")
    cli(*command, "--output-dir", tmp_path / "run", "--precision", "int8")
    assert precision_of(tmp_path / "run") == "int8"
    assert products
    cut = cut_short(tmp_path / "run", tmp_path / "cut")
    assert "precision" in cli(*command, "--output-dir", cut, "--precision", "fp32", status=2).err


def test_it_is_refused_where_nothing_is_frozen(command, cli, tmp_path):
    refusal = cli(*command, "--output-dir", tmp_path, "--precision", "int8", "--lora-rank", 0, status=2).err
    assert "frozen weights" in refusal
