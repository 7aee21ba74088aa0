"""What `stoker embed` does, as a plain loop to read: each query must pick its document from those of the batch.

python examples/plain_loops/embed.py faq.csv
"""

import csv
import random
import sys
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

BATCH_SIZE = 32
SCALE = 20


def embed(model, tokenizer, texts):
    batch = tokenizer(list(texts), padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = model(**batch).last_hidden_state
    return F.normalize((states * batch["attention_mask"][..., None]).sum(1))  # The direction of the tokens' mean.


def train(path, name="sentence-transformers/all-MiniLM-L6-v2", steps=100, learning_rate=1e-4):
    random.seed(0)
    with Path(path).open(encoding="utf-8", newline="") as file:
        pairs = sorted({(row["question"], row["answer"]) for row in csv.DictReader(file)})
    known = set(pairs)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name).eval()  # Without dropout.
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=steps)

    losses = []
    for _ in range(steps):
        queries, documents = zip(*random.sample(pairs, min(BATCH_SIZE, len(pairs))), strict=True)
        logits = SCALE * embed(model, tokenizer, queries) @ embed(model, tokenizer, documents).T
        # Another row's document that answers this query too is no negative.
        answers = torch.tensor([[(query, document) in known for document in documents] for query in queries])
        logits = logits.masked_fill(answers.fill_diagonal_(False), -torch.inf)
        loss = F.cross_entropy(logits, torch.arange(len(queries)))
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"Last loss: {train(sys.argv[1])[-1]:.3f}")
