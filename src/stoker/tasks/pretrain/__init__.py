"""`stoker pretrain`: next-token prediction on a corpus. Its flags are here, and need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoker.options import Layer, option
from stoker.settings import EvaluationSettings
from stoker.tasks.text import (
    LoraSettings,
    SpecialTokenSettings,
    TextJobSettings,
    TextPredictionSettings,
    WindowSettings,
)


@dataclass(frozen=True, kw_only=True)
class LanguageEvaluationSettings(SpecialTokenSettings, WindowSettings, EvaluationSettings):
    """Scoring a language model."""


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(LoraSettings, TextJobSettings):
    """Train a language model on text files, a prepared folder or a .bin of token ids.

    Without a preset or a model, the model and the recipe are picked for the data and the device.
    """

    evaluation = LanguageEvaluationSettings
    prediction = TextPredictionSettings
    checks_its_data = True
    picked = (*TextJobSettings.picked, "momentum", "n_inner", "init")
    example = "book.txt --output-dir runs/book --time-budget 10m"
    heading = "Pretraining"
    main_flags = ("preset", "pretrained_model", "text_field", "val_file", *TextJobSettings.main_flags)

    weights: tuple[float, ...] = option(
        (), "One for each input: its share of the training tokens. Each input is then validated apart.", at_least=0
    )
    init: Literal["random", "text"] = option(
        "random",
        "How a new model's embedding and head start: at random, or as word vectors from the text.",
        names_model=True,
    )
    embedding_lr_scale: float = option(1.0, "Factor on the embedding's learning rate.", flag=False, before=1.0)
    head_lr_scale: float = option(1.0, "Factor on the head's learning rate.", flag=False, before=1.0)

    def overruled(self, layer: Layer, values: Mapping[str, Any]) -> set[str]:
        """A fork onto its own inputs does not take over the weights of its parent's."""
        has_own_inputs = layer is Layer.STORED and self.fork and self.is_given("train_file")
        return super().overruled(layer, values) | ({"weights"} if has_own_inputs else set())
