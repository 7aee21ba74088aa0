"""Presets and picked settings are valid, fit the data, and train."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from gpt_samples import sweep_but
from hypothesis import given, strategies as st

from stoker.data.text.vocabulary import suitable_bpe_size
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.run.snapshot import Snapshot
from stoker.runner.device import with_device_class
from stoker.runner.plan import Plan, _wants_compiling
from stoker.runner.task import Workspace
from stoker.runtime import memory
from stoker.runtime.world import World
from stoker.tasks.keywords import KeywordsSettings
from stoker.tasks.pretrain import PretrainSettings
from stoker.tasks.text.model import TextModel, picked_recipe
from stoker.tasks.text.presets import (
    CLASSIC_RECIPE,
    CPU_FLOPS,
    MODEL_SIZES,
    PRESETS,
    largest_vocabulary,
    pick_for_accelerator,
    pick_for_budget,
    pick_for_cpu,
    with_longer_context,
)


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


@given(st.integers(0, 10**12), st.integers(2, 200_000), st.sampled_from([None, 1e12, 3e14]))
def test_more_text_never_picks_a_smaller_model_and_a_long_run_never_reaches_five_epochs(tokens, vocab_size, rate):
    picked, with_more = (
        pick_for_accelerator(count, vocab_size, rate, 16e9) if rate else pick_for_cpu(count, vocab_size)
        for count in (tokens, 10 * tokens)
    )
    assert shape_of(picked, vocab_size).n_embd <= shape_of(with_more, vocab_size).n_embd
    trained = picked["max_steps"] * picked["batch_size"] * picked["gradient_accumulation"] * picked["block_size"]
    assert picked["max_steps"] == 200 or (picked["max_steps"] > 200 and trained < 5 * tokens)


MACHINES = {  # The kind of device, the rate of its matrix product, its free memory, and how many there are.
    "laptop's CPU": ("cpu", 7e11, 12e9, 1),
    "laptop's GPU": ("mps", 3.5e12, 11e9, 1),
    "24 GB card": ("cuda", 1.6e14, 24e9, 1),
    "H100": ("cuda", 7e14, 84e9, 1),
    "eight H100s": ("cuda", 7e14, 84e9, 8),
}
TEXTS = {"5 MB": 5e6, "500 MB": 5e8, "10 GB": 1e10}
BYTES_PER_TOKEN = 4


def with_class(monkeypatch, device, rate, free, settings=None):
    monkeypatch.setattr("stoker.runner.device.peak_flops", lambda device, precision: rate)
    monkeypatch.setattr(memory, "available", lambda device: free)
    return with_device_class(settings or PretrainSettings(), torch.device(device), World())


def choices(monkeypatch, machine, text):
    """Blocks and width, tokens per update, updates, a rank's micro-batch, and whether the model is compiled."""
    device, rate, free, ranks = MACHINES[machine]
    settings = with_class(monkeypatch, device, rate, free)
    vocab_size = largest_vocabulary(CPU_FLOPS) if device == "cpu" else suitable_bpe_size(TEXTS[text])
    workspace = Workspace(Path(), torch.device(device), ranks)
    recipe = picked_recipe(settings, int(TEXTS[text] / BYTES_PER_TOKEN), vocab_size, workspace)
    settings = settings.suggest(**recipe)
    batch = settings.batch_plan(ranks)
    with torch.device("meta"), patch("torch.utils._triton.has_triton", lambda: True):
        plan = Plan(SimpleNamespace(example_lengths=settings.block_size), settings, batch, settings.max_steps)
        compiles = _wants_compiling(plan, GPT(shape_of(recipe, vocab_size)), workspace.device)
    tokens = batch.examples_per_update * settings.block_size
    return (settings.n_layer, settings.n_embd), tokens, settings.max_steps, batch.micro_batch_size, compiles


