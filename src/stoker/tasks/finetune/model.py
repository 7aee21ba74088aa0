"""The model that a fine-tuning run starts from, with the adapter that it gets."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.messages import ASSISTANT, USER, Conversation, turn
from stoker.generation.context import fast_paths_of
from stoker.models import language
from stoker.models.huggingface.adapters import add_lora, describe_adapter, load_adapter, store_adapter_only
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.options import flag_of
from stoker.run.model_folder import model_folder, stored_model
from stoker.runner.task import ModelSize
from stoker.runtime import adapter_folder, console
from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BaseRecord, is_adapter
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, remove, rename
from stoker.runtime.weights import WEIGHTS_FILE, count_parameters
from stoker.tasks.finetune import FinetuneSettings

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACCELERATOR_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_OF_LORA = ("lora_alpha", "lora_targets", "load_in_4bit")
_FINISHED_ANSWER = Conversation((turn(USER, "What is the capital of France?"), turn(ASSISTANT, "It is Paris.")))
_LIKELY_TOKENS = 10


@dataclass(frozen=True)
class Base:
    """The frozen model under an adapter."""

    name: str
    """What the adapter's folder calls it: a Hugging Face name or an absolute path."""
    folder: Path

    @classmethod
    def of(cls, folder: Path, name: str) -> Self:
        if is_adapter(folder):
            return cls(adapter_folder.base_name(folder), adapter_folder.base_folder(folder))
        if not Path(name).expanduser().is_dir():
            return cls(name, folder)
        if stored_model(name) != folder:
            raise InputError(f"{name} is in shards, and an adapter needs a whole base. Give its `stoker export`.")
        return cls(str(folder.absolute()), folder)


@dataclass(frozen=True)
class ChatModel:
    """Where the weights come from. Without a `base`, all of them are trained."""

    settings: FinetuneSettings
    folder: Path
    """The model that the run names, or the checkpoint that it goes on from."""
    base: Base | None

    @classmethod
    def choose(cls, settings: FinetuneSettings, device: torch.device, origin: Path | None = None) -> Self:
        settings = settings.suggest(model=CPU_MODEL if device.type == "cpu" else ACCELERATOR_MODEL, dropout=0.0)
        assert settings.model is not None
        folder = model_folder(origin or settings.model)
        if origin and is_adapter(folder) != bool(settings.lora_rank):
            raise InputError(f"{origin} was trained with another --lora-rank. Leave that flag out.")
        if not settings.lora_rank:
            if given := [name for name in _OF_LORA if settings.is_passed(name)]:
                raise InputError(f"{flag_of(given[0])} needs an adapter, and --lora-rank 0 has none. Leave one out.")
            return cls(settings, folder, None)
        if is_adapter(folder) and not origin:
            settings = _continuing_adapter(settings, folder)
        return cls(settings, folder, Base.of(folder, settings.model or ""))

    def meta_model(self) -> Any:
        """The model without its weights."""
        with torch.device("meta"):
            return language.new_language_model(self.base.folder if self.base else self.folder)

    def size(self, meta_model: Any) -> ModelSize:
        """An adapter is too small to count beside its base."""
        weights = count_parameters(meta_model.parameters())
        if self.base is None:
            return ModelSize(trained=weights)
        bits = 4 if self.settings.load_in_4bit else 16 if self._is_frozen_in_bf16 else 32
        return ModelSize(trained=0, frozen_bytes=weights * bits // 8)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"base model": adapter_folder.base_fingerprint(self.base.folder)} if self.base else {}

    def load(self) -> Any:
        """The model with the weights in `folder`, and no new adapter."""
        settings = self.settings
        if self.base is None:
            return _with_fast_paths(language.load_language_model(self.folder, settings.dropout))
        model = self._frozen(self.base)
        if is_adapter(self.folder):
            load_adapter(model, self.folder, trainable=True)
        return _with_fast_paths(model)

    def build(self, chat: ChatFormat) -> Any:
        """The model to train. With an adapter, that is all that its state dict holds."""
        if self.base is None:
            return self.load()
        model = self.load() if is_adapter(self.folder) else self._with_new_adapter(self._frozen(self.base), chat)
        store_adapter_only(model)
        return model

    def describe(self, chat: ChatFormat, model: Any, folder: Path) -> None:
        """Make a folder of weights one that stock transformers, or PEFT, loads."""
        chat.save(folder)
        language.describe_language_model(model, folder, chat.tokenizer.end_id)
        chat.save_end_ids(folder)
        if self.base is None:
            return
        remove(folder / "config.json")  # transformers would take the folder for a whole model.
        describe_adapter(model, folder, self.base.name)
        BaseRecord(adapter_folder.base_fingerprint(self.base.folder), self.settings.load_in_4bit).save(folder)
        if (folder / WEIGHTS_FILE).exists():
            rename(folder / WEIGHTS_FILE, folder / ADAPTER_WEIGHTS)

    @property
    def _is_frozen_in_bf16(self) -> bool:
        """Sharding wants one type for all the weights of a block, and an adapter's are in fp32."""
        return self.settings.precision == "bf16" and not self.settings.is_sharded

    def _frozen(self, base: Base) -> Any:
        settings = self.settings
        if settings.is_sharded and settings.load_in_4bit:
            raise InputError("Weights in 4 bits cannot be sharded. Use --backend ddp, or leave out --load-in-4bit.")
        return language.load_frozen(
            base.folder, bf16=self._is_frozen_in_bf16, in_4bit=settings.load_in_4bit, dropout=settings.dropout
        )

    def _with_new_adapter(self, model: Any, chat: ChatFormat) -> Any:
        settings = self.settings
        tokens = () if _can_end_a_turn(model, chat) else chat.marker_ids
        if tokens:
            names = ", ".join(chat.tokenizer.tokens[token] for token in tokens)
            console.say(f"The model has not learnt to end a turn, so the embeddings of {names} are trained too.")
        add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_targets, tokens)
        return _with_fast_paths(model)


def _with_fast_paths(model: Any) -> Any:
    """Those of generation are tried here too, since a back end may shard the model before it first generates."""
    fast_paths_of(ready_for_rows(model))
    return model


def _continuing_adapter(settings: FinetuneSettings, folder: Path) -> FinetuneSettings:
    """A model that is an adapter is trained further as it is, so that the result needs only the one base."""
    config = read_json(folder / ADAPTER_CONFIG)
    own = {
        "lora_rank": config.get("r", settings.lora_rank),
        "lora_alpha": float(config.get("lora_alpha", settings.lora_alpha)),
        "lora_targets": (),
        "load_in_4bit": BaseRecord.load(folder).load_in_4bit,
    }
    settings = settings.suggest(**own)
    for name in ("lora_rank", "lora_alpha", "lora_targets"):
        if getattr(settings, name) != own[name]:
            raise InputError(
                f"{settings.model} is an adapter, which is trained further as it is, so {flag_of(name)} cannot change. "
                "Leave it out, or merge the adapter first with `stoker export`."
            )
    return settings


@torch.no_grad()
def _can_end_a_turn(model: Any, chat: ChatFormat) -> bool:
    """A base model may never have seen its template's tokens, and an adapter alone cannot tell them apart."""
    prepared = chat.prepared(_FINISHED_ANSWER)
    *ids, end = chat.ids_of("".join(chat.split_at(prepared, len(prepared.messages) - 1)))
    logits = model(input_ids=torch.tensor([ids[-language.context_length(model) :]]), use_cache=False).logits[0, -1]
    return int((logits >= logits[end]).sum()) <= _LIKELY_TOKENS
