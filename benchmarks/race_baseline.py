"""The baseline of the race: a plain fp32 PyTorch loop at nanoGPT's published CPU settings.

Characters as tokens, 4 layers of width 128, 12 windows of 64 per update, 2,000 AdamW updates.
Prints the loss over the whole validation text. Usage: race_baseline.py TRAIN.txt VAL.txt
Standard error gets the clock time and the mean training loss of every twenty updates, for the plot.
"""

import math
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
UPDATES, WARMUP, PEAK_LR, FLOOR_LR = 2000, 100, 1e-3, 1e-4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend_in = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.attend_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mix_in = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.GELU())
        self.mix_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend_in(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.attend_out(attended.transpose(1, 2).flatten(2))
        return x + self.mix_out(self.mix_in(x))


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * LAYERS) if "_out" in name else 1))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.layers(self.tokens(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), windows[:, 1:].flatten())


def learning_rate(update: int) -> float:
    if update < WARMUP:
        return PEAK_LR * (update + 1) / WARMUP
    progress = (update - WARMUP) / (UPDATES - WARMUP)
    return FLOOR_LR + (PEAK_LR - FLOOR_LR) * (1 + math.cos(math.pi * progress)) / 2


def main() -> None:
    torch.manual_seed(0)
    texts = [Path(path).read_text(encoding="utf-8") for path in sys.argv[1:3]]
    ids = {char: index for index, char in enumerate(sorted(set("".join(texts))))}
    train, val = (torch.tensor([ids[char] for char in text]) for text in texts)
    model = Model(len(ids))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() != 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = train.unfold(0, CONTEXT + 1, 1)
    recent = []
    for update in range(UPDATES):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(update)
        loss = model(windows[torch.randint(len(windows), (BATCH,))])
        loss.backward()
        recent.append(loss.item())
        if len(recent) == 20:
            print("curve", time.time(), sum(recent) / len(recent), file=sys.stderr)
            recent.clear()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    windows = val.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        print(sum(model(part).item() * len(part) for part in windows.split(64)) / len(windows))


if __name__ == "__main__":
    main()
