"""`fit(run_dir=...)` continues bit for bit, whatever stopped it."""

import errno
import json
import random
import shutil
import subprocess
import sys
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from toys import Crash, CrashAt, Recorder, assert_identical, rows_of, toy_batches, toy_trainer, weight_of

from stoker import (
    Callback,
    EarlyStopping,
    InputError,
    ReduceLROnPlateau,
    Run,
    Trainer,
    TrainingError,
    get_scheduler,
    seed_everything,
)
from stoker.data.loader import SeekableLoader
from stoker.run.start import open_run
from stoker.runtime.world import World


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        noise = torch.rand(()).item() + np.random.rand() + random.random()
        return torch.tensor([index, noise], dtype=torch.float32), index % 2


def train(folder, *callbacks, loader=None, lr=0.05, accumulation=1, epochs=3, run=None, **fit):
    """What a user's script does, from its first line."""
    seed_everything(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(net.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 50))
    trainer = Trainer(net)
    trainer.compile(
        nn.CrossEntropyLoss(), optimizer, scheduler, metrics=["acc", "auc"], grad_accumulation_steps=accumulation
    )
    loader = loader() if loader else DataLoader(Noisy(), batch_size=2, shuffle=True)
    run = Run(folder, **{"save_steps": 1} | (run or {}))
    validation = DataLoader(Noisy(), batch_size=4)
    history = trainer.fit(
        loader, epochs=epochs, callbacks=callbacks, verbose=0, validation_data=validation, run_dir=run, **fit
    )
    return net.state_dict(), history.history


def crash(folder, step, *callbacks, **options):
    with pytest.raises(Crash):
        train(folder, CrashAt(step), *callbacks, **options)


def assert_same_run(result, other):
    assert_identical(result[0], other[0])
    assert result[1] == other[1]


def untimed(folder):
    return [{tag: value for tag, value in row.items() if tag != "time"} for row in rows_of(folder)]


def own_generator():
    return DataLoader(Noisy(), batch_size=2, shuffle=True, generator=torch.Generator().manual_seed(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"accumulation": 2},
        *(
            pytest.param(each, marks=pytest.mark.sweep)
            for each in ({}, {"accumulation": 2, "steps_per_epoch": 4}, {"loader": own_generator})
        ),
    ],
)
def test_interrupted_at_every_step_in_turn_it_sees_the_same_data(tmp_path, options, capsys):
    whole, parts = Recorder(), Recorder()
    unbroken = train(tmp_path / "whole", whole, **options)
    for step in range(1, len(whole.updates)):
        crash(tmp_path / "parts", step, parts, **options)
    assert_same_run(train(tmp_path / "parts", parts, **options), unbroken)
    assert torch.equal(torch.cat(parts.micro_batches), torch.cat(whole.micro_batches))
    assert untimed(tmp_path / "parts") == untimed(tmp_path / "whole")
    assert "not exact" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, *(pytest.param(step, marks=pytest.mark.sweep) for step in (5, 7))])
def test_noise_from_two_workers_resumes_bit_for_bit(tmp_path, step):
    def loader():
        return DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=2)

    crash(tmp_path / "parts", step, loader=loader, epochs=2)
    assert_same_run(
        train(tmp_path / "parts", loader=loader, epochs=2), train(tmp_path / "whole", loader=loader, epochs=2)
    )


def test_a_loader_that_cannot_resume_exactly_is_reported(tmp_path, capsys):
    class Walk(IterableDataset):
        def __iter__(self):
            position = torch.zeros(2)
            for index in range(10):
                yield (position := position + torch.rand(2)), index % 2

    crash(tmp_path, 4, loader=lambda: DataLoader(Walk(), batch_size=2))
    train(tmp_path, loader=lambda: DataLoader(Walk(), batch_size=2))
    assert "not exact" in capsys.readouterr().err


def test_a_loader_with_a_state_dict_is_asked_rather_than_replayed(tmp_path):
    read = []

    class Stateful:
        position = 0

        def __iter__(self):
            while self.position < 6:
                self.position += 1
                read.append(self.position)
                yield toy_batches([self.position])[0]

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    with pytest.raises(Crash):
        toy_trainer().fit(Stateful(), callbacks=[CrashAt(4)], verbose=0, run_dir=tmp_path, save_steps=2)
    read.clear()
    (trainer := toy_trainer()).fit(Stateful(), verbose=0, run_dir=tmp_path, save_steps=2)
    assert (read, weight_of(trainer)) == ([5, 6], -21)


