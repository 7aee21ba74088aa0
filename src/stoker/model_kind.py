"""What a saved model can do. Each task's package has a subclass for the models that it makes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from stoker.data.readers import shown_path
from stoker.engine.counting import Count
from stoker.generation.generator import Completion
from stoker.models.huggingface.scoring import takes_host_batches
from stoker.run.model_folder import model_folder
from stoker.run.tables import Table
from stoker.runtime.device import HALF_DTYPES, Precision, autocast, choose_device, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.run_folder import Criterion
from stoker.trainer import Trainer

PREDICTION = "prediction"


class Evaluation(NamedTuple):
    """A saved model's scores, and what stands behind them."""

    scores: dict[str, Any]
    """A float is a score, and an int a count. See `reporting.intervals` for "intervals"."""
    details: str = ""
    """Text for a person, which the command line prints above the scores."""
    tables: Sequence[Table] = ()
    """Those of a run's closing evaluation are kept in the run, and drawn in its report."""
    rows: Iterable[Mapping[str, Any]] | None = None
    """Each row of the data with its "prediction" and its own scores, for `--predictions`."""
    unfit: Sequence[str] = ()
    """Scores that would mislead on this data. Programs get them, and a person is not shown them."""
    baselines: Mapping[str, Mapping[str, float]] = {}
    """The scores of simpler methods, by their names. A run's closing table and report set them beside its own."""
    criteria: Sequence[Criterion] = ()
    """What a run is ranked by, the most telling first. If empty, the score that picked best/."""


class ModelKind(ABC):
    """A saved model, opened for one command. `registry.open_model` finds the kind that claims it."""

    noun: ClassVar[str]
    """For messages, such as "an image classifier"."""
    own_files: ClassVar[tuple[str, ...]] = ()
    """Patterns of what its folder holds beyond `model_folder.MODEL_FILES`. An export copies no other file."""
    runs_in_int8: ClassVar[bool] = False
    pipeline_tag: str | None = None
    """The Hugging Face Hub's name for what it does."""

    def __init__(self, stored: Path, settings: Any) -> None:
        self.stored = stored
        """Where its weights lie, perhaps in a checkpoint's shards."""
        self.settings = settings
        """Those of the command."""

    @classmethod
    @abstractmethod
    def claims(cls, folder: Path, settings: Any) -> bool:
        """Whether this kind is the one to serve a command with these settings on the model in `folder`."""

    @abstractmethod
    def load(self) -> nn.Module:
        """The model in fp32, on the CPU and in evaluation mode."""

    def load_for_inference(self) -> nn.Module:
        """The model on the command's device, in no more memory than its precision needs."""
        if self.settings.load_in_4bit:
            raise self._unable("cannot be loaded in 4 bits. Leave out --load-in-4bit.")
        return self.load().to(self.device)

    def predict(self) -> Iterator[dict[str, Any]]:
        """A row for each input in `settings.inputs`, in order. All rows have the same keys."""
        raise self._unable("has no predictions to give.")

    def generate(
        self, texts: Sequence[str] | None = None, on_text: Callable[[str], None] | None = None
    ) -> Iterator[Completion]:
        """The completions of `texts`, or else of the settings' prompts. `on_text` streams a single one."""
        raise self._unable("generates no text. Use `stoker predict`.")

    def evaluate(self) -> Evaluation:
        """Its scores on `settings.data`."""
        raise self._unable("cannot be scored.")

    def unused_flag(self, flag: str) -> InputError:
        """The error for a flag of `evaluate` or `predict` that only other kinds of model read."""
        remedy = "To save the rows, end the command with > FILE.csv." if flag == "--output" else "Leave it out."
        return self._unable(f"takes no {flag} here. {remedy}")

    def probe(self) -> Tensor | None:
        """Its output for a fixed input, by which an exported folder is checked. None if it cannot be run."""
        return None

    def card_sections(self) -> list[str]:
        """What its model card says beyond the record of its run, in Markdown."""
        return []

    def finish_export(self, folder: Path) -> None:  # noqa: B027 (most kinds need nothing)
        """Complete the copy of its files that an export has made."""

    def export_file(self, target: Path) -> float | None:
        """Write it in the format that the name of `target` ends in. Returns how far the file's output is off."""
        raise self._unable(f"cannot be written as {target.suffix}. Export a folder.")

    @cached_property
    def folder(self) -> Path:
        """A model folder with its whole weights."""
        return model_folder(self.stored)

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.settings.device)

    @cached_property
    def precision(self) -> Precision:
        """With --precision int8, that of everything but the products."""
        if self.is_in_int8 and not (self.runs_in_int8 and self.device.type == "cpu"):
            raise self._unable(f"does not run in int8 on {self.device.type}. Leave out --precision.")
        return choose_precision(self.settings.precision, self.device)

    @property
    def is_in_int8(self) -> bool:
        return getattr(self.settings, "precision", None) == "int8"

    @property
    def dtype(self) -> torch.dtype:
        return HALF_DTYPES.get(self.precision, torch.float32)

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.precision)

    def trainer(self, model: nn.Module, loss: Any = None, count: Count = None, metrics: Any = None) -> Trainer:
        """A Trainer that scores `model` on the command's device and in its precision."""
        return scoring_trainer(model.to(self.device), self.precision, loss, count, metrics)

    def _unable(self, what: str) -> InputError:
        return InputError(f"{self.settings.model} is {self.noun}, which {what}")


def refuse_to_overwrite(columns: Collection[str], table: Path, added: Sequence[str] = (PREDICTION,)) -> None:
    """`predict` keeps every column of its input."""
    if taken := next((name for name in added if name in columns), None):
        raise InputError(f'{shown_path(table)} has a column "{taken}", which would be overwritten. Rename it.')


def scoring_trainer(
    model: nn.Module, precision: Precision, loss: Any = None, count: Count = None, metrics: Any = None
) -> Trainer:
    """A Trainer for a model that is only evaluated."""
    trainer = Trainer(model)
    trainer.compile(
        loss,
        mixed_precision=False if precision == "fp32" else precision,
        metrics=metrics,
        count=count,
        to_model_device=not takes_host_batches(model),
        self_check=False,
    )
    return trainer
