"""`stoker demo`: the whole path from text to sample, on text that every Python has."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass

from stoker.options import Settings, option
from stoker.runtime import console
from stoker.runtime.files import scratch_folder

PROMPT = "The class "
STEPS = 500


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Settings):
    """Train a small GPT on the language reference that ships with Python, and print a sample. No download."""

    output_dir: str = option("runs/demo", "The run folder.", metavar="FOLDER")


def run(settings: DemoSettings) -> None:
    from pydoc_data.topics import topics

    from stoker import api

    console.say("Training a small GPT on Python's language reference, one character at a time.")
    with scratch_folder() as scratch:
        text = scratch / "python-reference.txt"
        text.write_text("\n".join(topics.values()), encoding="utf-8")
        result = api.pretrain(text, output_dir=settings.output_dir, preset="nano", max_steps=STEPS)

    [sample] = api.generate(result.best, PROMPT, max_new_tokens=300, temperature=0.7, seed=0, precision="fp32")
    console.say("\nA sample of what it has learnt:\n")
    print(PROMPT + sample, flush=True)

    # After `make demo` the program is in a venv that is not on the PATH.
    program = "stoker" if shutil.which("stoker") else f"{shlex.quote(os.path.relpath(sys.executable))} -m stoker"
    run_folder = shlex.quote(settings.output_dir)
    console.say(
        f"\nTry next:\n"
        f'  {program} generate {run_folder} --prompt "A function "\n'
        f"  {program} report {run_folder}\n"
        f"  {program} pretrain YOUR_TEXT.txt --output-dir runs/mine"
    )
