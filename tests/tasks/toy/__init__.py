"""A whole task with its own kind of model, written as the real ones are. It fits a line to numbers."""

from dataclasses import dataclass

from stoker.options import option
from stoker.settings import TrainingSettings


@dataclass(frozen=True, kw_only=True)
class ToySettings(TrainingSettings):
    """Fit a line to pairs of numbers."""

    points: str = option("", "An x and a y on each line.", positional="FILE", required=True, is_path=True)
    scale: float | None = option(None, "Factor on y; 2 if unset.", before=1.0)
    shift: float = option(0.0, "Added to y.")
