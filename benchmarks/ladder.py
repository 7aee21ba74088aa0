"""Trains a ladder of shapes and recipes for equal arithmetic. The constants in tasks/text/presets.py are fitted to it.

ladder.py book.txt code.txt --flops 5e12 --seeds 0 1                      the picked recipe, without each of its ideas
ladder.py book.txt --flops 1.5e12 1.5e13 --try "--n-layer 2" "--lr 0.02"    the picked recipe, with these flags

No figure is a time, so the runs share the cores, one thread each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from common import spread

from stoker.tasks.text.presets import flops_per_token, pick_for_budget

WITHOUT_EACH_IDEA = ["--init random", "--betas 0.9 0.95 --momentum 0.9"]


def stoker(*arguments: object) -> str:
    command = [sys.executable, "-m", "stoker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def changed(recipe: dict, flags: str) -> dict:
    """The recipe with those of the flags that change the arithmetic."""
    parser = argparse.ArgumentParser()
    for name in ("n_layer", "n_embd", "n_inner", "block_size", "batch_size"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=recipe.get(name))
    return recipe | vars(parser.parse_known_args(flags.split())[0])


def bits_per_byte(tokens: Path, flops: float, flags: str, seed: int) -> float:
    meta = json.loads((tokens / "meta.json").read_text())
    vocab_size = meta["tokenizer"]["vocab_size"]
    recipe = changed(pick_for_budget(meta["train"]["tokens"], vocab_size, flops), flags)
    per_update = recipe["block_size"] * recipe["batch_size"] * recipe["gradient_accumulation"]
    recipe |= {"max_steps": round(flops / flops_per_token(recipe, vocab_size) / per_update), "eval_steps": 0}
    with tempfile.TemporaryDirectory() as scratch:
        config, run = Path(scratch, "recipe.json"), Path(scratch, "run")
        config.write_text(json.dumps(recipe))
        stoker("pretrain", tokens, "--config", config, "--seed", seed, "--output-dir", run, *flags.split())
        return json.loads((run / "summary.json").read_text())["best_evaluation"]["bits_per_byte"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--flops", type=float, nargs="+", default=[1.5e12, 5e12, 1.5e13])
    parser.add_argument("--try", dest="trials", nargs="*", default=WITHOUT_EACH_IDEA, metavar="FLAGS")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--vocab-size", type=int, help="as picked for the text if unset")
    options = parser.parse_args()
    vocabulary = ["--vocab-size", options.vocab_size] if options.vocab_size else []
    print("| Text | FLOPs | Flags | Bits per byte |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for text in options.texts:
            stoker("prepare", text, "--output-dir", Path(scratch, text.name), *vocabulary)
        rungs = {
            (text.name, flops, flags): [
                pool.submit(bits_per_byte, Path(scratch, text.name), flops, flags, seed) for seed in options.seeds
            ]
            for text, flops, flags in product(options.texts, options.flops, ["", *options.trials])
        }
        for (name, flops, flags), runs in rungs.items():
            scores = [run.result() for run in runs]
            score = spread(scores, 4) if len(scores) > 1 else f"{scores[0]:.4f}"
            print(f"| {name} | {flops:.2g} | {flags or 'As picked'} | {score} |", flush=True)


if __name__ == "__main__":
    main()
