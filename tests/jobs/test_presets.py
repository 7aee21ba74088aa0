"""Presets and picked settings are valid, fit the data, and train."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.jobs.pretrain import PretrainSettings
from stoker.jobs.text.presets import CLASSIC_RECIPE, MODEL_SIZES, PRESETS, pick_settings
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT


def shape_of(recipe, vocab_size=50257):
    settings = PretrainSettings.from_values({"train_file": "text.txt", "output_dir": "run"} | recipe)
    names = ("architecture", "block_size", "n_layer", "n_head", "n_embd")
    return GPTConfig(vocab_size=vocab_size, **{name: getattr(settings, name) for name in names})


@pytest.mark.parametrize(
    ("name", "published"),
    [("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_model_sizes_have_the_published_number_of_weights(name, published):
    with torch.device("meta"):
        model = GPT(shape_of(CLASSIC_RECIPE | MODEL_SIZES[name]))
    assert sum(weight.numel() for weight in model.parameters()) == published


def test_presets_are_valid_settings_in_order_of_size():
    widths = [shape_of(recipe).n_embd for recipe in PRESETS.values()]
    assert widths == sorted(set(widths))


@given(st.integers(0, 10**12), st.integers(2, 200_000), st.sampled_from(["cpu", "mps", "cuda", "xpu"]))
def test_more_text_never_picks_a_smaller_model_and_a_long_run_never_passes_five_times(tokens, vocab_size, device):
    picked, with_more = (pick_settings(count, vocab_size, device) for count in (tokens, 10 * tokens))
    assert shape_of(picked, vocab_size).n_embd <= shape_of(with_more, vocab_size).n_embd
    trained = picked["max_steps"] * picked["batch_size"] * picked["gradient_accumulation"] * picked["block_size"]
    assert picked["max_steps"] == 200 or (picked["max_steps"] > 200 and trained < 5 * tokens)


def test_a_gpu_gets_a_larger_model_than_a_cpu_when_the_text_can_feed_it():
    assert pick_settings(10**9, 32768, "cuda")["n_embd"] > pick_settings(10**9, 32768, "cpu")["n_embd"]
    assert pick_settings(10**4, 65, "cuda") == pick_settings(10**4, 65, "cpu")


@pytest.mark.slow
def test_nano_beats_the_loss_of_the_plain_loop_on_shakespeare(cli, shared_data, tmp_path):
    text = (shared_data / "tinyshakespeare.txt").read_text()
    train, val, cut = tmp_path / "train.txt", tmp_path / "val.txt", len(text) * 9 // 10
    train.write_text(text[:cut])
    val.write_text(text[cut:])
    cli("pretrain", train, "--val-file", val, "--preset", "nano", "--output-dir", tmp_path / "run")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval/loss"] < 1.909  # What benchmarks/race_baseline.py prints for this split.
