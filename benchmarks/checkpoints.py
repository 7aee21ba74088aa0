"""How long a checkpoint of GPT-2 124M holds up training, and whether resuming late takes longer than early."""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import machine, spread

from stoker import Callback, Run, Trainer
from stoker.data.loader import SeekableLoader
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.optim.build import build_optimizer


class Stop(Exception):
    pass


class RandomTokens:
    def __len__(self) -> int:
        return 1_000_000

    def fetch(self, draw):
        ids = torch.from_numpy((draw.uniform(8) * 50).astype(np.int64))
        return {"input_ids": ids, "labels": ids}


class Clock(Callback):
    """Times the pause between two updates, which holds the save; then, if asked, a plain save of the same state."""

    def __init__(self, stop_at: int, plain_file: Path | None = None) -> None:
        self.stop_at, self.plain_file = stop_at, plain_file
        self.pauses, self.plain, self.ended = [], [], None

    def on_batch_end(self, global_step, local_step, logs):
        self.ended = time.perf_counter()

    def on_batch_begin(self, global_step, local_step, logs):
        if self.ended and self.plain_file:
            self.pauses.append(time.perf_counter() - self.ended)
            os.sync()
            start = time.perf_counter()
            with self.plain_file.open("wb") as file:
                torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            self.plain.append(time.perf_counter() - start)
            self.plain_file.unlink()
            os.sync()
        if global_step == self.stop_at:
            raise Stop


def fit_until(config: GPTConfig, run: Run, clock: Clock) -> float:
    trainer = Trainer(model := GPT(config))
    trainer.compile(optimizer=build_optimizer(model, "adamw", learning_rate=1e-4))
    start = time.perf_counter()
    with suppress(Stop):
        trainer.fit(SeekableLoader(RandomTokens(), 1, shuffle=True), callbacks=[clock], verbose=0, run_dir=run)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="Where to write; a temporary folder if unset.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=["save", "resume"])
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        if options.only != "resume":
            clock = Clock(options.repeats, Path(scratch, "plain.pt"))
            fit_until(GPTConfig(), Run(Path(scratch, "gpt2"), save_steps=1, keep_checkpoints=2), clock)
            print(f"Checkpoint, with checksums and pruning: {spread(clock.pauses)} s")
            print(f"torch.save and fsync:                   {spread(clock.plain)} s")
            print(f"Ratio: {median(clock.pauses) / median(clock.plain):.2f}")
        if options.only != "save":
            small = GPTConfig(vocab_size=50, block_size=8, n_layer=1, n_head=1, n_embd=8)
            for step in (10, 10_000):
                run = Run(Path(scratch, str(step)), save_steps=step, logging_steps=10, log_to=["tensorboard", "csv"])
                fit_until(small, run, Clock(step))
                times = [1000 * fit_until(small, run, Clock(step)) for _ in range(options.repeats)]
                print(f"From fit to the first update after step {step:,}: {spread(times, 0)} ms")


if __name__ == "__main__":
    main()
