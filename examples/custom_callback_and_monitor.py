"""Add behaviour with a callback, and a measurement with a monitor. The figures go to runs/line/metrics.jsonl."""

import torch
from torch import nn

from stoker import BaseMonitor, Callback, Monitors, StepTimeMonitor, Trainer, seed_everything


class StopWhenGood(Callback):
    """Stops once the loss has been under `target` for `updates` updates in a row."""

    def __init__(self, target, updates):
        super().__init__()
        self.target, self.updates, self.streak = target, updates, 0

    def on_batch_end(self, global_step, local_step, logs):
        self.streak = self.streak + 1 if logs["loss"] < self.target else 0
        if self.streak == self.updates:
            self.trainer.stop_training = True

    # With these two methods, the streak is part of every checkpoint.
    def state_dict(self):
        return {"streak": self.streak}

    def load_state_dict(self, state):
        self.streak = state["streak"]


class LargestInput(BaseMonitor):
    def measure(self):
        inputs, _ = self.item["batch"]
        return {"Largest Input": inputs.abs().max()}


seed_everything(0)
batches = [(x, 3 * x - 1) for x in torch.randn(200, 16, 1)]
line = nn.Linear(1, 1)

trainer = Trainer(line)
trainer.compile(nn.MSELoss(), torch.optim.SGD(line.parameters(), lr=0.1))
callbacks = [StopWhenGood(target=1e-5, updates=5), Monitors([StepTimeMonitor(), LargestInput()])]
trainer.fit(batches, callbacks=callbacks, run_dir="runs/line")
print(f"y = {line.weight.item():.2f} x {line.bias.item():+.2f} after {trainer.steps_done} updates")
