"""BERT with a PEFT adapter. Checkpoints hold only the adapter, and `PeftModel.from_pretrained` loads final/.

The model here is tiny and new, so nothing is downloaded. `from_pretrained("google-bert/bert-base-uncased")` fits in
its place.
"""

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification

from stoker import Trainer, seed_everything


def base_model():
    seed_everything(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=2000, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **shape)
    return BertForSequenceClassification(config)


def build():
    model = get_peft_model(base_model(), LoraConfig(task_type="SEQ_CLS", r=4))
    rows = [{"input_ids": ids, "labels": ids[1] % 2} for ids in torch.randint(1, 5, (64, 6))]
    return model, rows


def train(callbacks=None):
    model, rows = build()
    trainer = Trainer(model)
    trainer.compile(optimizer=torch.optim.SGD(model.parameters(), lr=0.5), metrics=["acc"], grad_accumulation_steps=4)
    trainer.fit(DataLoader(rows, 4, shuffle=True), epochs=3, callbacks=callbacks, run_dir="runs/bert")
    return trainer


if __name__ == "__main__":
    train()
