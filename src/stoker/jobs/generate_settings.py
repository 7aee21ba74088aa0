"""The flags of `stoker generate`, and the decoding flags that `stoker evaluate` shares."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from stoker.jobs.options import Settings, option
from stoker.jobs.settings import ModelUseSettings
from stoker.models.decoding.options import DecodingOptions

if TYPE_CHECKING:
    from stoker.data.keywords.prompt_format import PromptFormat

DEFAULT_BEAMS = 5
# Required keywords already lengthen a text. At 1, words that say nothing are added after them.
REQUIRED_LENGTH_PENALTY = 0.8


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    """Choosing tokens."""

    max_new_tokens: int | None = option(
        None, "Longest output; 200, or for a keyword model what its passages need.", at_least=1
    )
    temperature: float | None = option(None, "0 is greedy; if unset, 0.8 when sampling and 0 with beams.", at_least=0)
    top_k: int | None = option(None, "Sample among this many likeliest tokens; 0 is all.", at_least=0)
    top_p: float | None = option(
        None, "Sample among the fewest tokens that hold this probability.", at_least=1e-9, at_most=1
    )
    num_beams: int | None = option(
        None, f"Width of the beam search; {DEFAULT_BEAMS} with keywords unless a sampling flag is given.", at_least=1
    )
    length_penalty: float | None = option(None, "More makes beams favour longer text.", at_least=-10, at_most=10)
    no_repeat_ngram_size: int | None = option(None, "Never repeat a run of this many tokens; 0 is off.", at_least=0)
    require_keywords: bool = option(False, "Guarantee every keyword, by constrained beam search.")
    seed: int | None = option(None, "Seed of the sampling.", at_least=0)

    def decoding(self, prompt_format: "PromptFormat | None") -> DecodingOptions:
        """Return the options that these flags ask for, filled in with what suits the model."""
        names = {item.name for item in fields(DecodingOptions)}
        chosen = {name: value for name, value in self.values().items() if name in names and value is not None}
        names_sampling = chosen.keys() & {"temperature", "top_k", "top_p"}
        wants_variety = names_sampling or (chosen.get("num_samples", 1) > 1 and not self.num_beams)
        wants_beams = self.require_keywords or (prompt_format is not None and not wants_variety)
        defaults = DecodingOptions(num_beams=self.num_beams or (DEFAULT_BEAMS if wants_beams else 1))
        if (wants_beams or defaults.num_beams > 1) and not names_sampling:
            defaults = replace(defaults, temperature=0)
        if self.require_keywords:
            defaults = replace(defaults, length_penalty=REQUIRED_LENGTH_PENALTY)
        if prompt_format is not None:
            defaults = replace(
                defaults,
                max_new_tokens=prompt_format.max_new_tokens,
                no_repeat_ngram_size=prompt_format.no_repeat_ngram_size,
            )
        return replace(defaults, **chosen)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(DecodingSettings, ModelUseSettings):
    """Write text with a model: after a prompt, from keywords, or for every row of a file."""

    prompt: str = option("", "The text to continue. With keywords, how the passage begins.")
    keywords: tuple[str, ...] = option((), "Words, or phrases in quotes, to write about.")
    input: str | None = option(None, "A JSONL file with prompt or keywords in each row.")
    encoding: str | None = option(None, "Encoding of --input, if it is not UTF-8 or UTF-16.")
    num_samples: int = option(1, "Outputs for each prompt: independent samples, or the best beams.", at_least=1)
    batch_size: int = option(32, "Texts, counting each beam, that go through the model at once.", at_least=1)
    json: bool = option(False, "Print one JSON object for each output.")
