"""Interrupt runs of every task, on one and two ranks, by kills, signals, full disks and failed writes.

Each run must end on the models, logs and scores of an undisturbed one, bit for bit. Launches are forked from this
process, which has made the slow imports, so it needs a POSIX system.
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
import runpy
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

os.environ.update(
    OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error"
)

from stoker.callbacks.throughput import Throughput
from stoker.cli.main import main as stoker
from stoker.runner.launch import local_environment

TESTS = Path(__file__).resolve().parents[1] / "tests"
LOGS = "--logging-steps 1 --log-to csv"
RUN = f"--max-steps 20 --save-steps 3 --eval-steps 7 --batch-size 4 --val-fraction 0.2 {LOGS}"
SHAPE = "--n-layer 1 --n-head 2 --n-embd 16 --dropout 0.1"
CHAT = "--model base/final --lora-rank 2 --max-scored 2"
TICKETS = "classify tickets.csv --model encoder --text-field text --label-field"
TASKS = {
    "pretrain": f"pretrain text.txt {SHAPE} --tokenizer char --block-size 16 {RUN} --val-fraction 0.02",
    "mixture": f"pretrain text.txt rows.jsonl --weights 1 2 {SHAPE} --tokenizer char --block-size 16 {RUN}",
    "lora": f"pretrain text.txt --pretrained-model base/final --lora-rank 2 --block-size 16 {RUN} --val-fraction 0.02",
    "keywords": f"keywords rows.jsonl {SHAPE} --tokenizer char {RUN} --val-fraction 0.05",
    "sft": f"finetune chat.jsonl {CHAT} --dropout 0.1 {RUN}",
    "dpo": f"finetune pairs.jsonl {CHAT} {RUN}",
    "reward": f"finetune chat.jsonl {CHAT} --reward rewards.py:letters --num-generations 2 --max-new-tokens 3 {RUN}",
    "images": f"classify images --model convnet --n-embd 16 --input-size 16 --ema {RUN}",
    "backbone": f"classify images --model backbone --head-first {RUN}",
    "texts": f"{TICKETS} label {RUN}",
    "head": f"{TICKETS} tags --label-separator ; --freeze-backbone {LOGS}",
    "similarity": f"classify similar.csv --model embedder/final --text-field text1,text2 --label-field score "
    f"--regression {RUN}",
    "embed": f"embed faq.csv --model encoder {RUN}",
}
STARTING_MODELS = {
    "base": f"pretrain text.txt {SHAPE} --architecture gpt2 --vocab-size 300 --block-size 96 --max-steps 2 --log-to",
    "embedder": "embed faq.csv --model encoder --max-steps 1 --log-to",
}
HARMS = ("SIGKILL", "kill at a write", "SIGTERM", "SIGINT", "SIGHUP", "full disk", "failed write")
LASTING_EVENTS = ("resume", "interrupt", "failure")
RESULT_FILES = ("best/**/*", "final/**/*", "rollouts/[!.]*", "tables.json", "classification.json", "suspect_labels.csv")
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
        if event == "os.mkdir" and Path(arguments[0]).exists():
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
    """All that a user reads in a finished run, but for timings."""

    def text_of(name: str) -> str:
        return (run / name).read_text().replace(str(run), "")

    def untimed(name: str) -> list[dict]:
        rows = map(json.loads, text_of(name).splitlines() if (run / name).exists() else ())
        return [{tag: row[tag] for tag in row if tag != "time" and "per_sec" not in tag} for row in rows]

    def content(path: Path) -> object:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else path.read_bytes()

    files = (path for pattern in RESULT_FILES for path in run.glob(pattern) if path.is_file())
    return {str(path.relative_to(run)): content(path) for path in files} | {
        "summary": json.loads(text_of("summary.json")) | {"seconds": None},
        "metrics": untimed("metrics.jsonl"),
        "events": [event for event in untimed("events.jsonl") if event["kind"] not in LASTING_EVENTS],
        "csv": [line.split(",")[0] for line in text_of("logs/metrics.csv").splitlines()],
    }


def cpu_seconds() -> float:
    """Of all launches so far."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def undisturbed(command: str, run: Path, ranks: int) -> float:
    """Launch, and import what that imported late, so that no later launch has to. Returns each rank's CPU seconds."""
    before = cpu_seconds()
    statuses, said = launch(command, run, ranks)
    if any(statuses):
        sys.exit(f"{command} failed undisturbed:\n{said}")
    for name in MODULES.read_text().split():
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    return (cpu_seconds() - before) / ranks


