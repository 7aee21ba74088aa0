"""A script as a user of torch4keras 0.0.9 writes it."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from torch4keras.callbacks import Checkpoint, EarlyStopping, Evaluator, Logger, Summary
from torch4keras.model import BaseModel
from torch4keras.snippets import ListDataset, seed_everything

seed_everything(7)
inputs = torch.randn(160, 6)
examples = list(zip(inputs, inputs[:, :3].argmax(1), strict=True))
train_loader = DataLoader(ListDataset(data=examples[:128]), batch_size=8, shuffle=True)
test_loader = DataLoader(ListDataset(data=examples[128:]), batch_size=16)


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))

    def forward(self, features):
        return self.layers(features)


class Accuracy(Evaluator):
    def evaluate(self):
        right = sum((model.predict(X).argmax(1) == y).sum().item() for X, y in test_loader)
        return {"test_acc": right / 32}


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.98**step)
model.compile(
    loss=nn.CrossEntropyLoss(),
    optimizer=optimizer,
    scheduler=scheduler,
    clip_grad_norm=0.5,
    metrics=["acc"],
    grad_accumulation_steps=2,
    bar="tqdm",
)
callbacks = [
    Summary(),
    Accuracy(monitor="test_acc", model_path="./ckpt/best.pt"),
    Checkpoint(
        "./ckpt/model_{epoch}_{test_acc:.5f}.pt",
        optimizer_path="./ckpt/optimizer_{epoch}.pt",
        scheduler_path="./ckpt/scheduler_{epoch}.pt",
        steps_params_path="./ckpt/steps_{epoch}.pt",
    ),
    EarlyStopping(monitor="test_acc", patience=2, mode="max", restore_best_weights=True, verbose=1),
    Logger("./ckpt/log.txt", interval=5),
]
history = model.fit(train_loader, steps_per_epoch=5, epochs=30, callbacks=callbacks)
model.save_weights("./ckpt/last.pt")
torch.save({"epoch": history.epoch, "test_acc": history.history["test_acc"]}, "./ckpt/history.pt")
