"""Install stoker outside the checkout, into a new venv, and use it as a stranger would.

It runs the demo and each task without extras, then installs each named extra alone, imports it and runs its export.
"""

import argparse
import json
import platform
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SAMPLES = CHECKOUT / "tests" / "release" / "samples"
MODULE_OF_EXTRA = {
    "accelerate": "accelerate",
    "bitsandbytes": "bitsandbytes",
    "deepspeed": "deepspeed",
    "gguf": "gguf",
    "heic": "pi_heif",
    "mlflow": "mlflow",
    "onnx": "onnxruntime",
    "serve": "stoker.serving.server",
    "wandb": "wandb",
}
COMMANDS = [
    "demo",
    "report runs/demo",
    "inspect runs/demo --step 5",
    "keywords rows.jsonl --preset nano --max-steps 3 --output-dir runs/keywords",
    "generate runs/keywords --keywords fox --require-keywords",
    "pretrain rows.jsonl --preset nano --architecture llama --tokenizer bpe --max-steps 3 --output-dir runs/base",
    "finetune answers.csv --model runs/base --max-steps 3 --max-scored 1 --output-dir runs/finetune",
    "export runs/finetune models/merged",
    "classify pictures --from-scratch --max-steps 3 --output-dir runs/classify",
    "predict runs/classify pictures",
    "finetune answers.csv --model runs/base --reward checks.py:short --max-new-tokens 4 --max-steps 2"
    " --output-dir runs/rewarded",
    "classify tickets.csv --model encoder --max-steps 3 --output-dir runs/tickets",
    "embed pairs.csv --model encoder --max-steps 3 --output-dir runs/embed",
]
COMMAND_OF_EXTRA = {
    "gguf": "export runs/finetune models/chat.gguf",
    "onnx": "export runs/classify models/pictures.onnx",
}
HAS_KERNELS = "from stoker.kernels.native.build import BUILDS; assert all(build.library.exists() for build in BUILDS)"
FILES = {
    "answers.csv": "question,answer\n" + "".join(f"Is {n} here?,No\n" for n in range(20)),
    "tickets.csv": "text,label\n" + "".join(f"{word} {n},{word}\n" for n in range(20) for word in ("lamp", "sofa")),
    "pairs.csv": "query,document\n" + "".join(f"lamp {n},red {n}\n" for n in range(40)),
    "checks.py": "def short(completions):\n    return [-len(str(each)) for each in completions]\n",
}
WRITE_ENCODER = "import runpy, sys; runpy.run_path(sys.argv[1])['write_encoder']('encoder')"
NAMES_IMPORT = "import stoker; [getattr(stoker, name) for name in stoker.__all__]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-git", action="store_true", help="Install the last commit by a git URL, not a wheel.")
    parser.add_argument("--pin", nargs="*", default=[], help="Requirements to install first, such as torch==2.13.0.")
    parser.add_argument("--extras", nargs="*", default=[], choices=list(MODULE_OF_EXTRA))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = shutil.copytree(SAMPLES, Path(scratch, "work"))
        for name, text in FILES.items():
            Path(work, name).write_text(text)
        python = Path(scratch, "venv", "bin", "python")

        def run(*command: object) -> str:
            done = subprocess.run(list(map(str, command)), cwd=work, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
            return done.stdout

        def installed() -> set[str]:
            return {entry["name"] for entry in json.loads(run(python, "-m", "pip", "list", "--format", "json"))}

        source = "git+" + CHECKOUT.as_uri().replace("://", "://localhost", 1)  # Older pips want a host in the URL.
        if not options.from_git:
            run(sys.executable, "-m", "build", CHECKOUT, "--outdir", Path(scratch, "dist"))
            source = (wheel := next(Path(scratch, "dist").glob("*.whl"))).as_uri()
            if (tag := wheel.stem.rpartition("-")[2]) != "any":
                verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
                if not tag.startswith("manylinux") or f'following platform tag: "{tag}"' not in verdict:
                    sys.exit(f"The wheel's tag is not a true manylinux tag. Build it with GCC on glibc.\n{verdict}")
                print(f"ok: {tag}")
        venv.create(python.parents[1], with_pip=True)
        install = (python, "-m", "pip", "install", "--no-compile")
        for requirement in (*options.pin, f"stoker @ {source}"):
            run(*install, requirement)
        run(python, "-c", NAMES_IMPORT)
        if (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("gcc"):
            run(python, "-c", HAS_KERNELS)
        run(python, "-c", WRITE_ENCODER, CHECKOUT / "tests" / "encoder_samples.py")
        for command in COMMANDS:
            run(python.with_name("stoker"), *command.split())
            print(f"ok: stoker {command}")

        bare = installed()
        for extra in options.extras:
            run(*install, f"stoker[{extra}] @ {source}")
            run(python, "-c", f"import {MODULE_OF_EXTRA[extra]}")
            if extra in COMMAND_OF_EXTRA:
                run(python.with_name("stoker"), *COMMAND_OF_EXTRA[extra].split())
            if added := installed() - bare:  # PEFT brings accelerate already.
                run(python, "-m", "pip", "uninstall", "--yes", *added)
            print(f"ok: stoker[{extra}]")


if __name__ == "__main__":
    main()