@pytest.mark.slow
@pytest.mark.sweep
def test_resumed_at_step_ten_thousand_no_consumed_item_is_read_again(tmp_path):
    class Counted:
        def __init__(self):
            self.read = []

        def __len__(self):
            return 10_003

        def fetch(self, draw):
            self.read += draw.indices.tolist()
            return toy_batches([1])[0]

    first, second, run = Counted(), Counted(), Run(tmp_path, save_steps=10_000, logging_steps=1000)
    with pytest.raises(Crash):
        toy_trainer().fit(SeekableLoader(first, 1, shuffle=True), callbacks=[CrashAt(10_000)], verbose=0, run_dir=run)
    toy_trainer().fit(SeekableLoader(second, 1, shuffle=True), verbose=0, run_dir=run)
    assert sorted(first.read[:10_000] + second.read) == list(range(10_003))


def test_stopping_and_plateau_callbacks_carry_on(tmp_path):
    def callbacks():
        return EarlyStopping("val_loss", patience=3, min_delta=10), ReduceLROnPlateau(
            "val_loss", patience=1, min_delta=10
        )

    unbroken = train(tmp_path / "whole", *callbacks(), epochs=9)
    crash(tmp_path / "parts", 12, *callbacks(), epochs=9)
    assert_same_run(train(tmp_path / "parts", *callbacks(), epochs=9), unbroken)
    assert len(unbroken[1]["loss"]) == 4


def test_callback_state_survives_with_its_types_and_unsafe_state_is_refused_at_the_save(tmp_path):
    class Keeps(Callback):
        def __init__(self, state):
            self.state = state

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    crash(tmp_path / "a", 2, Keeps({"best": np.float64(2), "recent": deque([1], 3), "sums": np.arange(2)}))
    train(tmp_path / "a", restored := Keeps({}))
    assert (restored.state["best"], restored.state["recent"].maxlen, restored.state["sums"].tolist()) == (2, 3, [0, 1])
    with pytest.raises(InputError, match="run code"):
        train(tmp_path / "b", Keeps({"function": print}))


FILES = ["model.safetensors", "optimizer.pt", "trainer.pt", "rank-0.pt", "manifest.json"]
TEN_AND_TWENTY = {"epochs": 5, "run": {"save_steps": 10}}


@pytest.fixture(scope="module")
def at_twenty(tmp_path_factory):
    """A run with checkpoints 10 and 20, and the result of finishing it."""
    root = tmp_path_factory.mktemp("runs")
    crash(root / "broken", 22, **TEN_AND_TWENTY)
    return root / "broken", train(root / "whole", **TEN_AND_TWENTY)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["flip", *(pytest.param(how, marks=pytest.mark.sweep) for how in ("cut", "delete"))])
def test_a_damaged_checkpoint_is_set_aside_with_the_reason(at_twenty, tmp_path, capsys, name, damage):
    folder = shutil.copytree(at_twenty[0], tmp_path / "moved")
    path = folder / "checkpoint-20" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if damage == "delete" else path.write_bytes(content if damage == "flip" else content[:9])
    assert_same_run(train(folder, **TEN_AND_TWENTY), at_twenty[1])
    said = capsys.readouterr().err
    assert name in said and "after step 10" in said
    assert (folder / "damaged-checkpoint-20").is_dir()


@pytest.mark.parametrize("name", FILES)
def test_a_denied_write_is_reported_and_the_earlier_checkpoint_stays_whole(
    at_twenty, tmp_path, monkeypatch, capsys, name
):
    from stoker.run import checkpoint

    def sync(path):
        if "checkpoint-20" in str(path) and path.name == name:
            raise OSError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"checkpoint-20.*Permission denied"):
        patch.setattr(checkpoint, "sync", sync)
        patch.setattr("stoker.runtime.files.sync", sync)
        train(tmp_path, **TEN_AND_TWENTY)
    assert_same_run(train(tmp_path, **TEN_AND_TWENTY), at_twenty[1])
    said = capsys.readouterr().err
    assert "Permission denied" in said and "after step 10" in said


def test_a_checkpoint_that_would_run_code_is_not_loaded(tmp_path):
    from stoker.runtime.state_files import read_state

    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"progress": Payload()}, tmp_path / "trainer.pt")
    with pytest.raises(InputError, match="not loaded"):
        read_state(tmp_path / "trainer.pt")
    assert not (tmp_path / "ran").exists()


def test_a_finished_run_does_nothing_more_but_gives_its_model_and_history(tmp_path, capsys):
    first, recorder = train(tmp_path), Recorder()
    assert_same_run(train(tmp_path, recorder), first)
    assert recorder.updates == []
    assert "already finished" in capsys.readouterr().err
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "finished"


def test_a_changed_setting_is_refused_with_the_difference(tmp_path):
    crash(tmp_path, 3)
    with pytest.raises(InputError, match=r"(?s)0\.05.*0\.07.*fork"):
        train(tmp_path, lr=0.07)


