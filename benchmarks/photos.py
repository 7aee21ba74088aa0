"""`stoker classify` with no flags on few, uneven photos: accuracy and time over seeds, each as a whole process.

    python benchmarks/photos.py flowers_uneven.tar

The backbone is downloaded before the clock starts. Further flags go to `stoker classify`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine, spread

from stoker.runtime.hub import local_folder
from stoker.tasks.classify.images.recipe import BACKBONE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    local_folder(BACKBONE)
    print(machine())
    times = []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as run:
            command = ["classify", arguments.data, "--output-dir", run, "--seed", str(seed), *flags]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "stoker", *command], check=True, capture_output=True)
            times.append(time.perf_counter() - start)
            summary = json.loads(Path(run, "summary.json").read_text())
        best = summary["best_evaluation"]["acc1"]
        last = summary["last_evaluation"]["acc1"]
        print(f"seed {seed}  best {best:.1f}%  last {last:.1f}%  {times[-1]:.1f} s")
    print(f"seconds {spread(times, 1)}")


if __name__ == "__main__":
    main()
