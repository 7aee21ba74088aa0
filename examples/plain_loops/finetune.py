"""What `stoker finetune` does, as a plain loop to read: SFT of a LoRA adapter, with only the answers as targets.

`stoker keywords` is the same with keywords for the question, and every weight trained.

python examples/plain_loops/finetune.py support.csv    # With the columns question and answer.
"""

import csv
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS_PER_UPDATE = 8


def tokenized(tokenizer, row):
    """The tokens of a row, and how many of them are its prompt."""
    question = [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(row["answer"], add_special_tokens=False)
    return torch.tensor([*prompt, *answer, tokenizer.eos_token_id]), len(prompt)


def train(path, name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=30):
    torch.manual_seed(0)
    order = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = [tokenized(tokenizer, row) for row in csv.DictReader(file)]
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)

    losses = []
    for _ in range(steps):
        batch = order.sample(rows, ROWS_PER_UPDATE)
        # Gradient accumulation is exact if each row's sum is divided by the targets of the whole update.
        targets = sum(len(ids) - prompt_length for ids, prompt_length in batch)
        losses.append(0.0)
        for ids, prompt_length in batch:
            logits = model(input_ids=ids[None, :-1]).logits[0, prompt_length - 1 :]
            loss = F.cross_entropy(logits, ids[prompt_length:], reduction="sum") / targets
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    print(f"Last loss: {train(sys.argv[1])[-1]:.3f}")
