"""Kill a run with SIGKILL at random moments, with dropout on and a save at every step.

Every restart must succeed, and the final weights and logs must equal those of the unbroken run, bit for bit.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

STEPS_PER_KILL = 8
SHAPE = "--tokenizer char --n-layer 2 --n-head 2 --n-embd 32 --block-size 32 --batch-size 8 --dropout 0.1"


def newest_step(run: Path) -> int:
    return max((int(path.name.split("-")[1]) for path in run.glob("checkpoint-*")), default=0)


def kill_once(command: list[str], run: Path, chance: random.Random, step_seconds: float) -> bool:
    """Start the command and kill it within a few steps of its getting under way. True if that was inside a save."""
    with subprocess.Popen([*command, "--output-dir", str(run)], stderr=subprocess.PIPE, text=True) as process:
        start, said = newest_step(run), []
        for line in process.stderr:
            said.append(line)
            if line.startswith("Training "):  # From here on it resumes, trains and saves.
                break
        if chance.random() < 0.8:  # The others fall while it is resuming.
            while process.poll() is None and newest_step(run) == start:
                time.sleep(0.002)
        time.sleep(chance.uniform(0, 2 * step_seconds))
        if process.poll() is not None:
            sys.exit(
                f"A restart ended by itself with status {process.returncode}:\n{''.join(said)}{process.stderr.read()}"
            )
        process.kill()
    return any(run.glob(".*.partial"))


def result_of(run: Path) -> tuple[bytes, bytes, list]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = [(row["step"], row["train/loss"], row.get("eval/loss")) for row in rows]
    return (run / "final/model.safetensors").read_bytes(), (run / "best/model.safetensors").read_bytes(), losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, steps = random.Random(options.seed), STEPS_PER_KILL * options.kills + 100
    with tempfile.TemporaryDirectory() as scratch:
        text, whole, broken = (Path(scratch, name) for name in ("text.txt", "whole", "broken"))
        text.write_text("\n".join(topics.values())[:20_000], encoding="utf-8")
        flags = f"{SHAPE} --max-steps {steps} --save-steps 1 --logging-steps 1 --eval-steps 7"
        command = [sys.executable, "-m", "stoker", "pretrain", str(text), *flags.split()]
        subprocess.run([*command, "--output-dir", str(whole)], check=True, capture_output=True)
        step_seconds = min(json.loads((whole / "summary.json").read_text())["seconds"] / steps, 0.1)

        inside_writes = sum(kill_once(command, broken, chance, step_seconds) for _ in range(options.kills))
        reached = newest_step(broken)
        subprocess.run([*command, "--output-dir", str(broken)], check=True, capture_output=True)
        is_equal = result_of(broken) == result_of(whole)
    print(f"{options.kills} kills up to step {reached} of {steps}, {inside_writes} of them inside a write.")
    print(
        f"Every restart succeeded. Final weights, best weights and losses: {'identical' if is_equal else 'DIFFERENT'}"
    )
    sys.exit(not is_equal)


if __name__ == "__main__":
    main()
