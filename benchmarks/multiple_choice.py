"""Multiple-choice scores and their time, beside lm-evaluation-harness on the same prompts.

    pip install lm-eval accelerate
    python benchmarks/multiple_choice.py arc_easy.jsonl --questions 400

Both run in this process, in fp32 on the CPU and in turns. Loading the model is not timed.
"""

import argparse
import time

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from stoker.data.readers import ReadOptions
from stoker.data.tokenizer import Tokenizer
from stoker.models.language import load_language_model
from stoker.runtime.hub import local_folder
from stoker.tasks.text.multiple_choice import choice_results, choice_scores, read_questions


def harness_scores(model, questions):
    rows = [{"query": q.query, "choices": list(q.choices), "gold": q.gold} for q in questions]
    task = {
        "task": "questions",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    tasks = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=tasks, bootstrap_iters=0, log_samples=False)
    return {name: 100 * found["results"]["questions"][f"{name},none"] for name in ("acc", "acc_norm")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--questions", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=16, help="the harness's")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    questions = read_questions([options.file], ReadOptions())[: options.questions]
    folder = local_folder(options.model)
    ours = load_language_model(folder)
    tokenizer = Tokenizer.load(folder)
    theirs = HFLM(str(folder), device="cpu", dtype="float32", batch_size=options.batch_size)
    contenders = {
        "stoker": lambda: choice_scores(choice_results(ours, tokenizer, questions)),
        "lm-evaluation-harness": lambda: harness_scores(theirs, questions),
    }
    for _ in range(options.rounds):
        for name, score in contenders.items():
            start = time.perf_counter()
            scores = score()
            seconds = time.perf_counter() - start
            print(f"{name:<22} acc {scores['acc']:.2f}  acc_norm {scores['acc_norm']:.2f}  {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
