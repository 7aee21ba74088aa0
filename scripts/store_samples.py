"""Write a finished and an unfinished run of each kind, with every stored format, for every later release to open.

Run it once for a release: `python scripts/store_samples.py tests/release/stored/NAME`.
What earlier releases stored is never written again.
"""

import contextlib
import gzip
import io
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import ViTConfig, ViTModel

from stoker import Trainer
from stoker.cli.main import main

TESTS = Path(__file__).resolve().parents[1] / "tests"
SAMPLES = TESTS / "release" / "samples"
PROGRAMS = runpy.run_path(str(SAMPLES.with_name("stored_fits.py")))

EXACT = "--logging-steps 1 --precision fp32 --device cpu"
RUN = f"--max-steps 6 --batch-size 4 --eval-steps 2 {EXACT}"
GPT = "--n-layer 1 --n-head 2 --n-embd 8 --block-size 64"
TUNING = "--model base --lora-rank 2 --max-scored 1 --val-fraction 0.2"
TICKETS = "classify tickets.csv --model encoder --text-field text --label-field"
PAIRS = "classify similar.csv --text-field text1,text2 --val-fraction 0.2 --label-field"
COMMANDS = {
    "pretrain": f"pretrain corpus {GPT} --architecture modern {RUN}",
    "keywords": f"keywords rows.jsonl {GPT} --architecture gpt2 --tokenizer char --val-fraction 0.2 {RUN}",
    "classify": f"classify pictures --model gpt2 --n-layer 1 --n-head 2 --n-embd 8 --input-size 8 {RUN}",
    "mixture": f"pretrain rows.jsonl text.txt --weights 3 1 {GPT} --architecture llama --tokenizer char {RUN}",
    "budget": f"pretrain corpus {GPT} --n-inner 16 --time-budget 10m {RUN}",
    "lora": f"pretrain text.txt --pretrained-model base --lora-rank 2 --block-size 64 {RUN}",
    "finetune": f"finetune answers.csv {TUNING} --system Hello {RUN}",
    "tools": f"finetune calls.jsonl {TUNING} --max-scored 0 {RUN} --batch-size 1",
    "preferences": f"finetune pairs.jsonl {TUNING} {RUN}",
    "reward": f"finetune answers.csv {TUNING} --reward=rewards.py:letters --num-generations 2 --max-new-tokens 3 {RUN}",
    "labels": f"classify labels.csv --label-separator ; --model convnet --n-embd 8 --input-size 16 {RUN}",
    "backbone": f"classify pictures --model backbone --head-first {RUN}",
    "embed": f"embed faq.csv --model encoder --val-fraction 0.2 {RUN}",
    "texts": f"{TICKETS} label --val-fraction 0.2 {RUN}",
    "tags": f"{TICKETS} tags --label-separator ; --val-fraction 0.2 {RUN}",
    "numbers": f"{TICKETS} price --regression --val-fraction 0.2 {RUN}",
    "text-pairs": f"{PAIRS} same --model encoder {RUN}",
    "similarity": f"{PAIRS} score --regression --model embed-model {RUN}",
    "head": f"{TICKETS} label --freeze-backbone {EXACT}",  # It is solved for, so it is never left unfinished.
}
SCORED_ON = {"preferences": "answers.csv"}  # Pairs have no loss of their own.
SHARDED = f"pretrain corpus {GPT} --architecture modern --nproc 2 --backend fsdp --save-steps 3 {RUN}"
TRACKED = f"{COMMANDS['pretrain']} --log-to csv mlflow wandb"
FORMATS = """
    config.json summary.json metrics.jsonl events.jsonl manifest.json trainer.pt optimizer.pt rank-1.pt index.pt
    frozen-*.safetensors steps_params.pt saves.pt meta.json sources.json train.idx rows.jsonl.gz first_day.json
    framing.json keywords.json chat.json base_model.json adapter_config.json reference-*.safetensors rollouts/1.json
    tables.json classification.json suspect_labels.csv image_sets.json about.json pixels.bin new_weights.json
    features-*.npy head-*.safetensors modules.json cosine_head.json first_search.json metrics.csv mlflow-run.json
    wandb-run.json wandb-journal.jsonl
"""
"""A file of each stored format. A change of recipe must not drop one from the samples."""


def run_command(command: str, folder: str, status: int = 0) -> None:
    assert main([*command.split(), "--output-dir", folder]) == status, command


@contextlib.contextmanager
def during_update(number: int, act: Callable[[], Any]) -> Iterator[None]:
    step = Trainer.step

    def act_and_step(trainer: Trainer) -> None:
        if trainer.run_log and trainer.steps_done + 1 == number:
            act()
        step(trainer)

    with patch.object(Trainer, "step", act_and_step):
        yield


def terminated_after(number: int) -> contextlib.AbstractContextManager[None]:
    return during_update(number, partial(os.kill, os.getpid(), signal.SIGTERM))


