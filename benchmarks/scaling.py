"""What a second rank buys: throughput on one thread each, and each back end's peak memory per rank.

    python benchmarks/scaling.py throughput BOOK.txt
    python benchmarks/scaling.py memory BOOK.txt

Both run `stoker pretrain` itself, with `--nproc`.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from common import machine, spread

WARM_UP_STEPS = 2
ZERO_3 = {"zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000, "stage3_prefetch_bucket_size": 5_000_000}}


def start(options: argparse.Namespace, run: Path, ranks: int, *flags: object) -> psutil.Popen:
    sizes = ("n_layer", "n_head", "n_embd", "block_size", "batch_size", "global_batch_size", "max_steps")
    command = [
        *(sys.executable, "-m", "stoker", "pretrain", options.data, "--output-dir", run, "--nproc", ranks),
        *("--tokenizer", "char", "--architecture", "gpt2", "--optimizer", "adamw", "--dropout", 0, "--device", "cpu"),
        *("--val-fraction", 0, "--log-to", "--logging-steps", 1, *flags),
        *(part for name in sizes for part in (f"--{name}", getattr(options, name))),
    ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with run.with_suffix(".log").open("w") as log:
        return psutil.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)


def finish(process: psutil.Popen, run: Path) -> list[dict]:
    """The run's logged rows."""
    if process.wait():
        sys.exit(run.with_suffix(".log").read_text())
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def throughput(options: argparse.Namespace, scratch: Path) -> None:
    """The same updates on one rank and on two, taking turns so that a drift of the machine hits both."""
    rates: dict[int, list[float]] = {1: [], 2: []}
    losses = {}
    for repeat in range(options.repeats):
        for ranks, found in rates.items():
            run = scratch / f"run-{ranks}-{repeat}"
            rows = finish(start(options, run, ranks, "--backend", options.backend), run)[WARM_UP_STEPS:]
            # Every update has as many tokens, so this is all of them over all of the time.
            found.append(len(rows) / sum(1 / row["train/tokens_per_sec"] for row in rows))
            losses[ranks] = rows[-1]["train/loss"]
    for ranks, found in rates.items():
        print(f"{ranks} x 1 thread: {spread(found, 0)} tokens/s, last loss {losses[ranks]:.5f}")
    ratios = [two / one for one, two in zip(rates[1], rates[2], strict=True)]
    print(
        f"Two ranks ({options.backend}) over one: {median(rates[2]) / median(rates[1]):.2f}; by pair {spread(ratios)}"
    )


def memory(options: argparse.Namespace, scratch: Path) -> None:
    """Each process's peak resident memory over a whole run, with building the model and saving it."""
    (config := scratch / "zero3.json").write_text(json.dumps(ZERO_3))
    cases = {
        "one process": (1,),
        "DDP": (2, "--backend", "ddp"),
        "FSDP": (2, "--backend", "fsdp"),
        "ZeRO-3": (2, "--deepspeed-config", config),
    }
    for number, (name, arguments) in enumerate(cases.items()):
        run, peaks = scratch / f"run-{number}", {}
        process = start(options, run, *arguments)
        while process.poll() is None:
            with suppress(psutil.Error, OSError, StopIteration):
                for rank in process.children() if arguments[0] > 1 else [process]:
                    if arguments[0] == 1 or "RANK" in rank.environ():
                        peaks[rank.environ().get("RANK", "0")] = peak_megabytes(rank.pid)
            time.sleep(0.05)
        loss = finish(process, run)[-1]["train/loss"]
        parameters = json.loads((run / "summary.json").read_text())["parameters"]
        by_rank = ", ".join(f"rank {rank} {peak:,.0f} MB" for rank, peak in sorted(peaks.items()))
        print(f"{name:<12} {by_rank}; {parameters:,} parameters, last loss {loss:.5f}", flush=True)


def peak_megabytes(pid: int) -> float:
    """The kernel's own high-water mark, so that no peak falls between two looks. It needs Linux."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


DEFAULTS = {
    throughput: {"n_layer": 4, "n_head": 4, "n_embd": 256, "block_size": 128, "batch_size": 16, "max_steps": 12},
    memory: {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 64, "batch_size": 1, "max_steps": 3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for measure, sizes in DEFAULTS.items():
        command = commands.add_parser(measure.__name__, help=measure.__doc__)
        command.add_argument("data", help="a text file")
        for name, value in sizes.items():
            command.add_argument(f"--{name.replace('_', '-')}", type=int, default=value)
        command.set_defaults(measure=measure)
    commands.choices["throughput"].add_argument("--repeats", type=int, default=3)
    commands.choices["throughput"].add_argument("--backend", default="ddp")
    options = parser.parse_args()
    options.global_batch_size = 2 * options.batch_size
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        options.measure(options, Path(scratch))


if __name__ == "__main__":
    main()
