"""Whether a language model that is given its own inputs as labels learns to predict the next token."""

from collections.abc import Mapping
from typing import Any

import torch

from stoker.engine.targets import Alignment, scores_in
from stoker.engine.trial import Attempt, Trial
from stoker.runtime.labels import IGNORED


def fault_of_language_model(trial: Trial, batch: Any, whole: Attempt) -> str | None:
    """What lets the model read the answers off its input. None if nothing does, or if this is another task."""
    model: Any = trial.objective.model
    scores = scores_in(whole.output)
    if not (isinstance(batch, Mapping) and scores is not None and hasattr(model, "can_generate")):
        return None
    ids, labels = batch["input_ids"], batch["labels"]
    is_own_input = ids.shape == labels.shape and torch.equal(ids[labels != IGNORED], labels[labels != IGNORED])
    if model.config.is_encoder_decoder or not (model.can_generate() and is_own_input and whole.tracer.picks):
        return None
    name = type(model).__name__
    if not Alignment().measured(scores, labels.to(scores.device), whole.tracer.picks).is_shifted:
        return (
            f"the loss of {name} compares each position with the token that it was just given, so it will fall to 0 "
            "and mean nothing. Shift the labels one to the left, and end each row with -100."
        )
    rows = torch.arange(len(ids))
    last = (labels != IGNORED).cumsum(1).argmax(1)
    other_ids = ids.clone()
    other_ids[rows, last] = ids[rows, last - 1]
    other = scores_in(trial.run({**batch, "input_ids": other_ids}, 0).output)
    assert other is not None
    is_earlier = (torch.arange(ids.shape[1]) < last[:, None]) & (labels.roll(-1, 1) != IGNORED)
    moved = (other - scores)[is_earlier.to(scores.device)].abs().max()
    if moved > trial.tolerance * scores.std():
        return (
            f"{name} sees ahead: changing a row's last token moved its earlier outputs, so the loss will mean nothing. "
            "Use a causal model, or build this one with is_decoder=True."
        )
    return None
