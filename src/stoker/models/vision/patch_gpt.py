"""GPT-2's blocks over the patches of an image."""

import torch
from torch import Tensor, nn

from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.layers import INIT_STD
from stoker.models.gpt.model import Block


class PatchGPT(nn.Module):
    """Every patch sees every other, and the head scores their mean. `config.block_size` is the number of patches."""

    def __init__(self, config: GPTConfig, patch_size: int, classes: int) -> None:
        super().__init__()
        self.config, self.patch_size = config, patch_size
        self.positions = nn.Parameter(INIT_STD * torch.randn(config.block_size, config.n_embd))
        self.patch_embedding = nn.Conv2d(3, config.n_embd, patch_size, stride=patch_size)
        self.h = nn.ModuleList(Block(config, causal=False) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.norm_eps)
        self.head = nn.Linear(config.n_embd, classes)
        for layer in (self.patch_embedding, self.head):
            nn.init.normal_(layer.weight, std=INIT_STD)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.patch_embedding(pixel_values).flatten(2).mT + self.positions
        for block in self.h:
            x = block(x)
        return self.head(self.ln_f(x).mean(1))
