"""Install stoker into a new venv outside the checkout, from a wheel and from a git URL, and use it as a stranger would.

Each installation must run every task without extras, and name each extra that a command lacks. The wheel has the C
kernels. The git URL, which gives the last commit, is installed without a compiler, and so runs on PyTorch's kernels.
"""

import argparse
import contextlib
import io
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
TESTS = CHECKOUT / "tests"
PRETRAIN = "pretrain rows.jsonl --n-layer 1 --n-head 2 --n-embd 32 --block-size 64 --max-steps 2"
FINETUNE = "finetune answers.csv --model runs/base --max-steps 2 --max-scored 1"
COMMANDS = [
    f"{PRETRAIN} --architecture llama --tokenizer bpe --output-dir runs/base",
    "report runs/base",
    "inspect runs/base --step 1",
    "pretrain rows.jsonl --pretrained-model runs/base --lora-rank 2 --max-steps 2 --output-dir runs/lora",
    "keywords rows.jsonl --preset nano --max-steps 2 --output-dir runs/keywords",
    "generate runs/keywords --keywords fox --require-keywords",
    f"{FINETUNE} --output-dir runs/sft",
    "export runs/sft models/merged",
    "evaluate models/merged answers.csv --max-scored 1",
    "finetune pairs.csv --model runs/base --max-steps 2 --max-scored 1 --output-dir runs/dpo",
    f"{FINETUNE} --reward rewards.py:letters --num-generations 2 --max-new-tokens 4 --output-dir runs/reward",
    "classify pictures --from-scratch --max-steps 2 --output-dir runs/images",
    "predict runs/images pictures",
    "classify tickets.csv --label-field label --model encoder --max-steps 2 --output-dir runs/texts",
    "predict runs/texts tickets.csv",
    "embed faq.csv --model encoder --max-steps 2 --output-dir runs/embed",
    "evaluate runs/embed faq.csv",
    f"{PRETRAIN} --backend accelerate --output-dir runs/accelerate",  # This extra is never missing: PEFT brings it.
]
COMMAND_OF_EXTRA = {
    "bitsandbytes": f"{FINETUNE} --load-in-4bit --output-dir runs/4bit",
    "deepspeed": f"{PRETRAIN} --backend deepspeed --output-dir runs/deepspeed",
    "gguf": "export runs/sft models/chat.gguf",
    "heic": "predict runs/images photo.heic",
    "mlflow": f"{PRETRAIN} --log-to mlflow --output-dir runs/mlflow",
    "onnx": "export runs/images models/images.onnx",
    "serve": "serve runs/sft --port 0",
    "wandb": f"{PRETRAIN} --log-to wandb --output-dir runs/wandb",
}
OTHER_EXTRAS = {"accelerate", "all", "bench", "dev"}
FILES = {
    "answers.csv": "question,answer\n" + "".join(f"Is {n} here?,No\n" for n in range(20)),
    "pairs.csv": "prompt,chosen,rejected\n" + "".join(f"Is {n} here?,No,Yes\n" for n in range(20)),
}
HAS_KERNELS = "from stoker.kernels.native.build import BUILDS; assert all(build.library.exists() for build in BUILDS)"


def tour() -> None:
    """Give every command to the installed stoker. They share this process, since importing takes longer than they."""
    import stoker
    from stoker.cli.main import main as command_line

    def outcome(command: str) -> tuple[int, str]:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
            return command_line(command.split()), said.getvalue()

    assert Path(stoker.__file__).is_relative_to(sys.prefix), stoker.__file__
    assert all(getattr(stoker, name) for name in stoker.__all__)
    assert set(metadata("stoker").get_all("Provides-Extra")) == COMMAND_OF_EXTRA.keys() | OTHER_EXTRAS
    shutil.copytree(TESTS / "release" / "samples", ".", dirs_exist_ok=True)
    shutil.copy(TESTS / "data" / "red_over_blue.heic", "photo.heic")
    runpy.run_path(str(TESTS / "encoder_samples.py"))["write_encoder"]("encoder")
    for name, text in FILES.items():
        Path(name).write_text(text)

    for command in COMMANDS:
        status, said = outcome(command)
        assert status == 0, f"stoker {command}\n{said}"
        print(f"ok: stoker {command}")
    for extra, command in COMMAND_OF_EXTRA.items():
        status, said = outcome(command)
        lines = [line for line in said.splitlines() if "pip install" in line]
        assert status == 2 and len(lines) == 1 and f"[{extra}]" in lines[0], f"stoker {command}\n{said}"
        print(f"ok: without {extra}: {lines[0]}")


def run(*command: object, **environment: str) -> str:
    done = subprocess.run(list(map(str, command)), env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build_wheel(folder: Path) -> Path:
    run(sys.executable, "-m", "build", CHECKOUT, "--outdir", folder)
    wheel = next(folder.glob("*.whl"))
    if (tag := wheel.stem.rpartition("-")[2]) != "any":
        verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
        if not tag.startswith("manylinux") or f'following platform tag: "{tag}"' not in verdict:
            sys.exit(f"The wheel's tag is not a true manylinux tag. Build it with GCC on glibc.\n{verdict}")
    return wheel


def check(scratch: Path, pins: list[str], extras: list[str]) -> None:
    wheel = build_wheel(scratch / "dist")
    venv.create(scratch / "venv", with_pip=True)
    python, stoker = scratch / "venv/bin/python", scratch / "venv/bin/stoker"
    pip = (python, "-m", "pip")
    install = (*pip, "install", "--no-compile")

    def installed() -> set[str]:
        return {entry["name"] for entry in json.loads(run(*pip, "list", "--format", "json"))}

    for requirement in (*pins, wheel):
        run(*install, requirement)
    with contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
        if (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("gcc"):
            run(python, "-c", HAS_KERNELS)
        run(stoker, "demo")
        print(f"From {wheel.name}\nok: stoker demo\n{run(python, '-I', __file__, '--tour')}", flush=True)
        bare = installed()
        for extra in extras:
            run(*install, f"{wheel}[{extra}]")
            if extra == "serve":  # Its command would never end.
                run(python, "-c", "import stoker.serving.server")
            else:
                path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja there.
                run(stoker, *COMMAND_OF_EXTRA[extra].split(), PATH=path, WANDB_MODE="offline")
            run(*pip, "uninstall", "--yes", *installed() - bare)
            print(f"ok: with {extra} alone", flush=True)

    url = "git+" + CHECKOUT.as_uri().replace("://", "://localhost", 1)  # Older pips want a host in the URL.
    run(*pip, "uninstall", "--yes", "stoker")
    run(*install, f"stoker @ {url}", CC="false")
    with contextlib.chdir(tempfile.mkdtemp(dir=scratch)):
        run(stoker, "--help")
        print(f"From {url}\n{run(python, '-I', __file__, '--tour')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pin", nargs="*", default=[], help="Requirements to install first, such as torch==2.13.0.")
    parser.add_argument("--extras", nargs="*", default=[], choices=COMMAND_OF_EXTRA, help="Also install each, alone.")
    parser.add_argument("--tour", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tour:
        tour()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            check(Path(scratch), options.pin, options.extras)


if __name__ == "__main__":
    main()
