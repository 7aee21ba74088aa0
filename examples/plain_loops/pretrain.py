"""What `stoker pretrain` does, as a plain loop to read: predict each next token in windows of a text.

python examples/plain_loops/pretrain.py book.txt
"""

import sys
from pathlib import Path

import torch
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

BLOCK_SIZE = 64
BATCH_SIZE = 16


def train(path, steps=200):
    torch.manual_seed(0)
    tokens = torch.tensor(list(Path(path).read_bytes()))  # stoker learns a tokenizer; bytes will do here.
    windows = tokens.unfold(0, BLOCK_SIZE + 1, BLOCK_SIZE)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, **shape))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    losses = []
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH_SIZE,))]
        logits = model(input_ids=batch[:, :-1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"Last loss: {train(sys.argv[1])[-1]:.3f}")
