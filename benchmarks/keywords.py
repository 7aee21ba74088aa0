"""Examples per second of `stoker keywords` against transformers' Trainer, on the same rows and model.

    python benchmarks/keywords.py commongen_train.jsonl

Each contender trains an epoch on the same sample of rows, in a process of its own, with the same prompt format, batch
size and clipping. The clock runs from the first update to the last, so loading and saving count for neither.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import machine, spread

# The Trainer's work exactly: every weight is trained, with the model's dropout, on the keywords as given.
SAME_WORK = ["--no-freeze-embeddings", "--extra-keywords", "0", "--dropout", "0.1"]
CONTENDERS = {
    "trainer-bf16": "transformers' Trainer, bf16",
    "trainer-fp32": "transformers' Trainer, fp32",
    "stoker-same": "stoker, the same work",
    "stoker": "stoker, its defaults",
}


def time_stoker(rows_file, arguments, flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stoker", "keywords", rows_file, "--pretrained-model", arguments.model]
        sizes = ["--batch-size", str(arguments.batch_size), "--epochs", "1", "--val-fraction", "0"]
        run([*command, *sizes, "--logging-steps", "1", "--output-dir", folder, *flags])
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["time"]


def time_trainer(rows_file, arguments, precision):
    sizes = ["--model", arguments.model, "--batch-size", str(arguments.batch_size)]
    return float(run([sys.executable, __file__, rows_file, *sizes, "--be-trainer", precision]).splitlines()[-1])


def run(command):
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.stderr)
    return finished.stdout


def be_trainer(arguments):
    """Fine-tune as transformers' guides do, with each batch padded to its own longest row. Print the seconds taken."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    examples = []
    for row in map(json.loads, arguments.data.read_text(encoding="utf-8").splitlines()):
        prompt = [end, *tokenizer.encode(f" {', '.join(row['keywords'])} =", add_special_tokens=False)]
        passage = [*tokenizer.encode(" " + row["text"], add_special_tokens=False), end]
        examples.append({"input_ids": prompt + passage, "labels": [-100] * len(prompt) + passage})

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.start

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=arguments.batch_size,
            num_train_epochs=1,
            bf16=arguments.be_trainer == "bf16",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        transformers.Trainer(
            transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
            settings,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=examples,
            callbacks=[clock := Clock()],
        ).train()
    print(clock.seconds)


def seconds_of(contender, rows_file, arguments):
    if contender.startswith("trainer-"):
        return time_trainer(rows_file, arguments, contender.removeprefix("trainer-"))
    return time_stoker(rows_file, arguments, SAME_WORK if contender == "stoker-same" else [])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="JSONL with a list of keywords and a text in each row")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--be-trainer", choices=["bf16", "fp32"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.be_trainer:
        be_trainer(arguments)
        return

    count = arguments.steps * arguments.batch_size
    rows = random.Random(0).sample(arguments.data.read_text(encoding="utf-8").splitlines(), count)
    print(f"{machine()}\n{arguments.model}, {arguments.steps} updates of {arguments.batch_size} rows")
    rates = {contender: [] for contender in arguments.only}
    with tempfile.TemporaryDirectory() as folder:
        rows_file = Path(folder, "rows.jsonl")
        rows_file.write_text("\n".join(rows), encoding="utf-8")
        for _ in range(arguments.repeats):
            for contender, found in rates.items():
                found.append(count / seconds_of(contender, str(rows_file), arguments))
    for contender, found in rates.items():
        ratios = [
            f"{sum(found) / sum(rates[peer]):.2f} times the Trainer in {peer[-4:]}"
            for peer in rates
            if peer.startswith("trainer-") and contender.startswith("stoker")
        ]
        print(f"{CONTENDERS[contender]:<30}{spread(found, 1)} examples/s  {', '.join(ratios)}")


if __name__ == "__main__":
    main()
