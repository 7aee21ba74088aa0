"""Run under torchrun. Each rank scores differently; rank 0's scores must decide for both."""

import json
import os
from pathlib import Path

import torch
from torch import nn

from stoker import EarlyStopping, Evaluator, Logger, ReduceLROnPlateau, Trainer

rank = int(os.environ["RANK"])


class Disagreeing(Evaluator):
    def evaluate(self):
        return self.trainer.epoch if rank else [1, 5, 2, 2, 2, 2][self.trainer.epoch]


class OnRankZeroOnly(Evaluator):
    def evaluate(self):
        return {"extra": 1}


torch.manual_seed(0)
model = nn.Linear(2, 1)
trainer = Trainer(model)
trainer.compile(nn.MSELoss(), torch.optim.SGD(model.parameters(), lr=0.1))
callbacks = [
    Disagreeing(model_path="best.pt"),
    OnRankZeroOnly("extra", run_callback=rank == 0),
    ReduceLROnPlateau("perf", factor=0.5, patience=1),
    EarlyStopping("perf", patience=2, restore_best_weights=True),
    Logger("log.txt"),
]
batches = list(zip(torch.randn(4, 3, 2), torch.randn(4, 3, 1), strict=True))
history = trainer.fit(batches, epochs=6, callbacks=callbacks)
Path(f"rank{rank}.json").write_text(json.dumps({"lr": history.history["lr"], "weight": model.weight.tolist()}))
