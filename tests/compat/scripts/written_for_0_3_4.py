"""A script as a user of torch4keras 0.3.4 writes it."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch4keras.callbacks import Checkpoint, EarlyStopping, Evaluator, Logger, Summary
from torch4keras.model import BaseModel
from torch4keras.snippets import seed_everything

seed_everything(7)
inputs = torch.randn(160, 6)
labels = inputs[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(inputs[:128], labels[:128]), batch_size=8, shuffle=True)


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 3)

    def forward(self, features):
        return self.head(nn.functional.dropout(self.norm(self.hidden(features)).relu(), 0.2, self.training))


class Accuracy(Evaluator):
    def evaluate(self):
        self.model.eval()
        return {"test_acc": (self.model(inputs[128:]).argmax(1) == labels[128:]).float().mean().item()}


def penalised(logits, targets):
    entropy, size = nn.functional.cross_entropy(logits, targets), logits.square().mean()
    return {"loss": entropy + 0.01 * size, "entropy": entropy}


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
model.compile(
    loss=penalised,
    optimizer=optimizer,
    scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9),
    metrics=["acc"],
    grad_accumulation_steps=2,
    progbar_type="keras",
)
callbacks = [
    Summary(),
    Accuracy(monitor="test_acc", save_dir="./ckpt/best/", min_max="max", epoch_or_step="step", interval=5),
    Checkpoint("./ckpt/{epoch}_{test_acc:.5f}", epoch_or_step="epoch", max_save_count=2),
    EarlyStopping(monitor="test_acc", patience=2, min_max="max", epoch_or_step="epoch"),
    Logger("./ckpt/log.txt", interval=100, level="INFO"),
]
history = model.fit(train_loader, steps_per_epoch=5, epochs=30, callbacks=callbacks)
model.save_weights("./ckpt/last.pt")
model.save_to_checkpoint("./ckpt/end")
torch.save({"epoch": history.epoch, "test_acc": history.history["test_acc"]}, "./ckpt/history.pt")
