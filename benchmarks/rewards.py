"""Seconds a step, and the reward after equal steps, of `stoker finetune --reward` beside TRL's GRPOTrainer.

    python benchmarks/rewards.py FOLDER --side stoker
    python benchmarks/rewards.py FOLDER --side trl

FOLDER holds commongen_train.jsonl and commongen_dev.jsonl. The task and its reward are those of examples/rewards. Both
sides get stoker's defaults on a CPU: the model, LoRA, prompts a step, group, longest answer, optimizer, schedule and
KL weight. TRL runs at its fastest: in bf16 where the processor has it, without gradient checkpointing, padded no
further than it must be, and with stoker's settings of the allocator. A step's time is the mean over all but the
first; loading and scoring count for nobody.
Both adapters are scored by the same code, on greedy answers to the development sets of three words. A set is
used in full if each word is there in some inflection.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch
from common import machine

import stoker
from stoker.generation.keywords.matching import missing_keywords
from stoker.runtime.device import has_native_bf16
from stoker.runtime.memory import keep_freed_memory
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.finetune.model import CPU_MODEL
from stoker.tasks.finetune.reward_task import LEARNING_RATE, ON_CPU

EXAMPLE = Path(__file__).parents[1] / "examples" / "rewards"
CHECKS = runpy.run_path(str(EXAMPLE / "checks.py"))
DEFAULTS = FinetuneSettings()


def now():
    return time.perf_counter(), time.process_time()


def with_stoker(rows, folder, arguments):
    """The adapter's folder, and the clocks at the end of each step."""
    marks = []

    class Mark(stoker.Callback):
        def on_step_end(self, step, logs):
            marks.append(now())

    flags = {"model": arguments.model, "max_steps": arguments.steps, "seed": arguments.seed, "device": "cpu"}
    reward = CHECKS["uses_the_words"]
    return stoker.finetune(
        rows, reward=reward, output_dir=folder, val_fraction=0, callbacks=[Mark()], **flags
    ).final, marks


def with_trl(rows, folder, arguments):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks = []

    class Mark(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            marks.append(now())

    def reward(completions, **columns):
        return CHECKS["uses_the_words"]([turns[0]["content"] for turns in completions], **columns)

    keep_freed_memory()  # As stoker does. TRL's large temporaries otherwise spend much of their time in page faults.
    in_bf16 = has_native_bf16(torch.device("cpu"))
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=in_bf16,
        model_init_kwargs={"dtype": torch.bfloat16 if in_bf16 else torch.float32},
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        max_steps=arguments.steps,
        per_device_train_batch_size=ON_CPU["global_batch_size"] * DEFAULTS.num_generations,
        num_generations=DEFAULTS.num_generations,
        max_completion_length=ON_CPU["max_new_tokens"],
        temperature=DEFAULTS.temperature,
        beta=DEFAULTS.kl_beta,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="linear",
        warmup_steps=arguments.steps // 20,
        seed=arguments.seed,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    turns = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=DEFAULTS.lora_rank, lora_alpha=DEFAULTS.lora_alpha, target_modules="all-linear"
    )
    trainer = GRPOTrainer(
        arguments.model, reward, config, Dataset.from_list(turns), peft_config=lora, callbacks=[Mark()]
    )
    trainer.train()
    trainer.save_model(folder)
    return folder, marks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", choices=["stoker", "trl"], required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--scored", type=int, default=500, help="At most this many development sets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=CPU_MODEL)
    arguments = parser.parse_args()
    rows_of = runpy.run_path(str(EXAMPLE / "prompts.py"))["words"]
    held_out = rows_of(arguments.folder / "commongen_dev.jsonl")[: arguments.scored]

    with tempfile.TemporaryDirectory() as folder:
        train = with_stoker if arguments.side == "stoker" else with_trl
        adapter, marks = train(rows_of(arguments.folder / "commongen_train.jsonl"), folder, arguments)
        prompts = [row["prompt"] for row in held_out]
        answers = stoker.generate(adapter, prompts, chat=True, max_new_tokens=ON_CPU["max_new_tokens"], device="cpu")
    keywords = [row["keywords"] for row in held_out]
    reward = fmean(CHECKS["uses_the_words"](answers, keywords))
    in_full = fmean(not missing_keywords(*pair) for pair in zip(keywords, answers, strict=True))
    wall, cpu = ((last - first) / (len(marks) - 1) for first, last in zip(marks[0], marks[-1], strict=True))
    print(machine())
    print(f"{arguments.side}: {wall:.2f} s a step ({cpu:.2f} s of CPU), over {arguments.steps} steps")
    print(f"Reward {reward:.3f} on {len(held_out)} development sets, of which {in_full:.1%} are used in full")
    for answer in answers[:: max(len(answers) // 5, 1)]:
        print(f"  {answer!r}")


if __name__ == "__main__":
    main()
