"""What the tasks on language models share. Their flags are here, and need no torch."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Literal

from stoker.generation.options import Constraint, DecodingOptions
from stoker.options import Settings, argument, option
from stoker.settings import (
    DataSettings,
    EvaluationSettings,
    ModelUseSettings,
    PredictionSettings,
    TextFileSettings,
    TrainingSettings,
    ValidationSettings,
    training_data,
)

if TYPE_CHECKING:
    from stoker.generation.keywords.prompt_format import PromptFormat

DEFAULT_BEAMS = 5
CHAT_TOKENS = 512
# Required keywords already lengthen a text. At 1, words that say nothing are added after them.
REQUIRED_LENGTH_PENALTY = 0.8
# A frequency penalty falls on longer texts, so beams would otherwise escape it by ending early.
LENGTH_FOR_PENALTY = 0.3


@dataclass(frozen=True, kw_only=True)
class SpecialTokenSettings(Settings):
    """Text that spells a special token."""

    heading = "Tokenizer"

    special_tokens: Literal["parse", "text"] | None = option(
        None, "Whether text such as <|endoftext|> becomes that token. If unset, a few stay text."
    )


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(SpecialTokenSettings, TextFileSettings, ValidationSettings):
    """Turning text into tokens."""

    heading = "Tokenizer"

    tokenizer: str | None = option(
        None, "char, bpe, a Hugging Face name or a folder; picked for the data if unset.", metavar="NAME"
    )
    vocab_size: int | None = option(None, "Size of a trained BPE vocabulary.", at_least=1)
    start_token: bool = option(True, "Begin text with the tokenizer's start token, if it has one.", before=False)


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(TokenizerSettings):
    """Turn text into train.bin, val.bin, a tokenizer and meta.json."""

    example = "corpus --output-dir tokens"
    main_flags = ("tokenizer", "vocab_size", "text_field", "val_file", "json")

    inputs: tuple[str, ...] = argument((), "INPUT", "Files, folders, archives or patterns, of plain text or tables.")
    output_dir: str = option(
        "", "The folder to write. It appears whole or not at all.", metavar="FOLDER", required=True
    )
    json: bool = option(False, "Print meta.json on standard output.")


@dataclass(frozen=True, kw_only=True)
class TextJobSettings(TokenizerSettings, DataSettings, TrainingSettings):
    """Training a language model."""

    heading = "Model"
    ways_to_save_memory = ("a smaller --block-size",)

    train_file: tuple[str, ...] = training_data("Text files, tables, folders or archives.")
    preset: str | None = option(
        None, "A model and its recipe: nano, tiny, small, medium or large.", metavar="NAME", names_model=True
    )
    model_size: Literal["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"] | None = option(
        None, "A GPT-2 of this size, with the classic recipe.", names_model=True
    )
    from_scratch: bool = option(True, "Start from random weights; --no-from-scratch takes the published ones.")
    pretrained_model: str | None = option(
        None, "Fine-tune this run, model folder or Hugging Face name.", metavar="MODEL", names_model=True
    )
    model_config: str | None = option(
        None, "Build a new model from this config.json.", metavar="FILE", names_model=True
    )
    architecture: Literal["gpt2", "modern", "llama"] | None = option(
        None, "The architecture of a new model; llama.cpp and Ollama run llama and gpt2."
    )
    n_layer: int | None = option(None, "Number of transformer blocks.", at_least=1)
    n_head: int | None = option(None, "Attention heads in each block.", at_least=1)
    n_embd: int | None = option(None, "Width of the model.", at_least=1)
    n_inner: int | None = option(
        None, "Width of the feed-forward layers; follows the model's if unset.", at_least=1, names_model=True
    )
    block_size: int = option(128, "The context length: tokens in one example.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Settings):
    """Training an adapter on frozen weights."""

    heading = "LoRA"

    lora_rank: int = option(0, "Rank of a LoRA adapter; 0 trains every weight.", at_least=0, names_model=True)
    lora_alpha: float = option(16.0, "The adapter is scaled by this over its rank.", at_least=1e-6, names_model=True)
    lora_targets: tuple[str, ...] = option(
        (),
        "Layers to adapt, such as q_proj; every linear layer of the blocks if unset.",
        metavar="NAME",
        names_model=True,
    )
    load_in_4bit: bool = option(False, "Keep the frozen weights in 4 bits (QLoRA).", names_model=True)


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    """Choosing tokens."""

    heading = "Generating text"

    max_new_tokens: int | None = option(
        None, f"The longest output. If unset, 200, or {CHAT_TOKENS} in a chat, or what the data needs.", at_least=1
    )
    temperature: float | None = option(
        None, "0 is greedy; if unset, 0.8 when sampling, and 0 with beams or in a chat.", at_least=0
    )
    top_k: int | None = option(None, "Sample among this many likeliest tokens; 0 is all.", at_least=0)
    top_p: float | None = option(
        None, "Sample among the fewest tokens that hold this probability.", at_least=1e-9, at_most=1
    )
    num_beams: int | None = option(
        None, f"Width of the beam search; {DEFAULT_BEAMS} with keywords unless a sampling flag is given.", at_least=1
    )
    length_penalty: float | None = option(None, "More makes beams favour longer text.", at_least=-10, at_most=10)
    no_repeat_ngram_size: int | None = option(None, "Never repeat a run of this many tokens; 0 is off.", at_least=0)
    frequency_penalty: float | None = option(
        None, "Take this off a token's log-probability for each recent use; 0 is off.", at_least=0, at_most=100
    )
    require_keywords: bool = option(False, "Guarantee every keyword, by constrained beam search.")
    json_schema: str | None = option(
        None, "A file with a JSON schema. Only answers that fit it can be generated.", metavar="FILE"
    )
    choices: tuple[str, ...] = option((), "Only one of these texts can be generated.")
    seed: int | None = option(None, "Seed of the sampling.", at_least=0)

    def decoding(self, prompt_format: "PromptFormat | None", *, is_chat: bool = False) -> DecodingOptions:
        """Return the options that these flags ask for, filled in with what suits the model."""
        names = {item.name for item in fields(DecodingOptions)}
        chosen = {name: value for name, value in self.values().items() if name in names and value is not None}
        names_sampling = chosen.keys() & {"temperature", "top_k", "top_p"}
        wants_variety = names_sampling or (chosen.get("num_samples", 1) > 1 and not self.num_beams)
        wants_beams = self.require_keywords or (prompt_format is not None and not wants_variety)
        defaults = DecodingOptions(num_beams=self.num_beams or (DEFAULT_BEAMS if wants_beams else 1))
        if (wants_beams or defaults.num_beams > 1) and not names_sampling:
            defaults = replace(defaults, temperature=0)
        if is_chat:
            # The answers that a user gets are then those that were scored.
            temperature = defaults.temperature if wants_variety else 0
            defaults = replace(defaults, max_new_tokens=CHAT_TOKENS, temperature=temperature)
        if self.require_keywords:
            defaults = replace(defaults, length_penalty=REQUIRED_LENGTH_PENALTY)
        if prompt_format is not None:
            defaults = replace(
                defaults,
                max_new_tokens=prompt_format.max_new_tokens,
                no_repeat_ngram_size=prompt_format.no_repeat_ngram_size,
                frequency_penalty=prompt_format.frequency_penalty,
            )
        if not self.require_keywords:
            penalty = chosen.get("frequency_penalty", defaults.frequency_penalty)
            defaults = replace(defaults, length_penalty=1 + LENGTH_FOR_PENALTY * min(penalty, 1))
        return replace(defaults, **chosen, constraint=Constraint.from_flags(self.json_schema, self.choices))


@dataclass(frozen=True, kw_only=True)
class ToolSettings(Settings):
    """Giving a chat model tools."""

    heading = "Prompts"

    tools: str | None = option(
        None,
        "A JSON file with the tools of conversations that have none. A tuned model remembers its own.",
        metavar="FILE",
    )


@dataclass(frozen=True, kw_only=True)
class WindowSettings(Settings):
    """Scoring a language model's loss."""

    heading = "Scoring a language model"

    block_size: int | None = option(
        None, "Tokens per window; if unset, the run's, or else the model's context up to 2,048.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class GenerationEvaluationSettings(WindowSettings, ToolSettings, DecodingSettings, EvaluationSettings):
    """Scoring what a model generates."""

    heading = "Scoring a language model"

    max_scored: int | None = option(
        None,
        "Generate for only this many rows or keyword sets, from all over the data; 0 generates nothing.",
        at_least=0,
    )


@dataclass(frozen=True, kw_only=True)
class SystemTurnSettings(Settings):
    """Talking to a chat model."""

    heading = "Prompts"

    system: str | None = option(None, "The system prompt, for conversations without one. A tuned model remembers it.")


@dataclass(frozen=True, kw_only=True)
class PromptSettings(SystemTurnSettings, ToolSettings, DecodingSettings):
    """Putting prompts to a language model."""

    heading = "Prompts"

    chat: bool | None = option(None, "Read prompts as user turns; if unset, for a model that finetune made.")
    prompt_field: str | None = option(None, "The column that holds the prompt; the model's own, or found by name.")
    encoding: str | None = option(None, "Encoding of a table that is not UTF-8 or UTF-16.", metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class TextPredictionSettings(PromptSettings, PredictionSettings):
    """Answering each row of a table."""


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(PromptSettings, ModelUseSettings):
    """Generate text with a model: after a prompt, from keywords, or for every row of a file."""

    example = 'runs/book --prompt "Once upon a time"'
    heading = "Generating text"
    main_flags = ("prompt", "input", "max_new_tokens", "temperature", "num_samples", "keywords", "require_keywords")

    prompt: str = option("", "The text to continue, or the user's turn. With keywords, how the passage begins.")
    keywords: tuple[str, ...] = option((), "Words, or phrases in quotes, to write about.", metavar="WORD")
    input: str | None = option(
        None, "A JSONL file or a table with prompt, messages or keywords in each row.", metavar="FILE"
    )
    num_samples: int = option(1, "Outputs for each prompt: independent samples, or the best beams.", at_least=1)
    batch_size: int = option(32, "Texts, counting each beam, that go through the model at once.", at_least=1)
    json: bool = option(False, "Print one JSON object for each output.")

    def before_answer(self, prompt: str) -> str:
        """A plain prompt as it is printed. A constrained answer brings no space of its own."""
        needs_space = (self.choices or self.json_schema) and prompt[-1:].strip()
        return f"{prompt} " if needs_space else prompt
