"""Seconds per update and peak memory of `stoker finetune` beside TRL, on the same rows and model.

    python benchmarks/finetune.py FOLDER

FOLDER holds wikisql_train.jsonl and banking77_train.csv. Banking77's rows get the 77 names as a system prompt. Every
contender trains a rank-16 LoRA on all linear layers with 16 conversations an update, in a process of its own, and
they take turns. Each trains on the same sample of rows for up to three epochs, and its fastest counts; one that has
trained for `--seconds` begins no further epoch. Loading and saving count for nobody's time, but do for memory, which
is the host's. All use bf16 where the device has it, fp16 on other GPUs, and otherwise fp32. On a CPU, stoker also
multiplies by the frozen weights in 8 bits. `--avx2` holds every library to the instructions of plain AVX2.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import machine, spread
from made_up_chat import conversations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_UPDATE = 16
PASSES = 3
CONTENDERS = {"stoker": "stoker", "trl-fastest": "TRL at its fastest", "trl-defaults": "TRL's defaults"}
AVX2_LIBRARIES = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
HIDE_NEWER_FEATURES = """
import torch
features = torch.cpu.get_capabilities()
features = {name: value for name, value in features.items() if not name.startswith(("avx512", "avx_", "avx10", "amx"))}
torch.cpu.get_capabilities = lambda: features
"""


def wikisql(folder):
    lines = (folder / "wikisql_train.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["messages"] for line in lines]


def banking77(folder):
    with (folder / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    system = "Name the customer's intent. It is one of: " + ", ".join(sorted({row["category"] for row in rows}))
    turns = ({"system": system, "user": row["text"], "assistant": row["category"]} for row in rows)
    return [[{"role": role, "content": text} for role, text in row.items()] for row in turns]


DATA = {"wikisql": wikisql, "banking77": banking77, "made-up": lambda folder: conversations()}


def measure(contender, rows_file, arguments):
    """The seconds per update of the fastest epoch, and the process's peak memory in GB."""
    environment = dict(os.environ)
    if arguments.avx2:
        rows_file.with_name("sitecustomize.py").write_text(HIDE_NEWER_FEATURES)
        environment |= AVX2_LIBRARIES | {"PYTHONPATH": str(rows_file.parent)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        if contender == "stoker":
            command = ["-m", "stoker", "finetune", rows_file, "--output-dir", folder, "--val-fraction", 0]
            command += ["--global-batch-size", ROWS_PER_UPDATE, "--epochs", PASSES, "--logging-steps", 1]
        else:
            command = [__file__, rows_file, "--be", contender, "--output-dir", folder, "--seconds", arguments.seconds]
        command = [sys.executable, *map(str, command), "--model", arguments.model, "--device", arguments.device]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        times = {0: 0.0} | {row["step"]: row["time"] for row in rows}
    ends = [times[step] for step in sorted(times) if step % arguments.updates == 0]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return min(end - start for start, end in pairwise(ends)) / arguments.updates, peak


def be_trl(arguments):
    """Train as TRL's guide does, on the answers only, and log when each epoch ends."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from stoker.runtime.device import HALF_DTYPES, choose_precision

    rows = [json.loads(line)["messages"] for line in arguments.data.read_text(encoding="utf-8").splitlines()]
    on_cpu = arguments.device == "cpu"
    precision = choose_precision("auto", torch.device(arguments.device))
    formats = {name: precision == name for name in ("bf16", "fp16")}
    options = {"per_device_train_batch_size": ROWS_PER_UPDATE}
    if arguments.be == "trl-fastest":
        # Sorted, it pads next to nothing. Its own packing needs flash attention's package.
        at_once = 4 if on_cpu else ROWS_PER_UPDATE
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        rows.sort(key=lambda turns: len(tokenizer.apply_chat_template(turns, return_dict=False)))
        options = {
            "per_device_train_batch_size": at_once,
            "gradient_accumulation_steps": ROWS_PER_UPDATE // at_once,
            "train_sampling_strategy": "sequential",
            "activation_checkpointing": False,
            "model_init_kwargs": {"dtype": HALF_DTYPES.get(precision, torch.float32)},
        }

    class Clock(TrainerCallback):
        def on_train_begin(self, args, state, control, **others):
            self.start = time.perf_counter()

        def on_epoch_end(self, args, state, control, **others):
            if not on_cpu:
                torch.accelerator.synchronize()
            seconds = time.perf_counter() - self.start
            with (arguments.output_dir / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": state.global_step, "time": seconds}), file=file)
            control.should_training_stop = seconds > arguments.seconds

    config = SFTConfig(
        arguments.output_dir, num_train_epochs=PASSES, use_cpu=on_cpu, save_strategy="no", **formats, **options
    )
    SFTTrainer(
        arguments.model,
        config,
        train_dataset=Dataset.from_list([{"prompt": turns[:-1], "completion": turns[-1:]} for turns in rows]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sets", nargs="+", choices=DATA, default=["wikisql", "banking77"])
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), default="cpu")
    parser.add_argument("--avx2", action="store_true", help="Use no instructions beyond AVX2.")
    parser.add_argument("--json", action="store_true", help="End with the last row's seconds as JSON.")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--updates", type=int, default=1, help="Updates in one epoch.")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--be", help=argparse.SUPPRESS)
    parser.add_argument("--output-dir", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.be:
        be_trl(arguments)
        return

    print(
        f"{machine()}\n\n| Rows | Trainer | Seconds per update | Against the first | Peak GB |\n|---|---|---|---|---|"
    )
    for name in arguments.sets:
        sample = random.Random(0).sample(DATA[name](arguments.data), arguments.updates * ROWS_PER_UPDATE)
        with tempfile.TemporaryDirectory() as folder:
            rows_file = Path(folder, "rows.jsonl")
            rows_file.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in sample))
            rounds = [
                [measure(contender, rows_file, arguments) for contender in arguments.contenders]
                for _ in range(arguments.rounds)
            ]
        for place, contender in enumerate(arguments.contenders):
            seconds, peaks = zip(*(results[place] for results in rounds), strict=True)
            ratios = [results[place][0] / results[0][0] for results in rounds]
            cells = [name, CONTENDERS[contender], spread(seconds), spread(ratios, 1), f"{max(peaks):.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    if arguments.json:
        print(json.dumps({"seconds": median(seconds)}))


if __name__ == "__main__":
    main()
