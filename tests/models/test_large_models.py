"""A large base, played by a tiny one: what it is held in, by every command, and how its memory is counted."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from chat_samples import write_model
from huggingface_samples import sample_rows, tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from stoker.data.tokenizer import build_tokenizer
from stoker.models import language
from stoker.models.huggingface import loading, trial
from stoker.models.huggingface.adapters import add_lora
from stoker.models.huggingface.scoring import padded
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.runtime.adapter_folder import BASE_RECORD
from stoker.runtime.device import CPU
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.model import ChatModel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

QUICK = ("--max-steps", 2, "--lr", 0.01, "--max-scored", 1, "--val-fraction", 0.25)
IDS = torch.arange(3, 20)[None]


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_MOST_BYTES_WIDENED", 0)
    folder = write_model(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, disable_mmap=True).save_pretrained(folder)
    return folder


@pytest.fixture
def rows(write_rows, tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [{"prompt": "two " * n, "completion": "six"} for n in range(1, 9)])


@pytest.fixture
def loaded(monkeypatch):
    """Gives the types in which each model that was loaded since the last call holds a matrix of its blocks."""
    models, load = [], loading.load_with_transformers

    def noted(*arguments, **options):
        models.append(load(*arguments, **options))
        return models[-1]

    for module in (loading, language):
        monkeypatch.setattr(module, "load_with_transformers", noted)

    def types():
        found = {model.model.layers[0].mlp.up_proj.weight.dtype for model in models}
        models.clear()
        return found

    return types


def settings_for(model, **values):
    return FinetuneSettings.from_values({"model": str(model), **values})


def test_no_command_widens_a_large_base(cli, base, rows, loaded, tmp_path):
    pytest.importorskip("bitsandbytes")
    from peft import PeftModel

    run = tmp_path / "run"
    cli("finetune", rows, "--model", base, *QUICK, "--precision", "fp32", "--output-dir", run)
    assert loaded() == {torch.bfloat16}
    for command in (("evaluate", run, rows, "--max-scored", 1), ("generate", run, "--prompt", "two")):
        cli(*command, "--max-new-tokens", 2)
        assert loaded() == {torch.bfloat16}
        cli(*command, "--max-new-tokens", 2, "--load-in-4bit")
        assert loaded() == {torch.uint8}
    cli("export", run, tmp_path / "merged")
    assert loaded() == {torch.bfloat16}

    exact = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), run / "best")
    found = language.load_for_inference(run / "best", CPU, "fp32")(input_ids=IDS).logits
    torch.testing.assert_close(found, exact(input_ids=IDS).logits, rtol=1e-4, atol=1e-5)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    rounded_once = exact.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(merged, rounded_once, rtol=0, atol=0)


@pytest.mark.sweep
def test_qlora_quantises_its_scales_too_unless_its_adapter_was_trained_otherwise(cli, base, rows, tmp_path):
    pytest.importorskip("bitsandbytes")
    from peft import PeftModel

    cli("finetune", rows, "--model", base, *QUICK, "--load-in-4bit", "--output-dir", tmp_path / "run")
    adapter = tmp_path / "run/best"
    for is_double in (True, False):
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_double)
        stock = AutoModelForCausalLM.from_pretrained(
            base, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
        )
        expected = PeftModel.from_pretrained(stock.dequantize(), adapter)(input_ids=IDS).logits
        continued = ChatModel.choose(settings_for(adapter, precision="fp32"), CPU).load()
        for model in (language.load_for_inference(adapter, CPU, "fp32"), continued):
            assert model.model.layers[0].mlp.up_proj.weight.quant_state.nested == is_double
            torch.testing.assert_close(model(input_ids=IDS).logits, expected, rtol=1e-4, atol=1e-5)
        fingerprint = read_json(adapter / BASE_RECORD)["fingerprint"]
        write_json(adapter / BASE_RECORD, {"format_version": 1, "fingerprint": fingerprint, "load_in_4bit": True})


@pytest.mark.sweep
def test_the_notebook_for_a_t4_runs_with_a_tiny_model(base, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.chdir(tmp_path)
    build_tokenizer("bpe", lambda: ["the attic"], 260).save(base)  # One that llama.cpp follows.
    cells = read_json(Path(__file__).parents[2] / "examples/qlora_on_a_t4.ipynb")["cells"]
    first, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec("\n".join([first, "MODEL, STEPS = 'base', 2", *others]), {})
    assert read_json(tmp_path / "runs/bookings/best" / BASE_RECORD)["load_in_4bit"]
    assert (tmp_path / "bookings.gguf").exists()


def test_qlora_computes_in_fp16_on_a_card_without_bf16(base):
    pytest.importorskip("bitsandbytes")
    model = loading.load_frozen(base, "fp16", in_4bit=True)
    assert {weight.dtype for weight in model.parameters()} == {torch.uint8, torch.float16}
    assert model.model.layers[0].mlp.up_proj.compute_dtype == torch.float16


@pytest.mark.parametrize("family", ["mixtral", pytest.param("llama", marks=pytest.mark.sweep)])
def test_the_memory_of_a_base_in_4_bits_is_counted_as_it_is_held(family, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(family).save_pretrained(tmp_path)
    chosen = ChatModel.choose(settings_for(tmp_path, precision="bf16", load_in_4bit=True), CPU)
    held = sum(weight.nbytes for weight in loading.load_frozen(tmp_path, "bf16", in_4bit=True).parameters())
    assert chosen.size(chosen.meta_model()).frozen_bytes == held


def test_experts_in_mxfp4_load_in_16_bits_and_are_tuned(tmp_path):
    tiny_model("gpt_oss", intermediate_size=32).bfloat16().save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        # Each byte holds the codes of 0.5 and -1, and the scale of 127 - 3 stands for an eighth.
        state[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xA1, dtype=torch.uint8)
        state[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in state.items()}, tmp_path / "model.safetensors")
    config = read_json(tmp_path / "config.json") | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = loading.load_frozen(tmp_path, "bf16")
    assert model.model.layers[0].mlp.experts.down_proj.unique().tolist() == [-1 / 8, 0.5 / 8]
    chosen = ChatModel.choose(settings_for(tmp_path, precision="bf16"), CPU)
    assert chosen.size(chosen.meta_model()).frozen_bytes == sum(weight.nbytes for weight in model.parameters())
    add_lora(model, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        ready_for_rows(model).train()(**padded(sample_rows())).loss.backward()
    assert model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.grad.any()
    with pytest.raises(InputError, match="Leave out --load-in-4bit"):
        loading.load_frozen(tmp_path, "bf16", in_4bit=True)


def test_of_two_ranks_that_start_together_one_makes_a_trial(tmp_path, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor
    from threading import Event

    monkeypatch.setattr(trial, "_FEWEST_WEIGHTS_REMEMBERED", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path))
    trials, overlap = [], Event()

    def slow_trial():
        trials.append(True)
        return overlap.set() if len(trials) > 1 else overlap.wait(0.5)

    ask = partial(trial.remembered, tiny_model("llama"), "question", slow_trial)
    with ThreadPoolExecutor(2) as pool:
        assert [future.result() for future in [pool.submit(ask), pool.submit(ask)]] == [False, False]
    assert len(trials) == 1
