"""The flags of `stoker predict`."""

from dataclasses import dataclass
from typing import Literal

from stoker.jobs.options import argument, option
from stoker.jobs.settings import ModelUseSettings


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ModelUseSettings):
    """Name the class of each image, as CSV on standard output: path,label,probability."""

    inputs: tuple[str, ...] = argument((), "IMAGE_OR_FOLDER", "Images, and folders to search at any depth.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "fp32", "Number format; auto takes the fastest, which can move a probability in its third decimal."
    )
    batch_size: int = option(32, "Images scored at once.", at_least=1)
    skip_bad_files: bool = option(False, "End with status 0 even if some images can't be read.")
