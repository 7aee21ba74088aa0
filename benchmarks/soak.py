"""Interrupt runs of every task, on one and two ranks, by kills, signals, full disks and failed writes.

Each run must end on the weights and logs of an undisturbed one, bit for bit. Launches are forked from this process,
which has made the slow imports, so it needs a POSIX system.
"""

import argparse
import errno
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")

from stoker.callbacks.throughput import Throughput
from stoker.cli.main import main as stoker
from stoker.runner.launch import local_environment

STEPS = 40
SHARED = f"--max-steps {STEPS} --save-steps 3 --eval-steps 7 --logging-steps 1 --batch-size 4 --log-to csv"
SHAPE = "--n-layer 1 --n-head 2 --n-embd 16 --dropout 0.1"
TASKS = {
    "pretrain": f"pretrain text.txt {SHAPE} --tokenizer char --block-size 16 --val-fraction 0.02",
    "keywords": f"keywords rows.jsonl {SHAPE} --tokenizer char --val-fraction 0.05",
    "classify": "classify images --model convnet --n-embd 16 --input-size 16 --ema --val-fraction 0.2",
    "finetune": "finetune chat.jsonl --model base/final --lora-rank 2 --dropout 0.1 --max-scored 2 --val-fraction 0.05",
}
BASE = f"pretrain text.txt {SHAPE} --architecture gpt2 --vocab-size 300 --block-size 96 --max-steps 2 --log-to"
HARMS = ("SIGKILL", "kill at a write", "SIGTERM", "SIGINT", "SIGHUP", "full disk", "failed write")
LASTING_EVENTS = ("resume", "interrupt", "failure")
MODULES = Path("modules.txt")
GRACE_SECONDS = 5


@dataclass
class Harm:
    """What one rank does to itself. Moments are counted in its own work, so that a busy machine changes nothing."""

    kind: str
    rank: int
    seconds: float
    """Of the processor, after training has begun or else after the start."""
    writes: int
    waits_for_training: bool

    def arm(self, run: Path) -> None:
        self.run = str(run)
        self.is_counting = False
        signal.signal(signal.SIGPROF, self.strike)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        sys.addaudithook(self.watch)
        if not self.waits_for_training:
            self.begin()
        Throughput.on_train_step_end = lambda _: self.is_counting or self.begin()

    def begin(self) -> None:
        self.is_counting = True
        if "write" not in self.kind:
            signal.setitimer(signal.ITIMER_PROF, self.seconds + 1e-4)

    def watch(self, event: str, arguments: tuple) -> None:
        if event not in ("open", "os.rename", "os.mkdir", "os.remove") or self.run not in str(arguments[0]):
            return
        if self.is_counting and "write" in self.kind and (event != "open" or arguments[1] not in ("r", "rb")):
            self.writes -= 1
            if self.writes == 0:
                self.strike()

    def strike(self, *_: object) -> None:
        os.write(2, b"STRUCK\n")
        if self.kind == "full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        elif self.kind == "failed write":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        else:
            os.kill(os.getpid(), getattr(signal, self.kind, signal.SIGKILL))


