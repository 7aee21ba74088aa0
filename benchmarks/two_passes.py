"""What two passes cost: the time and the memory of an update, beside a plain loop that accumulates gradients.

Memory is the most bytes that autograd holds for a backward pass at any time, which is what accumulation saves.
"""

import argparse
import time
import weakref
from statistics import median

import torch
from common import machine, spread
from torch import nn
from torch.nn import functional as F

from stoker import LambdaCallback, Trainer

WARM_UP = 2


def mean_loss(output, y):
    return (output - y).square().mean()


def info_nce(output, y):
    return F.cross_entropy(20 * F.normalize(output) @ F.normalize(y).T, torch.arange(len(y)))


class Encoder(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)

    def forward(self, x):
        return self.layers(x).mean(1)


def plain_loop(model, optimizer, batches, steps, after_step):
    for _ in range(steps):
        for x, y in batches:
            (mean_loss(model(x), y) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def one_batch(model, optimizer, batches, steps, after_step):
    plain_loop(model, optimizer, [[torch.cat(each) for each in zip(*batches, strict=True)]], steps, after_step)


def trainer_with(loss):
    def fit(model, optimizer, batches, steps, after_step):
        trainer = Trainer(model)
        trainer.compile(loss, optimizer, grad_accumulation_steps=len(batches))
        trainer.fit(batches * steps, verbose=0, callbacks=LambdaCallback(on_step_end=lambda *_: after_step()))

    return fit


WAYS = {
    "plain loop, accumulating": plain_loop,
    "stoker, a mean": trainer_with(mean_loss),
    "stoker, InfoNCE in two passes": trainer_with(info_nce),
    "plain loop, one large batch": one_batch,
}


def build(options):
    torch.manual_seed(0)
    model = Encoder(options.width, options.layers)
    rows = options.batch_size
    batches = [
        (torch.randn(rows, options.length, options.width), torch.randn(rows, options.width))
        for _ in range(options.accumulation)
    ]
    return model, torch.optim.AdamW(model.parameters(), 1e-4), batches


def seconds_per_update(way, options):
    """The mean after the warm-up, so that the self-check's later repeats count."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    times = []
    way(*build(options), WARM_UP + options.steps, lambda: times.append(clock()))
    return (times[-1] - times[WARM_UP - 1]) / options.steps


def most_saved_bytes(way, options):
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()

    alive = weakref.WeakSet()
    most = 0

    def save(tensor):
        nonlocal most
        alive.add(saved := Saved(tensor))
        storages = (each.tensor.untyped_storage() for each in alive)
        most = max(most, sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved.tensor):
        way(*build(options), 2, lambda: None)
    return most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"width": 128, "layers": 2, "length": 32, "batch-size": 16, "accumulation": 8, "steps": 16, "repeats": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    options = parser.parse_args()
    print(f"{machine()}\nMilliseconds per update, median (least to greatest) of {options.repeats}")
    rounds = [{name: seconds_per_update(way, options) for name, way in WAYS.items()} for _ in range(options.repeats)]
    plain = median(each["plain loop, accumulating"] for each in rounds)
    for name, way in WAYS.items():
        seconds = [each[name] for each in rounds]
        print(
            f"{name:<30} {spread([1000 * each for each in seconds], 1):<26} {median(seconds) / plain:.2f} times, "
            f"{most_saved_bytes(way, options) / 1e6:.1f} MB held for backward"
        )


if __name__ == "__main__":
    main()
