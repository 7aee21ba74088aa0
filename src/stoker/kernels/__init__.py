"""The fast paths of the GPT. Each computes what a line or two of plain PyTorch would, and is tested against them."""
