"""`stoker classify` on a table of texts, beside what a user would otherwise run.

    python benchmarks/classify_text.py FOLDER --sides frozen sklearn tfidf stoker trainer setfit
    python benchmarks/classify_text.py FOLDER --per-class 10 --sides stoker setfit
    python benchmarks/classify_text.py FOLDER --data stsb --sides stoker tfidf cosine
    python benchmarks/classify_text.py FOLDER --sides million

FOLDER holds the tables. Each side is a process of its own, timed whole, that trains on the training rows and then
answers the test rows. All encoders are MiniLM, in bf16 where the processor has it. The peers train with eager
attention, which with dropout is the faster on a CPU.

    stoker   No flags. It holds rows out, calibrates, and saves a model, which no other side does
    frozen   stoker with --freeze-backbone
    trainer  transformers' Trainer: batches of 32 grouped by length, fused AdamW at 2e-4, 10% warm-up, 5 epochs
    setfit   SetFit with its own defaults, for 1,000 steps of 16 pairs
    sklearn  sentence-transformers' embeddings under scikit-learn's logistic regression
    tfidf    Words and character n-grams under a linear SVM. For pairs, the cosine of their vectors
    cosine   For pairs, the cosine of the untuned encoder's embeddings
    million  The peak memory of `stoker predict` on 100,000 and 1,000,000 rows, with a one-layer encoder of width 32
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

from common import machine

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = {"banking77": "category", "emotion": "label", "banking_multilabel": "intents", "stsb": "score"}


def read(options):
    """The training and the test rows. Of the one table with several labels, every fourth row is for the test."""
    if options.data == "banking_multilabel":
        rows = [json.loads(line) for line in (options.folder / f"{options.data}.jsonl").read_bytes().splitlines()]
        train, test = [row for number, row in enumerate(rows) if number % 4], rows[::4]
    else:
        texts = ((options.folder / f"{options.data}_{split}.csv").read_text("utf-8") for split in ("train", "test"))
        train, test = (list(csv.DictReader(text.splitlines(keepends=True))) for text in texts)
    random.Random(options.seed).shuffle(train)
    if options.per_class:
        seen = Counter()
        labels = (row[LABELS[options.data]] for row in train)
        train = [row for row, label in zip(train, labels, strict=True) if add(seen, label) <= options.per_class]
    return train, test[:: options.test_every]


def add(counts, key):
    counts[key] += 1
    return counts[key]


def column(rows, name):
    return [row[name] for row in rows]


def has_bf16():
    import torch

    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def sentence_encoder():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": "bfloat16" if has_bf16() else "float32"})


def stoker_side(train, test, label, options, **flags):
    import stoker

    result = stoker.classify(train, output_dir="run", model=MODEL, device="cpu", seed=options.seed, **flags)
    answers = column(stoker.predict(result.best, test, device="cpu", precision="auto"), "prediction")
    return [list(filter(None, each.split(";"))) for each in answers] if label == "intents" else answers


def frozen_side(train, test, label, options):
    return stoker_side(train, test, label, options, freeze_backbone=True)


def trainer_side(train, test, label, options):
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

    classes = sorted(set(column(train, label)))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def encoded(rows):
        labels = [classes.index(row[label]) for row in rows]
        return Dataset.from_dict({**tokenizer(column(rows, "text"), truncation=True), "labels": labels})

    arguments = TrainingArguments(
        "run",
        num_train_epochs=options.trainer_epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=128,
        learning_rate=2e-4,
        warmup_steps=0.1,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        bf16=has_bf16(),
        use_cpu=True,
        seed=options.seed,
        save_strategy="no",
        report_to="none",
    )
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=len(classes), attn_implementation="eager"
    )
    trainer = Trainer(model, arguments, train_dataset=encoded(train), processing_class=tokenizer)
    trainer.train()
    trainer.args.train_sampling_strategy = "sequential"  # Grouping would reorder the predictions.
    return [classes[number] for number in trainer.predict(encoded(test)).predictions.argmax(1)]


def setfit_side(train, test, label, options):
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MODEL, device="cpu")
    model.model_body[0].auto_model.set_attn_implementation("eager")
    arguments = TrainingArguments(
        "run", max_steps=options.setfit_steps, seed=options.seed, save_strategy="no", report_to="none"
    )
    rows = Dataset.from_dict({"text": column(train, "text"), "label": column(train, label)})
    trainer = Trainer(model, arguments, train_dataset=rows)
    # SetFit's own switch for mixed precision gives fp16, which is for GPUs.
    forward = model.model_body[0].forward
    model.model_body[0].forward = torch.autocast("cpu", enabled=has_bf16())(forward)
    trainer.train()
    return list(model.predict(column(test, "text")))


def sklearn_side(train, test, label, options):
    from sklearn.linear_model import LogisticRegression

    model = sentence_encoder()
    known, new = (10 * model.encode(column(rows, "text"), batch_size=128) for rows in (train, test))
    return LogisticRegression(max_iter=1000).fit(known, column(train, label)).predict(new).tolist()


def cosine_side(train, test, label, options):
    model = sentence_encoder()
    return model.similarity_pairwise(*(model.encode(column(test, f"sentence{side}")) for side in (1, 2))).tolist()


def tfidf_side(train, test, label, options):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.pipeline import make_union
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    vectors = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    )
    if label == "score":
        vectors.fit(column(train, "sentence1") + column(train, "sentence2"))
        first, second = (vectors.transform(column(test, f"sentence{side}")) for side in (1, 2))
        return first.multiply(second).sum(1).A1.tolist()
    known, new = vectors.fit_transform(column(train, "text")), vectors.transform(column(test, "text"))
    if label == "intents":
        flags = MultiLabelBinarizer()
        model = OneVsRestClassifier(LinearSVC()).fit(known, flags.fit_transform(column(train, label)))
        return flags.inverse_transform(model.predict(new))
    return LinearSVC().fit(known, column(train, label)).predict(new).tolist()


SIDES = {
    "frozen": frozen_side,
    "sklearn": sklearn_side,
    "tfidf": tfidf_side,
    "stoker": stoker_side,
    "trainer": trainer_side,
    "setfit": setfit_side,
    "cosine": cosine_side,
}


def score(answers, labels):
    from scipy import stats
    from sklearn.metrics import accuracy_score, f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    if isinstance(answers[0], float):
        numbers = list(map(float, labels))
        return f"Pearson {stats.pearsonr(answers, numbers)[0]:.3f}, Spearman {stats.spearmanr(answers, numbers)[0]:.3f}"
    if isinstance(labels[0], list):
        flags = MultiLabelBinarizer().fit(labels + answers)
        both = flags.transform(labels), flags.transform(answers)
        return f"micro F1 {f1_score(*both, average='micro'):.1%}, macro F1 {f1_score(*both, average='macro'):.1%}"
    return f"accuracy {accuracy_score(labels, answers):.1%}"


def timed(command, folder):
    """Wall seconds, CPU seconds and the peak memory in MB."""
    start = time.perf_counter()
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], cwd=folder, stdout=subprocess.DEVNULL, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log.txt").read_text())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def million(train, options, folder):
    """A child's peak counts its parent's memory, so this process makes the model in another."""
    timed([Path(__file__).resolve(), options.folder.resolve(), "--child", "tiny"], folder)
    for count in (options.rows // 10, options.rows):
        with (folder / "new.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(("id", "text"))
            csv.writer(file).writerows(enumerate(islice(cycle(column(train, "text")), count)))
        wall, cpu, memory = timed(["-m", "stoker", "predict", "run", "new.csv"], folder)
        print(f"predict, {count:>9,} rows  {wall:6.1f} s  {cpu:6.1f} CPU s  {memory:,.0f} MB", flush=True)


def train_tiny(train):
    from transformers import AutoTokenizer, BertConfig, BertModel

    import stoker

    config = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    BertModel(config).save_pretrained("tiny")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained("tiny")
    stoker.classify(train[:1000], model="tiny", freeze_backbone=True, output_dir="run")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", choices=LABELS, default="banking77")
    parser.add_argument("--sides", nargs="+", choices=[*SIDES, "million"], default=["frozen", "sklearn", "tfidf"])
    parser.add_argument("--per-class", type=int, help="Train on so many rows of each class.")
    parser.add_argument("--test-every", type=int, default=1, help="Score only one test row in so many.")
    parser.add_argument("--trainer-epochs", type=float, default=5)
    parser.add_argument("--setfit-steps", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1_000_000, help="For the side million.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    train, test = read(options)
    label = LABELS[options.data]
    if options.child == "tiny":
        train_tiny(train)
        return
    if options.child:
        Path("answers.json").write_text(json.dumps(SIDES[options.child](train, test, label, options)))
        return

    print(f"{machine()}\n{options.data}: {len(train):,} training and {len(test):,} test rows")
    shared = [name for name in vars(options) if name not in ("folder", "sides", "child") and vars(options)[name]]
    flags = [part for name in shared for part in (f"--{name.replace('_', '-')}", vars(options)[name])]
    for side in options.sides:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if side == "million":
                million(train, options, folder)
                continue
            wall, cpu, _ = timed([Path(__file__).resolve(), options.folder.resolve(), *flags, "--child", side], folder)
            answers = json.loads((folder / "answers.json").read_bytes())
        print(f"{side:<8} {wall:6.1f} s  {cpu:6.1f} CPU s  {score(answers, column(test, label))}", flush=True)


if __name__ == "__main__":
    main()
