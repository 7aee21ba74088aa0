"""`stoker embed` with no flags beside sentence-transformers' own trainer, on searching code.

    python benchmarks/embed.py FOLDER
    python benchmarks/embed.py FOLDER --sides stoker 1e-4 --rows 200

FOLDER holds code_search_train.jsonl and code_search_test.jsonl. A side is stoker, or a learning rate for the peer. Each
trains MiniLM in a process of its own, which is timed whole. The peer takes one epoch of all rows in batches of 32, with
MultipleNegativesRankingLoss, at its fastest: with eager attention, and in bf16 where the processor has it.
It never evaluates, while stoker holds rows out and scores them. sentence-transformers scores every saved model on the
test rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def read(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def train_peer(rows_file, learning_rate, folder):
    import torch
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    # With dropout, torch's fused attention is the slower on a CPU.
    model = SentenceTransformer(MODEL, device="cpu", model_kwargs={"attn_implementation": "eager"})
    arguments = SentenceTransformerTrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=learning_rate,
        warmup_steps=0.1,
        bf16=any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")),
        use_cpu=True,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list(read(rows_file))
    SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(str(folder / "best"), create_model_card=False)


def timed(side, rows_file, folder):
    """The wall and CPU seconds of one side's whole process."""
    if side == "stoker":
        command = ["-m", "stoker", "embed", rows_file, "--output-dir", folder, "--device", "cpu"]
    else:
        command = [__file__, rows_file, "--sides", side, "--train-peer-in", folder]
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime


def ndcg(folder, rows):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    queries, documents = ({row[name]: row[name] for row in rows} for name in ("query", "document"))
    right = {query: {row["document"] for row in rows if row["query"] == query} for query in queries}
    evaluator = InformationRetrievalEvaluator(queries, documents, right, write_csv=False)
    return 100 * evaluator(SentenceTransformer(str(folder), device="cpu"))["cosine_ndcg@10"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", nargs="+", default=["stoker", "2e-5", "5e-5", "1e-4"])
    parser.add_argument("--rows", type=int, help="Take only so many rows of each file.")
    parser.add_argument("--train-peer-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train_peer_in:
        train_peer(arguments.folder, float(arguments.sides[0]), arguments.train_peer_in)
        return

    train, test = (read(arguments.folder / f"code_search_{part}.jsonl")[: arguments.rows] for part in ("train", "test"))
    print(f"{machine()}\n\n| Trainer | nDCG@10 | Seconds | CPU seconds |\n|---|---|---|---|")
    for side in arguments.sides:
        with tempfile.TemporaryDirectory() as scratch:
            rows_file = Path(scratch, "pairs.jsonl")
            rows_file.write_text("".join(json.dumps(row) + "\n" for row in train), encoding="utf-8")
            wall, cpu = timed(side, rows_file, Path(scratch, "run"))
            name = "stoker" if side == "stoker" else f"sentence-transformers at {side}"
            print(f"| {name} | {ndcg(Path(scratch, 'run', 'best'), test):.1f} | {wall:.0f} | {cpu:.0f} |", flush=True)


if __name__ == "__main__":
    main()
