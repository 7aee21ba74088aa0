"""The time that each trainer adds to one step of a bare PyTorch loop, with its progress bar drawing in a terminal.

The model is nn.Linear(8, 1) and the batches are ready, so nearly all that differs is the loop. Each trainer runs in
a process of its own beside the bare loop. A step's time is the difference between a long and a short fit, which
leaves start-up out. Needs the `bench` extra, and torch4keras where `make test` puts it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import machine, spread

TRAINERS = ("stoker", "torch4keras-0.0.9", "torch4keras-0.3.4", "lightning", "transformers")
SHORT_STEPS = 100


class Batches(list):
    """Ready batches, with the attributes of a DataLoader that torch4keras reads."""

    batch_size, sampler = 4, None


def bare(model, loss, optimizer, batches):
    for X, y in batches:
        loss(model(X), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def stoker(model, loss, optimizer, batches):
    from stoker import Trainer

    compile_and_fit(Trainer(model), loss, optimizer, batches)


def torch4keras(model, loss, optimizer, batches):
    from torch4keras.model import Trainer

    compile_and_fit(Trainer(model), loss, optimizer, batches)


def compile_and_fit(trainer, loss, optimizer, batches):
    trainer.compile(loss=loss, optimizer=optimizer)
    trainer.fit(batches)


def lightning(model, loss, optimizer, batches):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch):
            value = loss(self.model(batch[0]), batch[1])
            self.log("loss", value, prog_bar=True)  # The other bars show the loss too.
            return value

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    # A list would be taken for a list of loaders.
    loader = dict(enumerate(batches)).values()
    extras_off = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    Trainer(max_epochs=1, accelerator="cpu", **extras_off).fit(module, train_dataloaders=loader)


def transformers(model, loss, optimizer, batches):
    from transformers import Trainer, TrainingArguments

    class OnReadyBatches(Trainer):
        def get_train_dataloader(self):
            return [{"X": X, "y": y} for X, y in batches]

        def compute_loss(self, model, inputs, **ignored):
            return loss(model(inputs["X"]), inputs["y"])

    extras_off = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments("out", max_steps=len(batches), use_cpu=True, disable_tqdm=False, **extras_off)
    OnReadyBatches(model, arguments, optimizers=(optimizer, None)).train()


def timed_fit(fit, steps):
    """The seconds that a fit takes, and the weights that it ends with."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    batches = Batches(zip(torch.randn(steps, 4, 8), torch.randn(steps, 4, 1), strict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start = time.perf_counter()
    fit(model, torch.nn.MSELoss(), optimizer, batches)
    return time.perf_counter() - start, model.weight.detach()


def measure(name, steps, repeats):
    """Microseconds per step of the bare loop, and those that the trainer adds, for each repeat."""
    import torch

    torch.set_num_threads(1)
    fit = {each.__name__: each for each in (stoker, torch4keras, lightning, transformers)}[name.partition("-")[0]]
    # This warms both up, and shows that they do the same work.
    torch.testing.assert_close(timed_fit(fit, SHORT_STEPS)[1], timed_fit(bare, SHORT_STEPS)[1])

    def per_step(fit):
        return (timed_fit(fit, SHORT_STEPS + steps)[0] - timed_fit(fit, SHORT_STEPS)[0]) / steps * 1e6

    pairs = [(per_step(bare), per_step(fit)) for _ in range(repeats)]
    return {"bare": [plain for plain, _ in pairs], "added": [whole - plain for plain, whole in pairs]}


def measure_in_terminal(name, options):
    """Run `measure` in a new process whose output goes to a pseudo-terminal."""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    if name.startswith("torch4keras"):
        environment["PYTHONPATH"] = str((options.peers / name).resolve())
    screen, terminal = os.openpty()
    sizes = ["--steps", str(options.steps), "--repeats", str(options.repeats)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), "--measure", name, *sizes]
        with subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=folder, env=environment) as process:
            os.close(terminal)
            shown = read_until_closed(screen)
        if process.returncode:
            sys.exit(f"{name} failed:\n{shown[-2000:].decode(errors='replace')}")
        return json.loads(Path(folder, "result.json").read_text())


def read_until_closed(screen):
    shown = bytearray()
    try:
        while chunk := os.read(screen, 65536):
            shown += chunk
    except OSError:  # Linux reports the other end's closing as an error.
        pass
    os.close(screen)
    return shown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers", type=Path, default=Path(sys.prefix, "peers"), help="holds torch4keras-VERSION")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        Path("result.json").write_text(json.dumps(measure(options.measure, options.steps, options.repeats)))
        return
    print(f"{machine()}\nMicroseconds per step, median (least to greatest) of {options.repeats}")
    added = {}
    for name in options.trainers:
        result = measure_in_terminal(name, options)
        added[name] = median(result["added"])
        print(f"{name:<18} adds {spread(result['added'], 0):<22} to a bare step of {spread(result['bare'], 0)}")
    if "stoker" in added and len(added) > 1:
        best = min(added.keys() - {"stoker"}, key=added.get)
        print(f"stoker adds {added['stoker'] / added[best]:.2f} times what the best of the others ({best}) adds")


if __name__ == "__main__":
    main()
