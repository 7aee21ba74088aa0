"""How a run starts, and that what it stored is found again whatever has been renamed or added since."""

import json
import shutil

import pytest
import torch
from torch.optim import AdamW

from stoker import InputError, Run, Trainer
from stoker.run.identity import Identity
from stoker.run.start import open_run
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.world import World


def fit(run, max_steps=4, optimizer=AdamW, loss=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    batches = [(torch.randn(4, 3), torch.randint(2, (4,))) for _ in range(8)]
    trainer = Trainer(model)
    trainer.compile(loss or torch.nn.CrossEntropyLoss(), optimizer(model.parameters(), 0.1, (0.9, 0.99), 1e-8, 0.0))
    trainer.fit(batches, run_dir=run, save_steps=2, max_steps=max_steps, verbose=0)
    return model.weight.detach()


def start_of(run):
    with open_run(run, World()) as start:
        return start.kind, start.checkpoint and start.checkpoint.name


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_kind_of_start_is_told_from_the_folder(tmp_path):
    assert start_of(Run(tmp_path / "a")) == ("new", None)
    assert not (tmp_path / "a").exists()
    fit(tmp_path / "a")
    assert start_of(Run(tmp_path / "a")) == ("finished", "checkpoint-4")
    assert start_of(Run(tmp_path / "b", fork=tmp_path / "a" / "checkpoint-2")) == ("fork", "checkpoint-2")
    shutil.rmtree(tmp_path / "a" / "final")
    assert start_of(Run(tmp_path / "a")) == ("resume", "checkpoint-4")


def test_a_refused_run_keeps_even_its_damaged_checkpoint(tmp_path):
    fit(tmp_path)
    shutil.rmtree(tmp_path / "final")
    (tmp_path / "checkpoint-4" / "optimizer.pt").write_bytes(b"torn")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="max_steps: was 4, is now 3"):
        fit(tmp_path, max_steps=3)
    assert contents(tmp_path) == before


def test_a_fork_that_has_lost_its_checkpoints_starts_from_its_parent_again(tmp_path):
    fit(tmp_path / "parent")
    expected = fit(Run(tmp_path / "fork", fork=tmp_path / "parent"), max_steps=6)
    for folder in [tmp_path / "fork" / "final", *RunFolder(tmp_path / "fork").checkpoints().values()]:
        shutil.rmtree(folder)
    assert start_of(Run(tmp_path / "fork")) == ("fork", "checkpoint-4")
    assert torch.equal(fit(tmp_path / "fork", max_steps=6), expected)


def test_a_renamed_optimizer_keeps_its_moments_in_a_fork(tmp_path):
    unbroken = fit(tmp_path / "unbroken", max_steps=6)
    fit(tmp_path / "parent")
    renamed = type("Renamed", (AdamW,), {"state_key": "AdamW"})
    assert torch.equal(fit(Run(tmp_path / "fork", fork=tmp_path / "parent"), 6, renamed), unbroken)


def test_state_of_a_loss_is_not_dropped_silently(tmp_path, capsys):
    fit(tmp_path / "parent", loss=torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])))
    fit(Run(tmp_path / "fork", fork=tmp_path / "parent"), max_steps=6)
    assert "without the loss's weight, which this loss does not take" in capsys.readouterr().err


def test_a_setting_that_a_run_lacks_is_compared_with_what_it_had_in_effect(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 1, "job": "fit", "fingerprints": {}}))
    Identity("fit", {"new": 1}, {}, before={"new": 1}).refuse_changes(RunFolder(tmp_path))
    with pytest.raises(InputError, match="new: was 1, is now 2"):
        Identity("fit", {"new": 2}, {}, before={"new": 1}).refuse_changes(RunFolder(tmp_path))
    with pytest.raises(InputError, match="new: was null, is now 2"):
        Identity("fit", {"new": 2}, {}).refuse_changes(RunFolder(tmp_path))
