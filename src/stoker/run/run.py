"""The settings with which a run is kept, and the model folders that it writes."""

import copy
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, atomic_folder
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.weights import WEIGHTS_FILE, write_weights


@dataclass
class Run:
    """How `fit` keeps a run. Pass it as `run_dir` when a path and `save_steps` are not enough.

    Args:
        path: The run folder, on a local or mounted file system.
        save_steps: Save a checkpoint every so many updates. Without it, one comes as often as costs 2% of the time.
        save_minutes: The longest gap between checkpoints. 0 turns saving by time off.
        save_each_epoch: Also save after each epoch.
        keep_checkpoints: How many of the newest to keep. 0 keeps all.
        logging_steps: Write the training metrics every so many updates.
        log_to: Further logs: "tensorboard", "csv", "wandb" or "mlflow".
        fork: A checkpoint or a run to start from. It stays as it is.
        skip_steps: Updates to leave out, as numbers or as ranges such as "130-135".

    Example:
        >>> trainer.fit(loader, epochs=9, run_dir=Run("runs/b", fork="runs/a/checkpoint-200", log_to=["csv"]))
    """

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

    def __post_init__(self) -> None:
        for place in (self.path, self.fork):
            if re.match(r"[A-Za-z][\w+.-]+:/", str(place)):  # A Path has lost the second slash of its URL.
                raise InputError(
                    f"{place} is a URL, and a run folder must be on a local or mounted file system. "
                    "Give a path, and copy the folder afterwards."
                )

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


def describe_stock_model(model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    """Add what the model's own library needs beside `weights`. Other models get nothing."""
    try:
        if _is_instance(model, "peft", "PeftModel") or getattr(model, "_hf_peft_config_loaded", False):
            model.save_pretrained(folder, state_dict=dict(weights), is_main_process=True)
        elif _is_instance(model, "transformers", "PreTrainedModel"):
            _write_configs(model, folder)
    except (ValueError, TypeError, RuntimeError) as error:  # The weights must be kept whatever the library says.
        console.say(f"final/ holds the weights, but from_pretrained may not load it: {error}")


def _is_instance(model: Any, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that generate merely warns of.
        model.generation_config.to_json_file(folder / "generation_config.json")
