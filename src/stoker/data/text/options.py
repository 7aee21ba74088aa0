"""The choices that decide which tokens a text becomes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class TextOptions:
    """The flags of the same names. None leaves a choice to the data."""

    tokenizer: str | None = None
    vocab_size: int | None = None
    val_fraction: float | None = None
    encoding: str | None = None
    text_field: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    skip_bad_rows: bool = False
    special_tokens: str | None = None
    start_token: bool = True
    largest_vocabulary: int | None = None
    """No flag: what the run can afford, if the size of a BPE vocabulary is left to the data."""

    def flags(self) -> dict[str, Any]:
        """As a prepared folder records them."""
        return {name: value for name, value in asdict(self).items() if name != "largest_vocabulary"}

    @classmethod
    def from_settings(cls, settings: object) -> Self:
        """Those of the options that a command's settings have."""
        return cls(**{item.name: getattr(settings, item.name) for item in fields(cls) if hasattr(settings, item.name)})
