"""A frozen model as two parts: features that need computing only once, and the layer that learns from them."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stoker.models.vision.classifier import Classifier, class_scores
from stoker.runtime.modes import evaluating
from stoker.runtime.randomness import forked_random


@dataclass(frozen=True)
class FrozenModel:
    """A model in which only `head` learns, and whose output is that layer's."""

    model: nn.Module
    head: nn.Linear

    @classmethod
    def of(cls, model: nn.Module, pixels: Tensor) -> "FrozenModel | None":
        """None unless training on features would equal training on images, as tried on these."""
        learning = [
            layer for layer in model.modules() if any(weight.requires_grad for weight in layer.parameters(False))
        ]
        if len(learning) != 1 or not isinstance(learning[0], nn.Linear):
            return None
        frozen = cls(model, learning[0])
        with torch.no_grad(), forked_random():
            expected = frozen.head(frozen.features(pixels))
            in_training = class_scores(model.train()(pixels))
        return frozen if torch.equal(in_training, expected) else None

    @classmethod
    def under_new_head(cls, classifier: Classifier, pixels: Tensor) -> "FrozenModel | None":
        """A model that is yet to be tuned whole. None unless all that is new in it is one layer at its end."""
        model = classifier.model
        new = [model.get_submodule(name) for name in {name.rpartition(".")[0] for name in classifier.new_weights}]
        if len(new) != 1 or not isinstance(new[0], nn.Linear):
            return None
        frozen = cls(model, new[0])
        with torch.no_grad(), evaluating(model):
            return frozen if torch.equal(class_scores(model(pixels)), frozen.head(frozen.features(pixels))) else None

    def fingerprint(self) -> str:
        """Of the first few values of each weight below the head, which any tuning changes."""
        own = {id(weight) for weight in self.head.parameters()}
        starts = [weight.detach().flatten()[:16].cpu() for weight in self.model.parameters() if id(weight) not in own]
        return hashlib.sha256(torch.cat(starts).float().numpy().tobytes()).hexdigest()

    @torch.no_grad()
    def features(self, pixels: Tensor) -> Tensor:
        """What the head is given for each of these images."""
        given: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])), evaluating(self.model):
            self.model(pixels)
        return given[-1].float()

    def accept_features(self) -> None:
        """Have the model take a batch of features as well as one of images. Its state dict stays as it is."""
        whole = self.model.forward

        def forward(pixel_values: Tensor) -> Any:
            return self.head(pixel_values) if pixel_values.dim() == 2 else whole(pixel_values)

        self.model.forward = forward
