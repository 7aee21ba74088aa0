"""`stoker finetune`: a chat model, tuned on conversations, pairs or rewards. Its flags are here, without torch."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from stoker.options import Layer, Settings, option
from stoker.runtime.errors import InputError
from stoker.settings import DataSettings, TrainingSettings, training_data
from stoker.tasks.text import GenerationEvaluationSettings, LoraSettings, SystemTurnSettings, TextPredictionSettings

BUILT_IN_REWARDS = ("exact_match", "chrf", "valid_json")


class FunctionName(str):
    """Stands in the settings for a function that the calling program gave. Only the name is stored or sent."""

    __slots__ = ("function",)
    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        named = getattr(function, "func", function)
        name = cls(f"<{getattr(named, '__name__', type(named).__name__).strip('<>')}>")
        name.function = function
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass(frozen=True, kw_only=True)
class RewardSettings(Settings):
    """Judging answers with functions."""

    heading = "Rewards"

    reward: tuple[str, ...] = option(
        (),
        f"What judges each answer: FILE.py:FUNCTION, or one of {', '.join(BUILT_IN_REWARDS)}. Several are added.",
        metavar="NAME",
        may_change=True,
    )

    @classmethod
    def from_values(cls, values: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> Self:
        given = values.get("reward", ())
        rewards = given if isinstance(given, list | tuple) else [given]
        if not any(map(callable, rewards)):
            settings = super().from_values(values, file)
        else:
            settings = super().from_values({**values, "reward": ()}, file)
            names = tuple(FunctionName.of(each) if callable(each) else str(each) for each in rewards)
            settings = settings.with_layer(Layer.FLAG, {"reward": names})
            if getattr(settings, "nproc", 1) > 1 and "RANK" not in os.environ:
                raise InputError('nproc starts new processes, which need a reward as "FILE.py:FUNCTION". Give it so.')
        settings.require_named_reward()
        return settings

    def require_named_reward(self) -> None:
        """A config file or a run folder may come from anyone, so what it names is never run."""
        if self.layer_of("reward") < Layer.FLAG and not set(self.reward) <= set(BUILT_IN_REWARDS):
            source = "The config file" if self.is_passed("reward") else "The run"
            raise InputError(
                f"{source} has the reward {' '.join(self.reward)!r:.200}, and code runs only where the command names "
                "it. If you trust that code, give it with --reward."
            )


@dataclass(frozen=True, kw_only=True)
class ConversationFileSettings(SystemTurnSettings):
    """Reading conversations."""

    heading = "Data"

    prompt_field: str | None = option(
        None, "The column that holds the user's turn, or several as subject,body; found by name if unset."
    )
    response_field: str | None = option(None, "The column that holds the answer; found by name if unset.")


@dataclass(frozen=True, kw_only=True)
class ChatEvaluationSettings(RewardSettings, ConversationFileSettings, GenerationEvaluationSettings):
    """Scoring a chat model."""


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RewardSettings, LoraSettings, ConversationFileSettings, DataSettings, TrainingSettings):
    """Fine-tune a chat model on conversations or prompts with answers (SFT), on preferences (DPO) or a reward (GRPO).

    The learning rate, the length and the size of an update are picked for the model and the data.
    """

    evaluation = ChatEvaluationSettings
    prediction = TextPredictionSettings
    ways_to_save_memory = ("a smaller --block-size", "LoRA with --load-in-4bit")
    example = "support.csv --output-dir runs/support"
    heading = "Fine-tuning"
    main_flags = (
        "model",
        "system",
        "prompt_field",
        "response_field",
        "reward",
        "val_file",
        *TrainingSettings.main_flags,
    )

    train_file: tuple[str, ...] = training_data("Conversations, or tables of prompts with answers or with preferences.")
    model: str | None = option(
        None,
        "A Hugging Face name, a model folder or a run; a small instruct model if unset.",
        metavar="MODEL",
        aliases=("pretrained_model",),
        names_model=True,
        may_change=True,
    )
    replay: bool = option(True, "Where --model is a run, train on its rows again with the new ones.", before=False)
    lora_rank: int = option(16, "Rank of the LoRA adapter; 0 trains every weight.", at_least=0, names_model=True)
    chat_template: str | None = option(
        None, "A Jinja file to use in place of the model's own template.", metavar="FILE", may_change=True, is_path=True
    )
    tools: str | None = option(
        None, "A JSON file with the tools of rows that have none.", metavar="FILE", may_change=True, is_path=True
    )
    train_on: Literal["assistant", "last", "all"] = option(
        "assistant", "Which turns the loss is taken on: the assistant's, only its last, or all."
    )
    block_size: int | None = option(
        None, "Rows are cut off at this many tokens; the model's context if unset.", at_least=2
    )
    dpo_beta: float = option(0.1, "For preferences: more keeps the model closer to its start.", at_least=1e-6)
    num_generations: int = option(8, "With --reward: answers sampled for each prompt.", at_least=2, at_most=4096)
    max_new_tokens: int | None = option(
        None, "With --reward: the longest answer; picked for the device and the rows if unset.", at_least=1
    )
    temperature: float = option(0.8, "With --reward: more makes the sampled answers differ more.", at_least=0.01)
    kl_beta: float = option(
        0.02, "With --reward: the KL penalty, which keeps the model close to its start.", at_least=0
    )
    kept_pairs: tuple[int, ...] = option(
        (),
        "How many training and validation pairs a time budget had room for.",
        flag=False,
        may_change=True,
        at_least=1,
    )
    max_scored: int | None = option(
        None, "Validation rows that get a generated answer; 0 for none. Picked by their length if unset.", at_least=0
    )
