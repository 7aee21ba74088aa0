"""Peak memory of tuning a model that is stored in 16 bits, chatting with the result, and exporting it. For Linux.

    python benchmarks/large_model.py FOLDER

Without `--model` it makes one in FOLDER, of Qwen3-0.6B's shape and with random weights: 1.2 GB, or 2.4 GB in fp32.
Each step is a command on the CPU, in a process of its own. "Allocated" is the memory that the process itself holds.
"Resident" also counts the pages of mapped files, among them the weights as stored, which the system can take back.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import machine
from made_up_chat import conversations

STEPS = {
    "tune": "finetune rows.jsonl --output-dir run --max-steps 1 --batch-size 2 --global-batch-size 2 --max-scored 0",
    "chat": "chat run --max-new-tokens 4",
    "chat-4bit": "chat run --max-new-tokens 4 --load-in-4bit",
    "export": "export run merged",
    "export-gguf": "export run merged.gguf --quantize q8_0",
}


def measure(command, folder):
    """The most allocated and resident GB, and the wall and CPU seconds."""
    (folder / "question.txt").write_text("Hello\n/exit\n")
    with (folder / "question.txt").open() as question, (folder / "log.txt").open("w") as log:
        start, allocated = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=folder, stdin=question, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            memory = process.memory_info()
            allocated = max(allocated, memory.rss - memory.shared)
            time.sleep(0.02)
    _, status, usage = ended
    if status:
        sys.exit((folder / "log.txt").read_text())
    return allocated / 1e9, usage.ru_maxrss * 1024 / 1e9, time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="A Hugging Face name or an absolute path, such as Qwen/Qwen3-0.6B.")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS), help="The others need tune's run.")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--python", default=sys.executable, help="That of another installation, to compare releases.")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    model = options.model or folder / "model"
    if not options.model and not model.exists():
        subprocess.run([sys.executable, Path(__file__).with_name("made_up_chat.py"), model, "Qwen3-0.6B"], check=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in conversations(10)))

    print(f"{machine()}\n\n| Step | Allocated GB | Resident GB | Seconds | CPU seconds |\n|---|---|---|---|---|")
    for step in options.steps:
        command = [options.python, "-m", "stoker", *STEPS[step].split()]
        if step == "tune":
            shutil.rmtree(folder / "run", ignore_errors=True)
            command += ["--model", str(model)]
        if not step.startswith("export"):
            command += ["--device", "cpu", "--precision", options.precision]
        shutil.rmtree(folder / "merged", ignore_errors=True)
        for exported in folder.glob("merged.*"):
            exported.unlink()
        print("| {} | {:.2f} | {:.2f} | {:.0f} | {:.0f} |".format(step, *measure(command, folder)), flush=True)


if __name__ == "__main__":
    main()
