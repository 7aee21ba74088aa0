"""The flags of `stoker prepare`."""

from dataclasses import dataclass

from stoker.jobs.options import argument, option
from stoker.jobs.settings import TokenizerSettings


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(TokenizerSettings):
    """Turn text into train.bin, val.bin, a tokenizer and meta.json."""

    inputs: tuple[str, ...] = argument(
        (), "INPUT", "Files, folders or patterns of plain text, JSON Lines, JSON, CSV, TSV or Parquet."
    )
    output_dir: str = option("", "The folder to write. It appears whole or not at all.", required=True)
    val_file: tuple[str, ...] = option((), "Validation text; split off the input if unset.")
    json: bool = option(False, "Print meta.json on standard output.")
