"""Time and peak memory of `stoker prepare` as the corpus grows, against Hugging Face's `datasets.map`.

The corpus is JSON Lines made of random passages of a real text. Repeating a text would flatter stoker, which encodes
each distinct word once, so a share of the words is respelt at random and new words never stop coming. Both programs
run as whole processes with the same tokenizer and cores, and their counts of tokens must agree.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from common import machine

from stoker.runtime.cores import usable_cores
from stoker.runtime.hub import local_folder

PEER = """
import sys
import datasets, pyarrow.compute, tokenizers

corpus, definition, cache, processes = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(definition)

def encode(batch):
    return {"ids": [row.ids for row in tokenizer.encode_batch_fast(batch["text"], add_special_tokens=False)]}

rows = datasets.load_dataset("json", data_files=corpus, split="train", cache_dir=cache)
rows = rows.map(encode, batched=True, remove_columns=["text"], num_proc=int(processes) or None)
print(pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["ids"])).as_py() + len(rows))
"""
DOCUMENT_WORDS = 500


def write_corpus(path: Path, text: str, size: int, novel_share: float) -> None:
    words, draws = re.findall(r"\s*\S+", text), np.random.default_rng(0)
    novel = round(DOCUMENT_WORDS * novel_share)
    with path.open("wb") as file:
        while file.tell() < size:
            start = draws.integers(len(words) - DOCUMENT_WORDS)
            passage = words[start : start + DOCUMENT_WORDS]
            letters = draws.integers(ord("a"), ord("z") + 1, 7 * novel, np.uint8).tobytes().decode()
            for number, place in enumerate(draws.integers(DOCUMENT_WORDS, size=novel).tolist()):
                passage[place] = " " + letters[7 * number : 7 * number + 7]
            file.write(json.dumps({"text": "".join(passage)}, ensure_ascii=False).encode() + b"\n")


def measure(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak resident megabytes of the process and its children together, and what it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.2)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(err.read())
        return seconds, peak / 1e6, out.read()


def run_stoker(corpus: Path, tokenizer: object, scratch: Path) -> tuple[float, float, int]:
    flags = ["--tokenizer", tokenizer, "--output-dir", scratch, "--json"]
    seconds, peak, printed = measure("-m", "stoker", "prepare", corpus, *flags)
    shutil.rmtree(scratch)
    meta = json.loads(printed)
    return seconds, peak, meta["train"]["tokens"] + meta["val"]["tokens"]


def run_peer(corpus: Path, tokenizer: Path, scratch: Path, processes: int) -> tuple[float, float, int]:
    seconds, peak, printed = measure("-c", PEER, corpus, tokenizer / "tokenizer.json", scratch, processes)
    shutil.rmtree(scratch)
    return seconds, peak, int(printed)


def report(megabytes: float, name: str, result: tuple[float, float, int]) -> int:
    seconds, peak, tokens = result
    print(
        f"| {megabytes:g} | {name} | {seconds:.1f} | {megabytes / seconds:.1f} | {peak:.0f} | {tokens:,} |", flush=True
    )
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a real text of a few megabytes, with spaces between its words")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--peer-up-to", type=float, default=float("inf"), help="largest size to give datasets.map")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--novel-words", type=float, default=0.03, help="share of words that are random letters")
    parser.add_argument("--bpe", action="store_true", help="also time learning a vocabulary and encoding with it")
    options = parser.parse_args()
    tokenizer, cores = local_folder(options.tokenizer, weights=False), usable_cores()
    print(f"{machine()}; {options.tokenizer}; {options.novel_words:.0%} novel words")
    print("| MB | Program | Seconds | MB/s | Peak MB | Tokens |\n|---|---|---|---|---|---|")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            corpus, scratch = Path(folder, "corpus.jsonl"), Path(folder, "out")
            write_corpus(corpus, options.text.read_text(encoding="utf-8"), int(megabytes * 1e6), options.novel_words)
            peer_processes = (0, cores) if megabytes <= options.peer_up_to else ()
            counts = {report(megabytes, "stoker prepare", run_stoker(corpus, tokenizer, scratch))}
            for processes in peer_processes:
                name = f"datasets.map, num_proc={processes}" if processes else "datasets.map, tokenizer threads"
                counts.add(report(megabytes, name, run_peer(corpus, tokenizer, scratch, processes)))
            if len(counts) > 1:
                sys.exit("The programs disagree on the number of tokens.")
            if options.bpe:
                report(megabytes, "stoker prepare --tokenizer bpe", run_stoker(corpus, "bpe", scratch))


if __name__ == "__main__":
    main()
