"""Train a Hugging Face model as it is: dict batches go in as keywords, and its own loss is used.

The model here is tiny and new, so nothing is downloaded. `AutoModelForCausalLM.from_pretrained(...)` fits in its place.
"""

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from stoker import Trainer, get_scheduler, seed_everything

STEPS = 80

seed_everything(0)
shape = {"vocab_size": 128, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
model = AutoModelForCausalLM.from_config(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
ids = torch.tensor([list(b"keep the fire burning")] * 4)
batches = [{"input_ids": ids, "labels": ids}]

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
trainer = Trainer(model)
trainer.compile(optimizer=optimizer, scheduler=get_scheduler("warmupcosine", optimizer, 5, STEPS), clip_grad_norm=1.0)
trainer.fit(batches, steps_per_epoch=STEPS)

model.eval().save_pretrained("runs/tiny-gpt2")
print(bytes(model.generate(ids[:1, :4], max_new_tokens=17, pad_token_id=0)[0].tolist()).decode())
