"""The settings with which a run is kept."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from torch import Tensor, nn

from stoker.run.stock_folder import describe_stock_model
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_folder
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.weights import WEIGHTS_FILE, write_weights


@dataclass
class Run:
    """How `fit` keeps a run. Pass it as `run_dir` when a path and `save_steps` are not enough."""

    path: PathLike
    _: KW_ONLY
    save_steps: int | None = None
    save_minutes: float = 10.0
    save_each_epoch: bool = False
    keep_checkpoints: int = 3
    logging_steps: int = 1
    log_to: Sequence[str] = ()
    fork: PathLike | None = None
    skip_steps: Sequence[int | str] = ()
    describe_model: Callable[[Path], None] | None = None
    """Writes the files that make a folder of weights a model folder, such as config.json and a tokenizer."""

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.path).expanduser())

    def is_finished(self) -> bool:
        return self.folder.summary().get("status") == "finished" and (self.folder.path / "final").is_dir()

    def save_model(self, name: str, weights: Mapping[str, Tensor], model: nn.Module | None = None) -> None:
        """Write or replace the model folder `name`, such as best or final. Call it on rank 0."""
        with atomic_folder(self.folder.path / name) as temporary:
            write_weights(weights, temporary / WEIGHTS_FILE)
            if self.describe_model:
                self.describe_model(temporary)
            else:
                describe_stock_model(model, weights, temporary)


def parse_steps(items: Sequence[int | str]) -> list[list[int]]:
    """Steps written as N or A-B, as [first, last] pairs."""
    ranges = []
    for item in filter(None, ",".join(map(str, items)).split(",")):
        match = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", item)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise InputError(f"Cannot skip the steps {item!r}. Write N or A-B, counting from 1, as in 120 130-135.")
        ranges.append([int(match[1]), int(match[2] or match[1])])
    return ranges