def disturb(command: str, run: Path, ranks: int, seconds: float, aim: int, chance: random.Random) -> Counter[str]:
    """Launch until the run has finished. Returns the harms that ended a launch, spread so as to be about `aim`."""
    struck: Counter[str] = Counter()
    while True:
        # Data, features and heads are stored before the first update, and the saved model is scored after the last.
        is_midway = any(run.glob("checkpoint-*")) and not (run / "final").exists()
        waits_for_training = chance.random() < (0.8 if is_midway else 0.3)
        harm = Harm(
            chance.choice(HARMS),
            chance.randrange(ranks),
            chance.expovariate((aim if waits_for_training else 4) / seconds),
            chance.randint(1, 480 // aim),
            waits_for_training,
        )
        if "write" in harm.kind:
            harm.rank = 0  # The others write next to nothing.
        statuses, said = launch(command, run, ranks, harm)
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
    from transformers import ViTConfig, ViTModel

    Path("text.txt").write_text("\n".join(topics.values())[:10_000], encoding="utf-8")
    shutil.copytree(TESTS / "release" / "samples", ".", dirs_exist_ok=True)
    runpy.run_path(str(TESTS / "encoder_samples.py"))["write_encoder"]("encoder", num_hidden_layers=1)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    ViTModel(ViTConfig(image_size=16, patch_size=8, **shape)).save_pretrained("backbone")
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    turns = [{"prompt": row["text"], "response": row["keywords"][1]} for row in rows]
    pairs = [{"prompt": row["text"], "chosen": row["keywords"][1], "rejected": "no"} for row in rows]
    for name, lines in (("chat.jsonl", turns), ("pairs.jsonl", pairs)):
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    for number in range(40):
        path = Path("images", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 200, (16, 16, 3)) + 40 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(path)


def soak(options: argparse.Namespace) -> None:
    write_data()
    importlib.import_module("stoker.runner.train")
    for name, command in STARTING_MODELS.items():
        if any(f"{name}/final" in TASKS[task] for task in options.tasks):
            undisturbed(command, Path(name).absolute(), 1)
    chance = random.Random(options.seed)
    cases = list(itertools.product(options.ranks, options.tasks))
    aim = min(max(options.interruptions // len(cases), 3), 12)
    expected = {}
    struck: Counter[str] = Counter()
    for number, (ranks, task) in enumerate(itertools.cycle(cases)):
        command = TASKS[task]
        if (task, ranks) not in expected:
            whole = Path(f"{task}-{ranks}").absolute()
            if ranks == options.ranks[0]:  # A launch that imports is no measure of the later ones.
                undisturbed(f"{command} --max-steps 1", whole.with_suffix(".trial"), ranks)
            expected[task, ranks] = undisturbed(command, whole, ranks), result_of(whole)
        seconds, result = expected[task, ranks]
        run = Path(f"run-{number}").absolute()
        before = cpu_seconds()
        own = disturb(command, run, ranks, seconds, aim, chance)
        found = result_of(run)
        if different := [name for name in result | found if found.get(name) != result.get(name)]:
            sys.exit(f"{run}, {task} on {ranks} ranks, ended on other {' and '.join(different)}.")
        shutil.rmtree(run)
        struck += own
        cost = f"{cpu_seconds() - before:.1f} CPU s, undisturbed {seconds * ranks:.1f}"
        print(f"{task} on {ranks}: identical after {own.total()} interruptions ({cost})", flush=True)
        if struck.total() >= options.interruptions and len(expected) == len(cases):
            break
    print(f"{number + 1} runs, all identical, after:", ", ".join(f"{n} x {kind}" for kind, n in struck.most_common()))
    print(f"{struck.total()} interruptions in {cpu_seconds() + time.process_time():.0f} CPU s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", "--kills", type=int, default=1000, help="At least; each task gets a run.")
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