@pytest.mark.parametrize(
    ("machine", "text", "expected"),
    [
        ("laptop's CPU", "5 MB", ((3, 128), 2048, 890, 16, False)),
        ("laptop's CPU", "500 MB", ((3, 128), 2048, 890, 16, False)),
        ("laptop's CPU", "10 GB", ((3, 128), 2048, 890, 16, False)),
        ("laptop's GPU", "5 MB", ((4, 192), 2048, 2440, 16, False)),
        ("laptop's GPU", "500 MB", ((4, 256), 8192, 6380, 32, False)),
        ("laptop's GPU", "10 GB", ((4, 256), 8192, 6380, 32, False)),
        ("24 GB card", "5 MB", ((4, 192), 2048, 2440, 16, False)),
        ("24 GB card", "500 MB", ((10, 640), 65536, 7630, 8, True)),
        ("24 GB card", "10 GB", ((10, 640), 65536, 7700, 8, True)),
        ("H100", "5 MB", ((4, 192), 2048, 2440, 16, False)),
        ("H100", "500 MB", ((12, 768), 131072, 3810, 32, True)),
        ("H100", "10 GB", ((12, 768), 131072, 9940, 32, True)),
        ("eight H100s", "5 MB", ((4, 192), 2048, 2440, 2, False)),
        ("eight H100s", "500 MB", ((12, 768), 131072, 3810, 16, False)),
        ("eight H100s", "10 GB", ((12, 768), 131072, 9940, 16, True)),
    ],
)
def test_what_a_run_with_no_flags_gets(monkeypatch, machine, text, expected):
    assert choices(monkeypatch, machine, text) == expected


def test_the_class_of_a_device_is_coarse_and_a_stored_run_keeps_its_own(monkeypatch):
    slow, fast = (with_class(monkeypatch, "cuda", rate, free) for rate, free in [(4.5e14, 70e9), (9e14, 84e9)])
    assert slow == fast
    moved = with_class(monkeypatch, "cuda", 5e13, 8e9, PretrainSettings().with_stored(fast.values()))
    assert (moved.device_tflops, moved.device_memory_gb) == (800, 64)


def test_an_hour_s_budget_picks_what_no_flags_do_and_little_memory_a_smaller_model():
    unflagged = pick_for_accelerator(10**10, 32768, 3e14, 64e9)
    assert pick_for_budget(10**10, 32768, 3600 * 3e14, 64e9) | {"max_steps": unflagged["max_steps"]} == unflagged
    assert pick_for_accelerator(10**10, 32768, 3e14, 4e9)["n_embd"] < unflagged["n_embd"]


@pytest.mark.sweep
@pytest.mark.slow
def test_nano_beats_the_loss_of_the_plain_loop_on_shakespeare(cli, shared_data, tmp_path):
    text = (shared_data / "tinyshakespeare.txt").read_text()
    train, val, cut = tmp_path / "train.txt", tmp_path / "val.txt", len(text) * 9 // 10
    train.write_text(text[:cut])
    val.write_text(text[cut:])
    cli("pretrain", train, "--val-file", val, "--preset", "nano", "--output-dir", tmp_path / "run")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval/loss"] < 1.909  # What benchmarks/race_baseline.py prints for this split.


def resolved(cli, tmp_path, *flags, status=0):
    (text := tmp_path / "text.txt").write_text("".join(f"Line {number} of the text.\n" for number in range(300)))
    outcome = cli("pretrain", text, "--max-steps", 2, "--output-dir", tmp_path / "run", *flags, status=status)
    return outcome.err if status else json.loads((tmp_path / "run" / "config.json").read_text())


@pytest.mark.parametrize(
    ("flags", "expected"),
    sweep_but(
        [0, 3],
        [
            ("", (96, "text", [0.5, 0.99], 0.8)),
            ("--n-embd 16", (None, "text", [0.5, 0.99], 0.8)),
            ("--architecture gpt2", (None, "random", [0.5, 0.99], 0.8)),
            ("--optimizer adamw", (96, "text", [0.9, 0.95], None)),
            ("--betas 0.7 0.9", (96, "text", [0.7, 0.9], None)),
            ("--preset nano", (None, "random", [0.8, 0.95], None)),
        ],
    ),
)
def test_a_flag_takes_with_it_what_was_tuned_beside_it(cli, tmp_path, flags, expected):
    config = resolved(cli, tmp_path, *flags.split())
    assert tuple(config[name] for name in ("n_inner", "init", "betas", "momentum")) == expected


