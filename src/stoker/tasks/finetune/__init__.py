"""`stoker finetune`: a chat model, tuned on conversations (SFT) or pairs (DPO). Its flags are here, without torch."""

from dataclasses import dataclass
from typing import Literal

from stoker.options import option
from stoker.settings import DataSettings, TrainingSettings
from stoker.tasks.text import GenerationEvaluationSettings, SystemTurnSettings


@dataclass(frozen=True, kw_only=True)
class ConversationFileSettings(SystemTurnSettings):
    """Reading conversations."""

    prompt_field: str | None = option(
        None, "The column that holds the user's turn, or several as subject,body; found by name if unset."
    )
    response_field: str | None = option(None, "The column that holds the answer; found by name if unset.")


@dataclass(frozen=True, kw_only=True)
class ChatEvaluationSettings(ConversationFileSettings, GenerationEvaluationSettings):
    """Scoring a chat model."""


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ConversationFileSettings, DataSettings, TrainingSettings):
    """Fine-tune a chat model on conversations or a table of prompts and answers (SFT), or on preferences (DPO).

    The learning rate, the length and the size of an update are picked for the model and the data.
    """

    evaluation = ChatEvaluationSettings
    ways_to_save_memory = ("a smaller --block-size", "LoRA with --load-in-4bit")
    main_flags = (*TrainingSettings.main_flags, "model", "system", "prompt_field", "response_field", "val_file")

    model: str | None = option(
        None,
        "A Hugging Face name, a model folder or a run; a small instruct model if unset.",
        aliases=("pretrained_model",),
        names_model=True,
        may_change=True,
    )
    replay: bool = option(True, "Where --model is a run, train on its rows again with the new ones.", before=False)
    lora_rank: int = option(16, "Rank of the LoRA adapter; 0 trains every weight.", at_least=0, names_model=True)
    lora_alpha: float = option(16.0, "The adapter is scaled by this over its rank.", at_least=1e-6, names_model=True)
    lora_targets: tuple[str, ...] = option(
        (), "Layers to adapt, such as q_proj; every linear layer of the blocks if unset.", names_model=True
    )
    load_in_4bit: bool = option(False, "Keep the frozen weights in 4 bits (QLoRA).", names_model=True)
    chat_template: str | None = option(
        None, "A Jinja file to use in place of the model's own template.", may_change=True, is_path=True
    )
    train_on: Literal["assistant", "last", "all"] = option(
        "assistant", "Which turns are targets: the assistant's, only its last, or all."
    )
    block_size: int | None = option(
        None, "Rows are cut off at this many tokens; the model's context if unset.", at_least=2
    )
    dpo_beta: float = option(0.1, "For pairs: more keeps the model closer to its start.", at_least=1e-6)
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
