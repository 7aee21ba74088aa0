"""--max-memory-gb, on a device whose memory is made up: 1 GB at rest, and 1 GB for each example in a forward pass."""

import json
from dataclasses import dataclass

import pytest
import torch
from image_samples import write_classes
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_pre_hook
from toys import Crash, counting_reruns

from stoker.models.gpt.model import GPT
from stoker.runtime import memory
from stoker.tasks.text.model import TextModel


@dataclass
class Device:
    free: float = 1000e9
    fails_above: float = 1000e9
    crashes_at: int = -1
    held: float = 1e9
    peak: float = 0
    passes: int = 0

    def forward(self, module, inputs, keywords):
        recomputes = any("forward" in vars(part) for part in module.modules())
        self.held = 1e9 + len(keywords["input_ids"]) * (0.25e9 if recomputes else 1e9)
        self.peak = max(self.peak, self.held)
        self.passes += 1
        if self.passes == self.crashes_at:
            raise Crash
        if self.held > self.fails_above and self.passes > 5:
            torch.rand(3)
            raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.fixture
def device(monkeypatch):
    device = Device()
    build = TextModel.build

    def watched(self):
        model = build(self)
        model.register_forward_pre_hook(device.forward, with_kwargs=True)
        return model

    monkeypatch.setattr(TextModel, "build", watched)
    monkeypatch.setattr(memory, "in_use", lambda _: device.held)
    monkeypatch.setattr(memory, "available", lambda _: device.free)
    monkeypatch.setattr(memory, "release", lambda _: setattr(device, "held", 1e9))
    monkeypatch.setattr(memory, "_set_allocator", lambda options: None)
    return device


@pytest.fixture
def command(book):
    shape = "--n-layer 1 --n-head 2 --n-embd 16 --block-size 16 --tokenizer char --optimizer sgd --precision fp32"
    return ["pretrain", book, *shape.split(), "--batch-size", 8, "--max-steps", 6, "--val-fraction", 0.01, "--log-to"]


def split_of(run):
    config = json.loads((run / "config.json").read_text())
    return config["micro_batch_size"], config["activation_checkpointing"]


def assert_same_weights(run, other):
    weights = [load_file(folder / "final" / "model.safetensors") for folder in (run, other)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_an_update_is_split_and_then_recomputed_to_stay_under_the_cap(cli, command, device, tmp_path):
    cli(*command, "--output-dir", tmp_path / "free")
    assert (split_of(tmp_path / "free"), device.peak) == ((None, False), 9e9)

    device.peak = 0
    said = cli(*command, "--max-memory-gb", 4.5, "--output-dir", tmp_path / "split").err
    assert (split_of(tmp_path / "split"), device.peak) == ((3, False), 4e9)
    assert "3 x 3 examples" in said
    assert_same_weights(tmp_path / "split", tmp_path / "free")

    device.held = 1e9
    device.free = 1.8e9
    _, reruns = counting_reruns(cli, *command, "--output-dir", tmp_path / "tight")
    assert (split_of(tmp_path / "tight"), reruns > 0) == ((2, True), True)
    assert_same_weights(tmp_path / "tight", tmp_path / "free")

    device.held = 1e9
    said = cli(*command, "--max-memory-gb", 1.1, "--output-dir", tmp_path / "none", status=2).err
    assert "needs at least 1.4 GB" in said and not (tmp_path / "none").exists()


@pytest.mark.parametrize(("cap", "size"), [(100, 4), (3.5, 2)])
def test_a_split_is_kept_on_resuming_while_it_fits(cli, command, device, tmp_path, cap, size):
    device.crashes_at = 12
    with pytest.raises(Crash):
        cli(*command, "--max-memory-gb", 6, "--save-steps", 1, "--output-dir", tmp_path / "run")
    assert split_of(tmp_path / "run") == (4, False)
    device.held = device.peak = 1e9
    assert "Resuming" in cli(*command, "--max-memory-gb", cap, "--output-dir", tmp_path / "run").err
    assert (split_of(tmp_path / "run"), device.peak) == ((size, False), (1 + size) * 1e9)


def test_running_out_of_memory_halves_the_micro_batch_and_repeats_the_update(cli, command, device, tmp_path):
    cli(*command, "--output-dir", tmp_path / "free")
    device.passes = 0
    device.fails_above = 3.5e9
    assert "Memory ran out" in cli(*command, "--output-dir", tmp_path / "run").err
    assert split_of(tmp_path / "run") == (2, False)
    assert_same_weights(tmp_path / "run", tmp_path / "free")


def test_a_failure_to_allocate_that_no_split_cures_saves_and_says_what_to_change(cli, command, device, tmp_path):
    device.fails_above = 0
    said = cli(*command, "--output-dir", tmp_path, status=1).err
    assert "not enough memory" in said and "smaller model" in said
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(cli, book, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda _: 6e9)
    monkeypatch.setattr(GPT, "__init__", lambda *_: pytest.fail("It was built."))
    flags = ["--model-size", "gpt2-xl", "--tokenizer", "char", "--dry-run"]
    said = cli("pretrain", book, *flags, "--output-dir", tmp_path / "run", status=2).err
    need = float(said.split("needs at least ")[1].split()[0])
    assert need == pytest.approx(16 * 1.477, abs=3) and "6.0 GB" in said and "smaller model" in said


def test_a_cap_below_what_the_process_holds_is_not_blamed_on_the_model(cli, book, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "in_use", lambda _: 330e6)
    flags = ["--preset", "nano", "--max-memory-gb", 0.2]
    said = cli("pretrain", book, *flags, "--output-dir", tmp_path / "run", status=2).err
    assert "330.0 MB in use" in said and "No model fits" in said and "smaller model" not in said


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/job/step\n")
    for folder, limit in ((tmp_path / "job", "5000000"), (tmp_path / "job" / "step", "max")):
        folder.mkdir()
        (folder / "memory.max").write_text(limit)
        (folder / "memory.current").write_text("4000000")
        (folder / "memory.stat").write_text("anon 1\ninactive_file 2000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "in_use", lambda _: 7)
    assert memory.available(torch.device("cpu")) == 3_000_007


@pytest.mark.slow
def test_a_split_that_changes_the_update_is_warned_of(cli, device, tmp_path):
    def forward(module, inputs):
        if isinstance(module, torch.nn.BatchNorm2d) and module.training:
            device.held = 1e9 + len(inputs[0]) * 1e9

    photos = write_classes(tmp_path / "photos", {"a": 5, "b": 5})
    flags = "--model convnet --n-embd 16 --input-size 16 --batch-size 8 --max-steps 1 --max-memory-gb 6 --log-to"
    with register_module_forward_pre_hook(forward):
        said = cli("classify", photos, *flags.split(), "--output-dir", tmp_path / "run").err
    assert "BatchNorm sees only 4 examples" in said
