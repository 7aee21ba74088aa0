"""The flags of `stoker export`."""

from dataclasses import dataclass

from stoker.jobs.options import Settings, argument


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """Write any checkpoint, sharded or not, as a model folder."""

    model: str = argument("", "MODEL", "A checkpoint, a run folder (its best model) or a model folder.")
    folder: str = argument("", "DIR", "The model folder to write. It must be new or empty.")
