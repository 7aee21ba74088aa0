import json

from torch import nn

from stoker.data.loader import SeekableLoader
from stoker.engine.batches import fingerprint
from stoker.runner.task import Example, Task
from toy.kind import read_points


class Points:
    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x)

    def fetch(self, batch):
        return self.x[batch.indices], self.y[batch.indices]


class ToyTask(Task):
    loss = nn.MSELoss()
    unit = "points"
    announced = ("scale",)

    def __init__(self, settings, workspace):
        self.settings = settings = settings.suggest(scale=2.0, learning_rate=0.1)
        self.table = read_points(settings.points)
        self.points = Points(self.table[:, :1], self.table[:, 1:] * settings.scale + settings.shift)
        self.loader = SeekableLoader(self.points, settings.batch_size, shuffle=True)
        self.fingerprints = {"train": fingerprint(self.table)}
        self.description = f"{len(self.points)} points"
        self.validation_size = len(self.points) // 10

    def build_model(self):
        return nn.Linear(1, 1)

    def save_config(self, model, folder):
        (folder / "config.json").write_text(json.dumps({"model_type": "line"}))

    def show(self, batch):
        return [Example(str(self.table[index].tolist()), f"line {index + 1}") for index in batch.indices]

    def evaluate(self, trainer):
        return trainer.evaluate(SeekableLoader(self.points, 16))
