import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_fits import batches, small_trainer, weights
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR

from stoker import Checkpoint, Trainer
from stoker.runtime.errors import InputError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pair(tied=False):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if tied:
        model[1].weight = model[0].weight
    return Trainer(model)


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "read"), [("w.pt", torch.load), ("weights", torch.load), ("w.safetensors", load_file)]
)
def test_weights_are_a_plain_state_dict_under_a_bare_file_name(name, read):
    saved, loaded = pair(), pair()
    saved.save_weights(name)
    loaded.load_weights(name)
    assert_same(read(name), weights(saved))
    assert_same(weights(loaded), weights(saved))


@pytest.mark.slow
def test_no_wrapper_leaves_its_prefix_in_a_name():
    plain = pair()
    first, second = pair().unwrap_model()
    wrapped = Trainer(torch.compile(nn.Sequential(torch.compile(first), nn.DataParallel(second))))
    plain.save_weights("plain.pt")
    wrapped.load_weights("plain.pt")
    wrapped.save_weights("wrapped.pt", trainable_only=True)
    assert_same(torch.load("wrapped.pt"), weights(plain))


def test_prefixes_and_loss_weights_left_by_other_trainers_are_seen_through():
    source, trainer = weights(pair()), pair()
    torch.save(
        {f"module._orig_mod.{name}": value for name, value in source.items()} | {"criterion.weight": torch.ones(2)},
        "w.pt",
    )
    trainer.load_weights("w.pt")
    assert_same(weights(trainer), source)


def test_a_mapping_may_swap_names_or_be_a_function():
    saved, loaded = pair(), pair()
    saved.save_weights("w.pt", mapping={"0.bias": "1.bias", "1.bias": "0.bias"})
    assert_same(torch.load("w.pt")["0.bias"], weights(saved)["1.bias"])
    saved.save_weights("w.pt", mapping=lambda name: f"net.{name}")
    loaded.load_weights("w.pt", mapping=lambda name: name.removeprefix("net."))
    assert_same(weights(loaded), weights(saved))


def test_trainable_weights_saved_alone_go_over_the_base_file():
    tuned, loaded = pair(), pair()
    tuned.save_weights("base.pt")
    tuned.unwrap_model()[0].requires_grad_(False)
    nn.init.ones_(tuned.unwrap_model()[1].weight)
    tuned.save_weights("head.pt", trainable_only=True)
    loaded.load_weights(["base.pt", "head.pt"], strict=True)
    assert list(torch.load("head.pt")) == ["1.weight", "1.bias"]
    assert_same(weights(loaded), weights(tuned))


def test_a_tied_weight_loads_from_a_file_that_has_it_once():
    source, trainer = weights(pair(tied=True)), pair(tied=True)
    save_file({name: value for name, value in source.items() if name != "1.weight"}, "model.safetensors")
    trainer.load_weights(".")
    assert_same(weights(trainer), source)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0.bias": torch.ones(2), "other": torch.ones(1)}, "lacks 0.weight, 1.weight, 1.bias; it also has other"),
        ({"0.bias": torch.ones(2), "1.bias": torch.ones(3)}, r"1.bias with shape \(3,\), and the model needs \(2,\)"),
        ({"0.bias": RunsCode()}, "could run code"),
        (torch.ones(2), "not weights by name"),
        (b"", "damaged"),
        (b"hello", "damaged"),
        (b"PK\x03\x04 cut short", "damaged"),
        (None, "no such file"),
    ],
)
def test_a_file_that_does_not_fit_is_named_and_changes_nothing(tmp_path, content, message):
    if isinstance(content, bytes):
        (tmp_path / "w.pt").write_bytes(content)
    elif content is not None:
        torch.save(content, "w.pt")
    trainer = pair()
    before = weights(trainer)
    with pytest.raises(InputError, match=rf"w\.pt.*{message}"):
        trainer.load_weights("w.pt")
    assert_same(weights(trainer), before)
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fills_the_disk(state, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    first = pair()
    first.save_weights("w.pt")
    monkeypatch.setattr(torch, "save", fills_the_disk)
    with pytest.raises(OSError, match="No space"):
        pair().save_weights("w.pt")
    assert_same(torch.load("w.pt"), weights(first))
    assert [path.name for path in tmp_path.iterdir()] == ["w.pt"]


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
@pytest.mark.parametrize("step", [3, 4, 5, 7])
def test_four_files_continue_a_run_on_the_batches_that_it_would_have_seen(step, steps_per_epoch):
    def build():
        trainer = small_trainer(lambda optimizer: [StepLR(optimizer, 2, 0.5)])
        trainer.unwrap_model()[1].p = 0
        return trainer

    unbroken, resumed = build(), build()
    saving = Checkpoint("saves/{step}", method="step", step_interval=1)
    unbroken.fit(batches(), steps_per_epoch, epochs=3, callbacks=saving, verbose=0)
    resumed.resume_from_checkpoint(f"saves/{step}")
    resumed.fit(batches(), steps_per_epoch, epochs=3, verbose=0)
    assert_same(weights(resumed), weights(unbroken))


def test_a_rate_computed_by_numpy_loads():
    trainer = small_trainer(lambda optimizer: LambdaLR(optimizer, lambda step: np.float64(0.5)))
    torch.save(trainer.optimizer.state_dict(), "optimizer.pt")
    other = small_trainer()
    other.resume_from_checkpoint(optimizer_path="optimizer.pt")
    assert other.optimizer.param_groups[0]["lr"] == 0.05


def test_swapped_paths_and_newer_formats_are_refused():
    trainer = small_trainer(lambda optimizer: StepLR(optimizer, 2))
    trainer.save_to_checkpoint("m.pt", "o.pt", "s.pt", steps_params_path="p.pt")
    with pytest.raises(InputError, match="order of the paths"):
        trainer.resume_from_checkpoint("m.pt", "s.pt", "o.pt", "p.pt")
    torch.save(torch.load("p.pt") | {"version": 99}, "p.pt")
    with pytest.raises(InputError, match="Upgrade"):
        trainer.load_steps_params("p.pt")


def test_the_trainable_share_is_printed_in_percent(capsys):
    trainer = pair()
    trainer.unwrap_model()[0].requires_grad_(False)
    trainer.print_trainable_parameters()
    assert "6 of 12 parameters (50.00%)" in capsys.readouterr().out


def test_lazy_layers_and_extra_state_load():
    class Noted(nn.Sequential):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    saved, loaded = Noted(nn.Linear(2, 3)), Noted(nn.LazyLinear(3))
    saved.note = {"classes": ["a", "b", "c"]}
    Trainer(saved).save_weights("w.pt")
    Trainer(loaded).load_weights("w.pt")
    assert loaded.note == saved.note
    assert_same(loaded[0].weight, saved[0].weight)