def test_a_changed_schedule_or_changed_batches_are_refused(tmp_path):
    def fit(schedule, value):
        trainer = toy_trainer(scheduler=lambda optimizer: get_scheduler(schedule, optimizer, 1, 3))
        trainer.fit(toy_batches([value]), verbose=0, run_dir=tmp_path)

    fit("warmuplinear", 1)
    with pytest.raises(InputError, match="warmupconstant"):
        fit("warmupconstant", 1)
    with pytest.raises(InputError, match="train data has changed"):
        fit("warmuplinear", 2)


def test_a_retry_with_the_same_objects_and_no_checkpoint_is_refused(tmp_path):
    trainer, batches = toy_trainer(), toy_batches([1], [1], [1])
    with pytest.raises(Crash):
        trainer.fit(batches, callbacks=[CrashAt(2)], verbose=0, run_dir=tmp_path)
    with pytest.raises(InputError, match="anew"):
        trainer.fit(batches, verbose=0, run_dir=tmp_path)


def test_gradual_unfreezing_and_unusual_state_resume(tmp_path):
    class Odd(nn.Sequential):
        def get_extra_state(self):
            return {"note": 1}

        def set_extra_state(self, state):
            assert state == {"note": 1}

    class Unfreeze(Callback):
        def on_epoch_begin(self, global_step, epoch, logs):
            if epoch == 1:
                self.optimizer.add_param_group({"params": self.model[0].requires_grad_().train().parameters()})

    def fit(folder, *callbacks):
        seed_everything(0)
        net = Odd(nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(False).eval(), nn.Linear(2, 2))
        net.register_buffer("graph", torch.eye(2).to_sparse())
        trainer = Trainer(net)
        trainer.compile(nn.MSELoss(), torch.optim.Adam(net[1].parameters()))
        trainer.fit([(torch.ones(4, 2),) * 2], epochs=4, callbacks=[Unfreeze(), *callbacks], verbose=0, run_dir=folder)
        return dict(net.named_parameters())

    with pytest.raises(Crash):
        fit(tmp_path / "parts", CrashAt(3))
    assert_identical(fit(tmp_path / "parts"), fit(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.sweep
def test_sigterm_to_the_whole_process_group_saves_though_it_kills_the_workers(tmp_path):
    script = """
import os, signal, sys, time, torch, stoker
class Signal(stoker.Callback):
    def on_train_step_end(self):
        if self.trainer.global_step == 2:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.5)
net = torch.nn.Linear(1, 1)
trainer = stoker.Trainer(net)
trainer.compile(torch.nn.MSELoss(), torch.optim.SGD(net.parameters()))
loader = torch.utils.data.DataLoader([(torch.ones(1), torch.ones(1))] * 20, num_workers=1)
trainer.fit(loader, callbacks=[Signal()], run_dir=sys.argv[1])
"""
    # A session of its own, so that the group holds only the script and its worker.
    done = subprocess.run([sys.executable, "-c", script, tmp_path], start_new_session=True, capture_output=True)
    assert (done.returncode, list(Run(tmp_path).folder.checkpoints())) == (143, [3]), done.stderr


def test_a_second_holder_of_the_folder_is_refused(tmp_path):
    with open_run(Run(tmp_path), World()), pytest.raises(InputError, match="Another process"):
        train(tmp_path)


def test_saving_by_minutes(tmp_path):
    crash(tmp_path, 3, run={"save_steps": None, "save_minutes": 1e-9, "keep_checkpoints": 2})
    assert list(Run(tmp_path).folder.checkpoints()) == [2, 3]


def test_a_fork_with_nothing_changed_ends_where_its_parent_does(at_twenty, tmp_path):
    forked = train(tmp_path, epochs=5, run={"fork": at_twenty[0] / "checkpoint-10"})
    assert_same_run(forked, at_twenty[1])


def test_a_replacement_cut_off_between_its_renames_is_undone(tmp_path):
    train(tmp_path)
    (tmp_path / "final").rename(tmp_path / ".final.replaced")
    (tmp_path / ".final.partial").mkdir()
    train(tmp_path)
    assert (tmp_path / "final" / "model.safetensors").exists()
    assert not list(tmp_path.glob(".final*"))


def test_persistent_workers_resume_bit_for_bit(tmp_path):
    def loader():
        return DataLoader(Noisy(), batch_size=5, shuffle=True, num_workers=1, persistent_workers=True)

    crash(tmp_path / "parts", 3, loader=loader, epochs=2)
    assert_same_run(*(train(tmp_path / name, loader=loader, epochs=2) for name in ("parts", "whole")))


@pytest.mark.parametrize(("shorter", "longer"), [({"epochs": 1}, {"epochs": 2}), ({"max_steps": 3}, {"max_steps": 7})])
def test_a_finished_run_that_is_given_more_goes_on_as_if_it_had_been_from_the_start(tmp_path, shorter, longer):
    rarely = {"run": {"save_steps": 100}}
    train(tmp_path / "parts", **shorter, **rarely)
    crash(tmp_path / "parts", 6, **longer, **rarely)
    assert_same_run(train(tmp_path / "parts", **longer, **rarely), train(tmp_path / "whole", **longer, **rarely))
    with pytest.raises(InputError, match="differs"):
        train(tmp_path / "parts", **shorter, **rarely)


def test_more_epochs_move_neither_a_run_that_was_stopped_nor_one_whose_schedule_has_ended(tmp_path):
    def fit(folder, epochs, *callbacks, scheduler=None):
        trainer = toy_trainer(scheduler=scheduler)
        trainer.fit(toy_batches([1]), epochs=epochs, callbacks=callbacks, verbose=0, run_dir=tmp_path / folder)
        return trainer.steps_done

    assert [fit("a", epochs, EarlyStopping(min_delta=9)) for epochs in (4, 8)] == [2, 2]
    fit("b", 3, scheduler=lambda optimizer: get_scheduler("warmupcosine", optimizer, 1, 3))
    with pytest.raises(InputError, match="schedule would end first"):
        fit("b", 4, scheduler=lambda optimizer: get_scheduler("warmupcosine", optimizer, 1, 3))


class WithTanh(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class WithRelu(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def smoothed(share):
    return lambda output, y: nn.functional.cross_entropy(output, y, label_smoothing=share)


def fit_parts(run, *callbacks, layer=nn.Linear, activation=nn.Tanh, loss=nn.CrossEntropyLoss):
    trainer = Trainer(net := nn.Sequential(layer(2, 2), activation()))
    trainer.compile(loss(), torch.optim.SGD(net.parameters(), 0.1))
    trainer.fit([(torch.ones(2, 2), torch.arange(2))], epochs=2, callbacks=callbacks, verbose=0, run_dir=run)


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({}, {"activation": nn.ReLU}, "model"),
        ({"activation": lambda: nn.Dropout(0.1)}, {"activation": lambda: nn.Dropout(0.2)}, "model"),
        ({}, {"loss": lambda: nn.CrossEntropyLoss(label_smoothing=0.3)}, "loss"),
        ({}, {"loss": lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 5.0]))}, "loss"),
        ({"layer": WithTanh}, {"layer": WithRelu}, "code of the model"),
        ({"loss": lambda: smoothed(0.1)}, {"loss": lambda: smoothed(0.2)}, "code of the loss"),
    ],
)
def test_an_edited_model_or_loss_is_not_taken_for_the_finished_run(tmp_path, before, after, named):
    for _ in range(2):
        fit_parts(tmp_path, **before)
    with pytest.raises(InputError, match=f"{named}.* has changed"):
        fit_parts(tmp_path, **after)


