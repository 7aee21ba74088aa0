"""Seconds from the start of a command to its help, and to its first update, beside a bare `import torch`."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import machine, spread


def seconds_until(beginning: str, *arguments: object) -> float:
    """How long Python takes to print a line that begins so. The time that it takes to exit is not counted."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        seen = [time.perf_counter() - start for line in process.stdout or () if line.startswith(beginning)]
    if process.returncode or not seen:
        sys.exit(f"{' '.join(command)} ended with status {process.returncode}, and printed {len(seen)} such lines.")
    return seen[0]


def first_update(text: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--preset", "nano", "--max-steps", 2, "--output-dir", Path(folder, "run")]
        return seconds_until("step ", "-m", "stoker", "pretrain", text, *flags)


def help_imports_torch() -> bool:
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return any(line.split("|")[-1].strip() == "torch" for line in imports.splitlines())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte of prose, such as tiny Shakespeare")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    measures = {
        "import torch": lambda: seconds_until("done", "-c", "import torch; print('done', flush=True)"),
        "stoker --help": lambda: seconds_until("usage", "-m", "stoker", "--help"),
        "first update with nano": lambda: first_update(options.text),
    }
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(options.repeats)]
    bare = median(found["import torch"] for found in rounds)
    print(f"{machine()}\n\n| Until | Seconds | Against `import torch` |\n|---|---|---|")
    for name in measures:
        seconds = [found[name] for found in rounds]
        print(f"| {name} | {spread(seconds)} | {median(seconds) / bare:.2f} |")
    print(f"\n`stoker --help` imports torch: {'yes' if help_imports_torch() else 'no'}")


if __name__ == "__main__":
    main()