def launch(command: str, run: Path, ranks: int, harm: Harm | None = None) -> tuple[list[int], str]:
    """Each rank's exit status, and all that they said."""
    reader, writer = os.pipe()
    shared = local_environment(ranks) if ranks > 1 else {}

    def be_rank(rank: int) -> None:
        os.dup2(writer, 1)
        os.dup2(writer, 2)
        os.environ.update(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if shared else {})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        if harm and harm.rank == rank:
            harm.arm(run)
        status = stoker([*command.split(), "--output-dir", str(run)])
        signal.setitimer(signal.ITIMER_PROF, 0)
        if not (harm or rank):
            MODULES.write_text("\n".join(sys.modules))
        sys.exit(status)

    processes = [multiprocessing.get_context("fork").Process(target=be_rank, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    os.close(writer)
    deadline = float("inf")
    while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
        if any(process.exitcode for process in processes):  # The other may be waiting to meet it, as under --nproc.
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.02)
    for process in processes:
        process.kill()
        process.join()
    with os.fdopen(reader, errors="replace") as output:
        return [process.exitcode for process in processes], output.read()


def result_of(run: Path) -> dict[str, object]:
    def untimed(name: str) -> list[dict]:
        rows = map(json.loads, (run / name).read_text().splitlines() if (run / name).exists() else ())
        return [{tag: row[tag] for tag in row if tag != "time" and "per_sec" not in tag} for row in rows]

    weights = {name: next((run / name).glob("*.safetensors")).read_bytes() for name in ("final", "best")}
    return weights | {
        "metrics": untimed("metrics.jsonl"),
        "events": [event for event in untimed("events.jsonl") if event["kind"] not in LASTING_EVENTS],
        "csv": [line.split(",")[0] for line in (run / "logs" / "metrics.csv").read_text().splitlines()],
    }


def undisturbed(command: str, run: Path, ranks: int) -> tuple[dict[str, object], float]:
    """The result, and the processor's seconds for each rank."""
    launch(f"{command} --max-steps 1", run.with_suffix(".trial"), ranks)
    for name in MODULES.read_text().split():  # What it imported late, no later launch will have to.
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    statuses, said = launch(command, run, ranks)
    if any(statuses):
        sys.exit(f"{command} failed undisturbed:\n{said}")
    return result_of(run), (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / ranks


def disturb(command: str, run: Path, ranks: int, seconds: float, most: int, chance: random.Random) -> Counter[str]:
    """Launch until the run has finished. Returns the harms that ended a launch, up to `most` of them."""
    struck: Counter[str] = Counter()
    while True:
        harm = Harm(
            chance.choice(HARMS),
            chance.randrange(ranks),
            chance.uniform(0, seconds / 10),
            chance.randint(1, 40),
            waits_for_training=chance.random() < 0.8,
        )
        if "write" in harm.kind:
            harm.rank = 0  # The others write next to nothing.
        statuses, said = launch(command, run, ranks, harm if struck.total() < most else None)
        with run.with_suffix(".txt").open("a") as transcript:
            transcript.write(f"\n{harm} {statuses}\n{said}")
        if not any(statuses):
            return struck
        if "STRUCK" not in said or "Traceback" in said:
            sys.exit(f"A launch ended with {statuses}, in {run}, after {harm}:\n{said}")
        struck[harm.kind] += 1


def write_data() -> None:
    import numpy as np
    from PIL import Image

    Path("text.txt").write_text("\n".join(topics.values())[:10_000], encoding="utf-8")
    pairs = list(itertools.product(["cat", "dog", "fox", "owl", "hen", "ant"], ["door", "tree", "lamp", "boat", "hut"]))
    rows = [{"keywords": [a, b], "text": f"the {a} is {place} the {b}"} for a, b in pairs for place in ("by", "in")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    turns = [{"prompt": row["text"], "response": row["keywords"][1]} for row in rows]
    Path("chat.jsonl").write_text("".join(json.dumps(turn) + "\n" for turn in turns))
    for number in range(40):
        path = Path("images", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 200, (16, 16, 3)) + 40 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(path)


def soak(options: argparse.Namespace) -> None:
    write_data()
    importlib.import_module("stoker.runner.train")
    if "finetune" in options.tasks:
        launch(BASE, Path("base").absolute(), 1)
    chance = random.Random(options.seed)
    expected = {}
    struck: Counter[str] = Counter()
    for number, (ranks, task) in enumerate(itertools.cycle(itertools.product(options.ranks, options.tasks))):
        command = f"{TASKS[task]} {SHARED}"
        if (task, ranks) not in expected:
            expected[task, ranks] = undisturbed(command, Path(f"{task}-{ranks}").absolute(), ranks)
        result, seconds = expected[task, ranks]
        run = Path(f"run-{number}").absolute()
        own = disturb(command, run, ranks, seconds, options.interruptions - struck.total(), chance)
        if different := [name for name, value in result_of(run).items() if value != result[name]]:
            sys.exit(f"{run}, {task} on {ranks} ranks, ended on other {' and '.join(different)}.")
        shutil.rmtree(run)
        struck += own
        print(f"{task} on {ranks}: identical after {own.total()} interruptions; {struck.total()} in all", flush=True)
        if struck.total() >= options.interruptions:
            break
    print(f"{number + 1} runs, all identical, after:", ", ".join(f"{n} x {kind}" for kind, n in struck.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", "--kills", type=int, default=1000)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scratch = tempfile.mkdtemp(prefix="soak-")
    os.chdir(scratch)
    soak(options)
    shutil.rmtree(scratch)  # After a failure it stays, to be looked into.


if __name__ == "__main__":
    main()
