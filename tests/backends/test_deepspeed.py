"""The user's own DeepSpeed config: what it may say, and what it may not."""

import csv
import json
import sys

import pytest
import torch
from rank_models import Tagger, VectorToy, assert_near, error_of, tagged, toy_weight, zero_config
from rank_pair import Pair
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import mean_output

import stoker
from stoker.backends.choose import choose_backend
from stoker.optim.build import build_optimizer

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def fit_toy(config, optimizer=True, schedule=None, **options):
    toy = VectorToy()
    chosen = torch.optim.SGD(toy.parameters(), lr=1) if optimizer else None
    trainer = stoker.DeepSpeedTrainer(toy, config)
    trainer.compile(mean_output, chosen, schedule and stoker.get_scheduler(schedule, chosen, 0, 9), **options)
    trainer.fit(DataLoader(TensorDataset(torch.arange(8.0), torch.zeros(8)), 2), verbose=0)
    return toy_weight(trainer)


@pytest.mark.parametrize(
    ("config", "options", "both"),
    [
        ({"gradient_accumulation_steps": 4}, {"grad_accumulation_steps": 2}, ('_steps": 4', "accumulation) is 2")),
        ({"gradient_clipping": 1.0}, {"clip_grad_norm": 0.5}, ('"gradient_clipping": 1.0', "norm) is 0.5")),
        ({"bf16": {"enabled": True}}, {"mixed_precision": False}, ('"bf16.enabled": true', "precision) is fp32")),
        ({"bf16": {"enabled": False}}, {"mixed_precision": "bf16"}, ('"bf16.enabled": false', "precision) is bf16")),
        ({"train_micro_batch_size_per_gpu": 8}, {}, ('per_gpu": 8', "batch-size) is 2")),
        ({"train_batch_size": 2}, {}, ('"train_batch_size": 2', "batch-size) is 4")),
        ({"optimizer": {"type": "AdamW"}}, {}, ('"AdamW"', "is SGD")),
        ({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, {}, ('lr": 0.1', "lr is 1")),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}},
            {"schedule": "constantlr"},
            ("WarmupLR", "--scheduler"),
        ),
    ],
)
def test_a_config_that_contradicts_the_trainer_is_an_error_naming_both(pair, tmp_path, config, options, both):
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    for error in pair(error_of, fit_toy, path, **options):
        assert error.startswith(f"InputError: {path} has")
        assert all(part in error for part in both), error


def test_auto_leaves_a_setting_to_the_trainer(pair):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(keys, "auto") | {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "SGD", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 500, "stage3_prefetch_bucket_size": "auto"},
    }
    assert pair(fit_toy, config, schedule="constantlr", grad_accumulation_steps=2) == [-3.5, -3.5]


def test_what_compile_leaves_unsaid_comes_from_the_config(pair):
    config = zero_config("zero2-offload") | {
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 2.0,
        "optimizer": {"type": "SGD", "params": {"lr": 1.0}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.25, "warmup_max_lr": 0.5}},
    }
    assert pair(fit_toy, config, optimizer=False) == pytest.approx([-2 * 0.25] * 2)


def test_the_monitor_config_gets_the_loss_of_all_ranks_once(pair, tmp_path):
    writer = {"enabled": True, "output_path": str(tmp_path), "job_name": "toy"}
    pair(fit_toy, zero_config("zero1") | {"monitor_config": {"csv_monitor": writer}})
    with (tmp_path / "toy" / "monitors.csv").open() as file:
        assert [float(row["Training Loss"]) for row in csv.DictReader(file)] == [0, -1.5 * 5.5]


def infer(name):
    torch.manual_seed(0)
    net = Tagger()
    trainer = stoker.DeepSpeedTrainer(net, zero_config(name) | {"optimizer": {"type": "Adam"}})
    trainer.compile(nn.CrossEntropyLoss(), inference=True, log_level="error")
    held = sum(weight.numel() for weight in net.parameters())
    stage = trainer.deepspeed_engine.zero_optimization_stage()
    return trainer.predict(tagged().tensors[0]), trainer.evaluate(DataLoader(tagged(), 8))["loss"], held, stage


@pytest.mark.parametrize("name", ["zero2", "zero3", "zero3-offload"])
def test_inference_needs_no_optimizer_and_stage_3_shards_the_weights(pair, name):
    torch.manual_seed(0)
    ids, labels = tagged().tensors
    expected = Tagger()(ids)
    for outputs, loss, held, stage in pair(infer, name):
        assert_near(outputs, expected)
        assert loss == pytest.approx(nn.functional.cross_entropy(expected, labels).item(), abs=1e-5)
        assert (held == 0) == (stage == 3) == name.startswith("zero3")


def compile_muon(config):
    net = Tagger()
    trainer = stoker.DeepSpeedTrainer(net, config)
    trainer.compile(nn.CrossEntropyLoss(), build_optimizer(net, "muon", learning_rate=0.01))
    return trainer.deepspeed_engine.zero_optimization_stage()


def test_muon_is_never_given_flat_slices(pair):
    assert "Muon needs whole matrices" in pair(error_of, compile_muon, zero_config("zero1"))[0]
    assert pair(compile_muon, None) == [0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not valid JSON"),
        ('{"zero_optimization": 3}', '"zero_optimization" must be an object'),
        ('{"zero_optimization": {"stage": 4}}', "Choose 0, 1, 2 or 3"),
        ('{"zero_optimization": {"stage": 2, "offlaod_optimizer": {}}}', "offlaod_optimizer"),
        ('{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}', "nvme"),
        ('{"tensor_parallel": {"autotp_size": 2}}', "splits only the data"),
    ],
)
def test_a_bad_config_is_named(pair, tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text)
    error, _ = pair(error_of, fit_toy, path)
    assert error.startswith(f"InputError: {path}")
    assert message in error


def test_one_process_can_offload_without_a_launcher():
    alone = Pair(1)
    try:
        assert alone(fit_toy, zero_config("zero3-offload"), grad_accumulation_steps=4) == [-3.5]
    finally:
        alone.close()


@pytest.mark.parametrize("name", ["accelerate", "deepspeed"])
def test_a_missing_extra_names_its_install_command(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(stoker.InputError, match=rf"pip install .*\[{name}\]"):
        choose_backend(name)