def test_an_unfinished_run_may_have_its_code_mended_and_a_fork_may_change_anything(tmp_path, capsys):
    with pytest.raises(Crash):
        fit_parts(tmp_path / "a", CrashAt(1), layer=WithTanh)
    with pytest.raises(InputError, match="has changed"):
        fit_parts(tmp_path / "a", layer=WithTanh, activation=nn.ReLU)
    fit_parts(Run(tmp_path / "b", fork=tmp_path / "a"), activation=nn.ReLU)
    fit_parts(tmp_path / "a", layer=WithRelu)
    assert "The code of the model has changed" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["memory://bucket/run", "s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="local"):
        fit_parts(url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("save_seconds", "saved"), [(0.01, [2, 4, 6, 8]), (0.7, [2, 6])])
def test_checkpoints_come_as_often_as_is_cheap_and_push_out_no_other(tmp_path, monkeypatch, save_seconds, saved):
    now, steps = [0.0], []
    monkeypatch.setattr("stoker.run.checkpointer.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("stoker.runtime.clock.now", lambda: now[0])

    class Clock(Callback):
        def on_batch_end(self, global_step, local_step, logs):
            now[0] += 10

        def state_dict(self):
            now[0] += save_seconds
            steps.append(self.trainer.steps_done)

        def load_state_dict(self, state):
            pass

    with pytest.raises(Crash):
        toy_trainer().fit(toy_batches([1]) * 20, callbacks=[Clock(), CrashAt(9)], verbose=0, run_dir=tmp_path)
    assert steps == saved
    assert list(Run(tmp_path).folder.checkpoints()) == [saved[0], saved[-1]]
