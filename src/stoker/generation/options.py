"""How to choose tokens. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json

if TYPE_CHECKING:
    from stoker.data.chat.replies import CallForm

# Counted over a whole long text, even "the" would soon be out of reach.
PENALTY_WINDOW = 128


@dataclass(frozen=True, kw_only=True, eq=False)
class Constraint:
    """The answers that may be generated: JSON that fits `schema`, one of `choices`, or calls of `tools`."""

    schema: dict[str, Any] | None = None
    choices: tuple[str, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    call_form: "CallForm | None" = None
    """How the chat template writes calls."""
    allows_several_calls: bool = True
    allows_text: bool = False
    """Whether any text may stand in place of a call."""

    @classmethod
    def from_flags(cls, json_schema: str | None, choices: Sequence[str]) -> Self | None:
        """What --json-schema or --choices asks for."""
        if json_schema is not None and choices:
            raise InputError("--json-schema and --choices both say what an answer is. Give only one.")
        if not all(choice.strip() for choice in choices):
            raise InputError("One of --choices is empty. Leave it out.")
        if json_schema is None:
            return cls(choices=tuple(choice.strip() for choice in choices)) if choices else None
        schema = read_json(Path(json_schema).expanduser())
        # The unknown keys of an example, or of a wrapper around the schema, would constrain nothing.
        if not schema.keys() & {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}:
            raise InputError(
                f'{json_schema} is no JSON schema. Give one such as {{"type": "object", "properties": ...}}.'
            )
        return cls(schema=schema)


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """Sampling with one beam, beam search with more. A temperature of 0 takes all chance out of either."""

    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int = 0
    """Choose among this many likeliest tokens; 0 is all."""
    top_p: float = 1.0
    """Choose among the fewest tokens that hold this much probability."""
    num_samples: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    """Beams are ranked by log-probability over length to this power, so more favours longer text."""
    no_repeat_ngram_size: int = 0
    """Never repeat an n-gram of this many tokens; 0 is off."""
    frequency_penalty: float = 0.0
    """Taken off a token's log-probability for each recent use of it. Punctuation is free."""
    seed: int = 0
    stop: tuple[str, ...] = ()
    """The text ends before the first of these."""
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        least = {"max_new_tokens": 1, "num_samples": 1, "num_beams": 1}
        for name in (*least, "temperature", "top_k", "no_repeat_ngram_size", "frequency_penalty"):
            if not getattr(self, name) >= least.get(name, 0):
                raise InputError(f"{name} must be at least {least.get(name, 0)}, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not all(self.stop):
            raise InputError("A stop string cannot be empty.")
        if self.stop and self.constraint and not self.constraint.allows_text:
            raise InputError("A stop string could cut a constrained answer short. Leave one of the two out.")
