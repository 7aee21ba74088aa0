"""Programs written against a release, whose runs are kept under unfinished/ and stored/. They must not change.

Each takes a `run_dir`, and returns what its user could look at afterwards.
"""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stoker


def points(count, seed):
    """Inputs that are exact in binary, so that their fingerprint is the same on any processor."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randint(-16, 17, (count, 3), generator=generator) / 8
    return inputs, (inputs.sum(1) > 0).long()


def contrary_batches():
    """Validation data with the opposite labels: the more a model learns, the worse it scores."""
    inputs, labels = points(8, seed=2)
    return [(inputs, 1 - labels)]


class Noise(nn.Module):
    """Draws from the global generator, as dropout does, but the same numbers on any processor."""

    def forward(self, x):
        return x + torch.rand(x.shape) / 4 if self.training else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Noise(), nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Total(stoker.Callback):
    """Logs the sum so far of another log."""

    def __init__(self, name):
        self.name = name
        self.total = 0.0

    def on_batch_end(self, global_step, local_step, logs):
        self.total += logs[self.name]
        logs[f"total_{self.name}"] = self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Inputs(stoker.Callback):
    """Notes each micro-batch that this process trains on."""

    def __init__(self):
        self.seen = []

    def on_train_step_end(self):
        self.seen.append(self.trainer.train_X[:, 0].tolist())


class Falling(stoker.Evaluator):
    """A score that is at its best the first time."""

    def evaluate(self):
        return {"perf": 1 / self.trainer.steps_done}


def saved_files(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def fit_by_epochs(run_dir):
    """Three updates to an epoch, from a shuffled DataLoader, until EarlyStopping restores the first epoch's weights."""
    stoker.seed_everything(0)
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.05)
    scheduler = stoker.get_scheduler("warmupcosine", optimizer, 2, 30)
    trainer = stoker.Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), optimizer, scheduler, 1.0, metrics=["acc"], grad_accumulation_steps=2)
    inputs = Inputs()
    stopping = stoker.EarlyStopping("val_loss", patience=4, restore_best_weights=True)
    callbacks = [
        inputs,
        Total("loss"),
        Total("grad_norm"),
        stoker.BaseLogger(),
        stoker.GradientStats(every_steps=4),
        stoker.ReduceLROnPlateau("val_loss", factor=0.5, patience=1, cooldown=2),
        stopping,
    ]
    loader = DataLoader(TensorDataset(*points(24, seed=1)), batch_size=4, shuffle=True)
    history = trainer.fit(
        loader, epochs=10, callbacks=callbacks, verbose=0, validation_data=contrary_batches(), run_dir=run_dir
    )
    return {
        "inputs": inputs.seen,
        "epochs": history.epoch,
        "history": history.history,
        "best": stopping.best,
        "stopped": stopping.stopped_iteration,
    }


def fit_by_steps(run_dir):
    """As torch4keras is used: a self-training module, a loader that goes on across epochs, and files of its own."""
    stoker.seed_everything(0)
    model = stoker.BaseModel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.8)
    model.compile(loss=nn.CrossEntropyLoss(), optimizer=optimizer, scheduler=scheduler, metrics=["acc", "auc"])
    inputs = Inputs()
    evaluator = Falling(verbose=0, model_path="saves/best-{step}.safetensors")
    callbacks = [
        inputs,
        evaluator,
        stoker.Checkpoint("saves/epoch-{epoch}.safetensors", max_save_count=1),
        stoker.Checkpoint("saves/step-{step}.safetensors", method="step", step_interval=2, max_save_count=2),
    ]
    loader = DataLoader(TensorDataset(*points(40, seed=1)), batch_size=8, shuffle=True)
    history = model.fit(loader, steps_per_epoch=4, epochs=3, callbacks=callbacks, verbose=0, run_dir=run_dir)
    return {
        "inputs": inputs.seen,
        "epochs": history.epoch,
        "history": history.history,
        "best": evaluator.best_perf,
        "saves": saved_files("saves"),
    }


def fit_with_frozen_weights(run_dir):
    """From 0.2.0 on, its checkpoints leave out the weights that do not train."""
    stoker.seed_everything(0)
    net = Net()
    net.blocks.requires_grad_(False)
    trainer = stoker.Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), torch.optim.AdamW([*net.stem.parameters(), *net.head.parameters()], lr=0.05))
    trainer.fit(DataLoader(TensorDataset(*points(24, seed=1)), batch_size=4), verbose=0, run_dir=run_dir)
    return net.state_dict()


def fit_with_saves(epochs, resume_from=None):
    """As torch4keras resumes: from files of the program's own, of which a record says which to prune."""
    stoker.seed_everything(0)
    net = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    trainer = stoker.Trainer(net)
    trainer.compile(nn.CrossEntropyLoss(), optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.5))
    if resume_from:
        trainer.resume_from_checkpoint(save_dir=resume_from)
    saving = stoker.Checkpoint(save_dir="saves/{epoch}", max_save_count=1, max_save_count_path="saves.pt")
    loader = DataLoader(TensorDataset(*points(12, seed=1)), batch_size=4)
    trainer.fit(loader, epochs=epochs, callbacks=[saving], verbose=0)
    return net.state_dict()


FITS = {"fit-by-epochs": fit_by_epochs, "fit-by-steps": fit_by_steps}
