"""What `stoker finetune --reward` does, as a plain loop to read: GRPO of a LoRA adapter.

Unlike stoker, it does not count an answer that is cut off as the worst of its group.

python examples/plain_loops/rewards.py support.csv    # With a column question. Short answers are rewarded.
"""

import csv
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS_PER_UPDATE, GROUP, KL_BETA = 4, 8, 0.02
SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": 16, "num_return_sequences": GROUP}


def log_probs(model, ids, prompt_length):
    logits = model(input_ids=ids[:, :-1]).logits[:, prompt_length - 1 :]
    return logits.log_softmax(-1).gather(-1, ids[:, prompt_length:, None])[..., 0]


def train(path, name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=10, reward=lambda text: -len(text), lr=1.5e-3):
    torch.manual_seed(0)
    order = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    with Path(path).open(encoding="utf-8", newline="") as file:
        questions = [[{"role": "user", "content": row["question"]}] for row in csv.DictReader(file)]
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=lr)

    mean_rewards = []
    for _ in range(steps):
        groups, seen = [], []
        for question in order.sample(questions, PROMPTS_PER_UPDATE):
            prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
            length = prompt["input_ids"].shape[1]
            ids = model.generate(**prompt, **SAMPLING, eos_token_id=tokenizer.eos_token_id)
            is_end = ids[:, length:] == tokenizer.eos_token_id
            is_answer = is_end.cumsum(1) == is_end  # Up to the first end token, and with it.
            texts = tokenizer.batch_decode(ids[:, length:], skip_special_tokens=True)
            rewards = torch.tensor([float(reward(text)) for text in texts])
            seen += rewards.tolist()
            if rewards.min() < rewards.max():  # A group that ties teaches nothing.
                groups.append((ids, length, is_answer, rewards - rewards.mean()))
        mean_rewards.append(sum(seen) / len(seen))
        if not groups:
            continue

        spread = torch.cat([leads for *_, leads in groups]).square().mean().sqrt()
        tokens = sum(is_answer.sum() for _, _, is_answer, _ in groups)
        for ids, length, is_answer, leads in groups:
            with torch.no_grad(), model.disable_adapter():
                reference = log_probs(model, ids, length)
            own = log_probs(model, ids, length)
            losses = -(leads / spread)[:, None] * own + KL_BETA * (own - reference).square() / 2
            (losses[is_answer].sum() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return mean_rewards


if __name__ == "__main__":
    print("Mean rewards:", *(f"{reward:.1f}" for reward in train(sys.argv[1])))
