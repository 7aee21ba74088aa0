"""Models, data and back ends for the tests of several ranks. Everything here also runs in one process."""

import io
import os
from contextlib import redirect_stderr, suppress

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Crash, CrashAt, mean_output

from stoker import Callback, Trainer, get_scheduler
from stoker.cli.main import main

OFFLOAD = {"device": "cpu"}
ZERO = {
    "zero0": {"stage": 0},
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2-offload": {"stage": 2, "offload_optimizer": OFFLOAD},
    "zero3": {"stage": 3},
    "zero3-offload": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD},
}


def engines(*names, quick=("ddp",)):
    """Parameters for these back ends, of which all but the `quick` ones belong to the long sweeps."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.sweep) for name in names]


BACKENDS = engines("ddp", "fsdp", "accelerate", *ZERO)


def rank():
    return int(os.environ.get("RANK", 0))


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


def zero_config(name):
    # By default its buffers take gigabytes, and stage 3 leaves weights as small as ours whole.
    sizes = {"reduce_bucket_size": 500, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 500}
    return {"zero_optimization": ZERO[name] | sizes}


def backend_for(name):
    if name not in ZERO:
        return name
    from stoker.backends.deepspeed.backend import DeepSpeedBackend

    return DeepSpeedBackend(zero_config(name))


class VectorToy(nn.Module):
    """The toy with its weight in a vector, which FSDP shards."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.w * x


def toy_on(backend, kind=VectorToy, **options):
    toy = kind()
    trainer = Trainer(toy)
    trainer.compile(mean_output, torch.optim.SGD(toy.parameters(), lr=1), backend=backend_for(backend), **options)
    return trainer


def toy_weight(trainer):
    return trainer.predict(torch.ones(1)).item()


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.inner, self.outer = nn.LayerNorm(7), nn.Linear(7, 9), nn.Linear(9, 7)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.outer(self.inner(self.norm(x)).tanh()))


class Tagger(nn.Module):
    """Odd sizes, so that no shard is even; a tied head; and a frozen layer."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.head.weight = self.embedding.weight
        self.blocks[0].norm.requires_grad_(False)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x).transpose(1, 2)


def tagged(size=22):
    """Rows whose first id is their number modulo 11, with very different numbers of targets. One has none."""
    generator = torch.Generator().manual_seed(1)
    ids, labels = torch.randint(11, (2, size, 6), generator=generator)
    ids[:, 0] = torch.arange(size) % 11
    labels[torch.arange(6) >= torch.arange(size)[:, None] % 7] = -100
    return TensorDataset(ids, labels)


def adamw(model):
    matrices, others = ([w for w in model.parameters() if (w.ndim > 1) == is_matrix] for is_matrix in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 0.02, eps=1e-4)


def tagger_on(backend, model=Tagger, optimizer=adamw, batches_per_update=4, **options):
    torch.manual_seed(0)
    net = model()
    chosen = optimizer(net)
    trainer = Trainer(net)
    trainer.compile(
        nn.CrossEntropyLoss(),
        chosen,
        get_scheduler("warmupcosine", chosen, 2, 8),
        clip_grad_norm=1.0,
        grad_accumulation_steps=batches_per_update // ranks(),
        backend=backend_for(backend),
        **options,
    )
    return trainer


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.backend.full_state_dict().items()}


class Watcher(Callback):
    """Keeps each update's logs, and the rows that all the ranks together gave it."""

    def __init__(self):
        self.logs, self.rows = [], []

    def on_batch_end(self, global_step, local_step, logs):
        own = [row for part in self.trainer.accumulation_group.parts if part.count for row in part.batch[0].tolist()]
        self.logs.append(dict(logs))
        self.rows.append(sorted(row for rows in self.trainer.world.gather(own) for row in rows))


def train_tagger(backend, run_dir=None, crash_at=None, batch_size=2, callbacks=(), **options):
    """Two epochs of a shuffled DataLoader, each ending on a short update that leaves one rank a batch short."""
    trainer, watcher = tagger_on(backend, **options), Watcher()
    loader = DataLoader(tagged(), batch_size, shuffle=True, generator=torch.Generator().manual_seed(2))
    with suppress(Crash):
        every = [watcher, CrashAt(crash_at), *callbacks]
        trainer.fit(loader, epochs=2, callbacks=every, verbose=0, run_dir=run_dir, save_steps=run_dir and 1)
    outputs = trainer.predict(tagged().tensors[0])
    return {"weights": weights_of(trainer), "outputs": outputs, "logs": watcher.logs, "rows": watcher.rows}


def assert_near(weights, others, tolerance=1e-5):
    torch.testing.assert_close(weights, others, atol=tolerance, rtol=0)


def error_of(function, *arguments, **keywords):
    """The type and message of what `function` raises."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def command(*arguments):
    """Run a stoker command in this process, and return what it printed. It must succeed."""
    with redirect_stderr(io.StringIO()) as printed:
        status = main([str(argument) for argument in arguments])
    assert status == 0, printed.getvalue()
    return printed.getvalue()


def final_weights(run):
    return load_file(run / "final" / "model.safetensors")