def test_a_longer_context_keeps_the_size_of_an_update_and_spares_the_smallest_models():
    usual, small = pick_for_cpu(1_500_000, 4096), pick_for_cpu(50_000, 1024)
    longer = with_longer_context(usual)
    assert longer["block_size"] == 512
    assert longer["block_size"] * longer["batch_size"] == usual["block_size"] * usual["batch_size"]
    assert with_longer_context(small) == small


def picked_for(settings, tokens):
    tokenizer = SimpleNamespace(vocab_size=4096, end_id=0)
    return TextModel.choose(settings).fitted_to(tokenizer, tokens, Workspace(Path(), torch.device("cpu"), 1)).settings


@pytest.mark.parametrize(("architecture", "block_size"), [("llama", 512), ("gpt2", 128)])
def test_learned_positions_keep_the_shorter_context(architecture, block_size):
    assert picked_for(PretrainSettings.from_values({"architecture": architecture}), 1_500_000).block_size == block_size


def test_keywords_does_not_take_the_strong_weight_decay_of_pretraining():
    assert picked_for(KeywordsSettings(), 50_000).weight_decay == 0.3
    assert picked_for(PretrainSettings(), 50_000).weight_decay > 0.3


@pytest.mark.parametrize(("flags", "scales"), [("", [0.5, 1, 3]), ("--architecture modern", [1])])
def test_a_llamas_embedding_and_head_have_learning_rates_of_their_own(cli, book, tmp_path, flags, scales):
    cli("pretrain", book, *flags.split(), "--max-steps", 1, "--lr", 1e-3, "--log-to", "--output-dir", tmp_path)
    [schedule] = Snapshot(tmp_path / "checkpoint-1").shared["schedulers"]
    assert sorted({round(rate / 1e-3, 3) for rate in schedule["base_lrs"]}) == scales


@pytest.mark.parametrize(("flags", "vocab_size"), [("", 300), ("--n-layer 1", 512)])
def test_only_a_run_that_is_all_picked_limits_its_vocabulary(cli, tmp_path, monkeypatch, flags, vocab_size):
    monkeypatch.setattr("stoker.tasks.pretrain.task.largest_vocabulary", lambda flops: 300)
    (text := tmp_path / "text.txt").write_text(Path(json.decoder.__file__).read_text())
    said = cli("pretrain", text, "--tokenizer", "bpe", "--dry-run", "--output-dir", tmp_path / "run", *flags.split())
    assert f"a vocabulary of {vocab_size}" in said.out + said.err


def test_starting_from_the_text_needs_a_head_of_its_own(cli, tmp_path):
    assert "--init random" in resolved(cli, tmp_path, "--architecture", "gpt2", "--init", "text", status=2)
    assert not (tmp_path / "run").exists()


def test_settings_that_would_have_no_effect_are_refused_and_so_is_another_optimizers_learning_rate(cli, tmp_path):
    resolved(cli, tmp_path)
    run, other = tmp_path / "run", ("--max-steps", 3, "--output-dir", tmp_path / "other")
    tuning = (tmp_path / "text.txt", "--pretrained-model", run, *other)
    assert "--init cannot change" in cli("pretrain", "--fork", run, "--init", "random", *other, status=2).err
    assert "--init is for a new model" in cli("pretrain", *tuning, "--init", "text", status=2).err
    assert "--betas instead" in cli("pretrain", *tuning, "--momentum", 0.5, status=2).err
    assert "Give an --lr" in cli("pretrain", "--fork", run, "--optimizer", "adamw", *other, status=2).err


def test_a_run_stored_without_these_settings_does_not_gain_them(cli, tmp_path):
    config = resolved(cli, tmp_path, "--n-inner", 256, "--init", "random", "--betas", 0.9, 0.95)
    stored = {name: value for name, value in config.items() if name not in ("n_inner", "init", "momentum")}
    settings = PretrainSettings().with_stored(stored).suggest(**pick_for_cpu(1000, 30))
    assert (settings.n_inner, settings.init, settings.momentum, settings.betas) == (None, "random", None, (0.9, 0.95))
