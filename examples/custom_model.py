"""Train your own module on sequences of uneven length, with validation and early stopping.

Each update covers four micro-batches with different numbers of labels, and equals the update of one large batch.
Interrupt the script and run it again: it continues from runs/tagger.
"""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from stoker import EarlyStopping, Trainer, seed_everything


class Tagger(nn.Module):
    """Tags each digit with whether it is greater than the one before."""

    def __init__(self):
        super().__init__()
        self.embedding, self.recurrence = nn.Embedding(10, 16), nn.GRU(16, 32, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, digits):
        states, _ = self.recurrence(self.embedding(digits))
        return self.head(states).transpose(1, 2)  # CrossEntropyLoss wants the classes second.


def collate(sequences):
    labels = [(digits.diff(prepend=digits[:1]) > 0).long() for digits in sequences]
    return pad_sequence(sequences, batch_first=True), pad_sequence(labels, batch_first=True, padding_value=-100)


seed_everything(0)
sequences = [torch.randint(10, (length,)) for length in torch.randint(2, 16, (640,)).tolist()]
train = DataLoader(sequences[:512], batch_size=8, shuffle=True, collate_fn=collate)
validation = DataLoader(sequences[512:], batch_size=64, collate_fn=collate)

model = Tagger()
trainer = Trainer(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
trainer.compile(nn.CrossEntropyLoss(), optimizer, metrics=["acc"], grad_accumulation_steps=4)
history = trainer.fit(
    train,
    epochs=3,
    validation_data=validation,
    run_dir="runs/tagger",
    callbacks=[EarlyStopping("val_loss", patience=2)],
)
print(f"Validation accuracy: {history.history['val_acc'][-1]:.3f}")
