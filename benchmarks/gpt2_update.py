"""Time and memory of one GPT-2 update: stoker beside transformers' Trainer and Lightning, on a CPU or a GPU.

Each contestant runs in a process of its own, from the same weights, on the same batches, with fused AdamW and clipping
at 1. The last loss is printed to show that they do the same mathematics. A contestant is LIBRARY-PRECISION, with
-compiled added for torch.compile. trainer-fp32 is transformers' Trainer at its defaults.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

from common import machine, spread

from stoker.cli.process import tune_process
from stoker.models.gpt.config import GPTConfig
from stoker.tasks.text.presets import MODEL_SIZES

LEARNING_RATE = 5e-5
Mark = Callable[[float], None]
"""Called with the loss after each update."""


def shape(options: argparse.Namespace) -> GPTConfig:
    sizes = MODEL_SIZES[options.model_size] | ({"n_layer": options.layers} if options.layers else {})
    return GPTConfig(dropout=options.dropout, **sizes)


def flops_per_update(options: argparse.Namespace) -> float:
    """By the usual count: six per weight of a matrix product, and attention as if it were not causal."""
    config = shape(options)
    weights = config.n_embd * (12 * config.n_layer * config.n_embd + config.vocab_size)
    return (6 * weights + 12 * config.n_layer * config.n_embd * options.block) * options.batch * options.block


def our_model(options: argparse.Namespace) -> Any:
    import torch

    from stoker.models.gpt.model import GPT

    torch.manual_seed(0)
    return GPT(shape(options))


def stock_model(options: argparse.Namespace) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    from stoker.models.gpt.config import to_transformers

    model = GPT2LMHeadModel(GPT2Config(**to_transformers(shape(options)), use_cache=False))
    model.transformer.load_state_dict(our_model(options).transformer.state_dict())
    return model


def loader(options: argparse.Namespace) -> Any:
    import torch

    size = ((options.warmup + options.updates) * options.batch, options.block)
    rows = torch.randint(1000, size, generator=torch.Generator().manual_seed(0))
    # The first token is never a target, but transformers' Trainer would count it when it takes the mean.
    labels = rows.index_fill(1, torch.tensor(0), -100)
    examples = [{"input_ids": row, "labels": own} for row, own in zip(rows, labels, strict=True)]
    return torch.utils.data.DataLoader(examples, options.batch)


def with_stoker(options: argparse.Namespace, bf16: bool, compiled: bool, mark: Mark) -> None:
    from stoker import LambdaCallback, Trainer
    from stoker.optim.build import build_optimizer

    model = our_model(options).to(options.device)
    if compiled:
        model.compile()
    trainer = Trainer(model)
    optimizer = build_optimizer(model, "adamw", learning_rate=LEARNING_RATE)
    trainer.compile(None, optimizer, clip_grad_norm=1.0, mixed_precision=bf16 and "bf16")
    callback = LambdaCallback(on_batch_end=lambda *_: mark(trainer.loss.item()))
    trainer.fit(loader(options), callbacks=[callback], verbose=0)


def with_trainer(options: argparse.Namespace, bf16: bool, compiled: bool, mark: Mark) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Marker(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                mark(float(logs["loss"]))

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            num_train_epochs=1,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=options.device == "cpu",
            bf16=bf16,
            torch_compile=compiled,
        )
        Trainer(stock_model(options), arguments, train_dataset=loader(options).dataset, callbacks=[Marker()]).train()


def with_lightning(options: argparse.Namespace, bf16: bool, compiled: bool, mark: Mark) -> None:
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = stock_model(options)

        def training_step(self, batch: dict[str, Any]) -> Any:
            return self.model(**batch).loss

        def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
            mark(outputs["loss"].item())

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            # Lightning's own clipping refuses a fused optimizer under mixed precision.
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    precision = "bf16-mixed" if bf16 else "32-true"
    trainer = lightning.Trainer(
        accelerator=options.device, devices=1, precision=precision, max_epochs=1, barebones=True
    )
    trainer.fit(torch.compile(Module()) if compiled else Module(), loader(options))


def clock(options: argparse.Namespace) -> float:
    import torch

    if options.device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure_peak(options: argparse.Namespace, bf16: bool) -> dict[str, Any]:
    """The best rate of any of a few large matrix products."""
    import torch

    from stoker.kernels.matmul import product

    rates, scale = [], 4 if options.device == "cuda" else 1
    for rows, inner, columns in ((2048, 768, 3072), (2048, 2048, 2048)):
        kind = {"device": options.device, "dtype": torch.bfloat16 if bf16 else torch.float32}
        left, right = (torch.randn(size * scale, inner * scale, **kind) for size in (rows, columns))
        for multiply in (torch.mm, product) * 5:
            start = clock(options)
            multiply(left, right.T)
            rates.append(2 * left.numel() * len(right) / (clock(options) - start))
    return {"rate": max(rates)}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    """Run one contestant in this process."""
    library, precision, *compiled = options.child.split("-")
    if library in ("stoker", "peak"):
        tune_process()  # As the command line does.
    import torch

    if library == "peak":
        return measure_peak(options, precision == "bf16")
    marks: list[tuple[float, float]] = []
    train = {"stoker": with_stoker, "trainer": with_trainer, "lightning": with_lightning}[library]
    train(options, precision == "bf16", bool(compiled), lambda loss: marks.append((clock(options), loss)))
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if options.device != "cpu":
        held = torch.cuda.max_memory_allocated() if options.device == "cuda" else torch.mps.driver_allocated_memory()
    return {
        "seconds": [end - start for (start, _), (end, _) in pairwise(marks[options.warmup - 1 :])],
        "loss": marks[-1][1],
        "bytes": held,
        "flops": flops_per_update(options),
    }


def in_child(name: str) -> dict[str, Any]:
    result = subprocess.run([sys.executable, *sys.argv, "--child", name], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr[-2000:]}\n{name} failed with exit status {result.returncode}")
    return json.loads(result.stdout.splitlines()[-1])


def usual_contestants(device: str) -> list[str]:
    if device == "cuda":
        return ["stoker-bf16-compiled", "trainer-bf16-compiled", "stoker-bf16", "trainer-bf16", "lightning-bf16"]
    if device == "cpu" and "with native bf16" in machine():
        return ["stoker-bf16", "trainer-bf16", "lightning-bf16", "stoker-fp32", "trainer-fp32"]
    return ["stoker-fp32", "trainer-fp32", "lightning-fp32"]


def compare(options: argparse.Namespace) -> None:
    names = options.contestants or usual_contestants(options.device)
    peaks = {kind: in_child(f"peak-{kind}")["rate"] for kind in sorted({name.split("-")[1] for name in names})}
    print(machine())
    if options.device == "cuda":
        import torch

        print(torch.cuda.get_device_name())
    print("Matrix-product peak:", ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {kind}" for kind, rate in peaks.items()))
    print(f"{options.model_size}, batch {options.batch} x {options.block}, dropout {options.dropout:g}\n")
    print("| Contestant | Seconds per update | Against the first | Tokens/s | Share of peak | Peak GB | Last loss |")
    print("|---" * 7 + "|")
    first = None
    for name in names:
        result = in_child(name)
        seconds = median(result["seconds"])
        first = first or seconds
        share = flops_per_update(options) / seconds / peaks[name.split("-")[1]]
        print(
            f"| {name} | {spread(result['seconds'], 3)} | {seconds / first:.2f} "
            f"| {options.batch * options.block / seconds:,.0f} | {share:.0%} | {result['bytes'] / 1e9:.2f} "
            f"| {result['loss']:.4f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contestants", nargs="*", help="such as stoker-bf16 trainer-fp32; the usual ones if none")
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), default="cpu")
    parser.add_argument("--model-size", choices=MODEL_SIZES, default="gpt2")
    parser.add_argument("--layers", type=int, help="fewer blocks, for a quick look")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--block", type=int, default=512)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--warmup", type=int, default=2, help="updates that are not timed; at least 1")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.warmup < 1 or options.updates < 1:
        parser.error("--warmup and --updates must be at least 1")
    if options.child:
        print("\n" + json.dumps(measure(options)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
