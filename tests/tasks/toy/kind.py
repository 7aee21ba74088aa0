import json

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from stoker.model_kind import Evaluation, ModelKind


def read_points(path):
    return torch.from_numpy(np.loadtxt(path, dtype=np.float32, ndmin=2))


class LineKind(ModelKind):
    noun = "a line"

    @classmethod
    def claims(cls, folder, settings):
        config = folder / "config.json"  # An adapter has none.
        return config.exists() and json.loads(config.read_text()).get("model_type") == "line"

    def load(self):
        line = nn.Linear(1, 1)
        line.load_state_dict(load_file(self.folder / "model.safetensors"))
        return line.eval().requires_grad_(False)

    def predict(self):
        line = self.load()
        for x in read_points(self.settings.inputs[0])[:, :1]:
            yield {"x": x.item(), "prediction": line(x).item()}

    def evaluate(self):
        points = read_points(self.settings.data[0])
        return Evaluation(self.trainer(self.load(), nn.MSELoss()).evaluate([(points[:, :1], points[:, 1:])]))

    def probe(self):
        return self.load()(torch.arange(4.0)[:, None])


KINDS = (LineKind,)
