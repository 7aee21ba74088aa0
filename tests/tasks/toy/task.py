import numpy as np
import torch
from torch import nn

from stoker.data.loader import SeekableLoader
from stoker.engine.batches import fingerprint
from stoker.runner.task import Example, Job


class Points:
    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x)

    def fetch(self, draw):
        return self.x[draw.indices], self.y[draw.indices]


def build(settings, workspace):
    settings = settings.suggest(scale=2.0, learning_rate=0.1)
    table = torch.from_numpy(np.loadtxt(settings.points, dtype=np.float32))
    points = Points(table[:, :1], table[:, 1:] * settings.scale + settings.shift)
    return Job(
        settings=settings,
        build_model=lambda: nn.Linear(1, 1),
        describe_model=lambda model, folder: (folder / "config.json").write_text("{}"),
        loader=SeekableLoader(points, settings.batch_size, shuffle=True),
        fingerprints={"train": fingerprint(table)},
        show=lambda draw: [Example(str(table[index].tolist()), f"line {index + 1}") for index in draw.indices],
        description=f"{len(points)} points",
        announced=("scale",),
        loss=nn.MSELoss(),
        validation_examples=len(points) // 10,
        unit="points",
        evaluate=lambda trainer: trainer.evaluate(SeekableLoader(points, 16)),
    )
