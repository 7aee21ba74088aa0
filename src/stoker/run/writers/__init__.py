"""Every writer in one place, and the set of them that a run folder gets."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from stoker.run.writers.base import LogWriter, WriterGroup
from stoker.run.writers.mlflow import MlflowWriter
from stoker.run.writers.tables import CsvWriter, JsonlWriter
from stoker.run.writers.tensorboard import TensorboardWriter
from stoker.run.writers.wandb import WandbWriter
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike

__all__ = ["CsvWriter", "JsonlWriter", "LogWriter", "TensorboardWriter", "WandbWriter", "WriterGroup", "run_writers"]

DESTINATIONS: dict[str, Callable[[Path], LogWriter]] = {
    "tensorboard": lambda run: TensorboardWriter(run / "logs"),
    "csv": lambda run: CsvWriter(run / "logs" / "metrics.csv"),
    "wandb": lambda run: WandbWriter(run / "logs", name=os.environ.get("WANDB_NAME", run.resolve().name)),
    "mlflow": MlflowWriter,
}


def run_writers(run_folder: PathLike, log_to: Sequence[str] = ()) -> WriterGroup:
    """The writers of a run: `metrics.jsonl` always, and each destination in `log_to` under `logs/`."""
    for name in log_to:
        if name not in DESTINATIONS:
            raise InputError(f"Cannot log to {name!r}. Choose from: {', '.join(DESTINATIONS)}.")
    folder = Path(run_folder)
    chosen = [DESTINATIONS[name](folder) for name in dict.fromkeys(log_to)]
    return WriterGroup([JsonlWriter(folder / "metrics.jsonl"), *chosen])
