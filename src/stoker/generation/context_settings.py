"""How a model was shown its text, and `framing.json`, which keeps that in the model folder."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from stoker import migrations
from stoker.runtime.errors import InputError, check_format_version
from stoker.runtime.files import read_json, write_json

FILE_NAME = "framing.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ContextSettings:
    """What scoring and generation follow. The defaults are for a model that `stoker pretrain` did not make."""

    block_size: int | None = None
    start_token: bool = True
    from_scratch: bool = False
    """Whether the model has never read more than `block_size` tokens at once, whatever its context allows."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """A folder's own, or else those of the pretraining run that it lies in."""
        path = folder / FILE_NAME
        if not path.exists():
            return cls(**migrations.context_settings_from_run(folder))
        stored = read_json(path)
        check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
        block_size = stored.get("block_size")
        flags = [stored.get("start_token"), stored.get("from_scratch")]
        if type(block_size) is not int or block_size < 1 or any(type(flag) is not bool for flag in flags):
            raise InputError(f"{path} is damaged. Restore it from a copy, or delete it.")
        return cls(block_size, stored["start_token"], stored["from_scratch"])

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})