def write_rows(path: str, rows: list[dict[str, Any]]) -> None:
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_starting_models() -> None:
    """A language model in base/, with room for a prompt that lists tools, and encoders of texts and of images."""
    Path("long.txt").write_text((SAMPLES / "rows.jsonl").read_text() * 2)
    shape = f"{GPT} --architecture llama --block-size 768 --vocab-size 270"
    run_command(f"pretrain long.txt {shape} {RUN} --batch-size 1 --val-fraction 0", "made")
    assert main(["export", "made/final", "base"]) == 0
    shutil.rmtree("made")
    Path("long.txt").unlink()
    write_encoder = runpy.run_path(str(TESTS / "encoder_samples.py"))["write_encoder"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    write_encoder("encoder", **sizes)
    ViTModel(ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained("backbone")


def forget_this_machine() -> None:
    """Runs note where their data lay, which is nobody else's business."""
    here = f"{Path.cwd()}{os.sep}".encode()
    for path in Path().rglob("*"):
        if path.name.endswith(".lock"):
            path.unlink()
        elif path.is_file():
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            if here in content:
                assert path.suffix in (".json", ".txt") and "checkpoint-" not in str(path), path
                path.write_bytes(content := content.replace(here, b""))
            assert not any(f"{place}{os.sep}".encode() in content for place in (TESTS.parent, Path.home())), path


def write_inputs() -> None:
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    Path("text.txt").write_text(" ".join(row["text"].upper() for row in rows * 3))
    lines = [f"{' '.join(row['keywords'])} {number},{row['keywords'][0]}\n" for number, row in enumerate(rows)]
    Path("answers.csv").write_text("".join(["question,answer\n", *lines]))
    write_rows("pairs.jsonl", [{"prompt": row["text"], "chosen": row["keywords"][0], "rejected": "no"} for row in rows])
    write_rows("calls.jsonl", [tool_call(row["text"], row["keywords"][0]) for row in rows[:10]])
    pictures = sorted(Path("pictures").rglob("*.png"))
    lines = [f"{path.as_posix()},{path.parent.name}{';odd' * (int(path.stem) % 2)}\n" for path in pictures]
    Path("labels.csv").write_text("".join(["image,tags\n", *lines]))
    run_command("prepare rows.jsonl --tokenizer char --val-fraction 0.2", "corpus")


def tool_call(question: str, animal: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"animal": {"type": "string"}}}
    call = {"type": "function", "function": {"name": "feed", "arguments": {"animal": animal}}}
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "feed", "description": "Feed it.", "parameters": schema}}],
    }


def store_kind(name: str, command: str) -> dict[str, Any]:
    """Write its runs and its exported model, and return what a later release must make of them."""
    if "--max-steps" in command:
        with terminated_after(3):
            run_command(command, f"{name}-run", status=128 + signal.SIGTERM)
    run_command(command, f"{name}-finished")
    assert main(["export", f"{name}-finished/final", f"{name}-model"]) == 0
    data = SCORED_ON.get(name, command.split()[1])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["evaluate", f"{name}-model", data, "--json", "--precision", "fp32"]) == 0
    score = "ndcg@10" if name == "embed" else "loss"
    rows = map(json.loads, Path(f"{name}-finished/metrics.jsonl").read_text().splitlines())
    return {
        "command": command,
        "losses": [row["train/loss"] for row in rows if row["step"]],
        "scored_on": data,
        score: json.loads(printed.getvalue())[score],
    }


def store_fits() -> None:
    with terminated_after(3), contextlib.suppress(SystemExit):
        PROGRAMS["fit_with_frozen_weights"]("frozen-run")
    PROGRAMS["fit_with_frozen_weights"]("frozen-finished")
    PROGRAMS["fit_with_saves"](epochs=2)


def store_tracked() -> None:
    """The trackers' own stores are not stoker's formats, and they name the machine and its user."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_TRACKING_URI="")
    with terminated_after(3):
        run_command(TRACKED, "tracked-run", status=128 + signal.SIGTERM)
    for tracker in ("mlflow", "wandb"):
        shutil.rmtree(Path("tracked-run", "logs", tracker))


def store(target: Path) -> None:
    shutil.copytree(SAMPLES, target)
    os.chdir(target)
    write_inputs()
    write_starting_models()
    expected = {name: store_kind(name, command) for name, command in COMMANDS.items()}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    subprocess.run([sys.executable, "-m", "stoker", *SHARDED.split(), "--output-dir", "sharded-run"], check=True)
    store_fits()
    store_tracked()
    for sample in SAMPLES.iterdir():
        shutil.rmtree(sample.name) if sample.is_dir() else Path(sample.name).unlink()
    forget_this_machine()
    missing = [name for name in FORMATS.split() if not any(Path().rglob(name))]
    assert not missing, missing


if __name__ == "__main__":
    store(Path(sys.argv[1]).resolve())
