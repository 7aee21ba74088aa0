"""The model that a fine-tuning run starts from, with the adapter that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from stoker.data.chat.chat_format import ChatFormat, is_finetuned
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import ASSISTANT, USER, Conversation, turn
from stoker.generation.context import FastPaths, PaddedDecoder
from stoker.models import language
from stoker.models.huggingface.adapters import (
    add_lora,
    load_adapter,
    store_adapter_only,
)
from stoker.run.model_folder import stored_model
from stoker.runtime import adapter_folder, console
from stoker.runtime.adapter_folder import ADAPTER_CONFIG, BaseRecord, is_adapter
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json
from stoker.runtime.run_folder import config_of_run
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.text.pretrained import PretrainedModel, with_fast_paths

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACCELERATOR_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_FINISHED_ANSWER = Conversation((turn(USER, "What is the capital of France?"), turn(ASSISTANT, "It is Paris.")))
_LIKELY_TOKENS = 10
_MOST_NAMED = 8


@dataclass(frozen=True)
class ChatModel(PretrainedModel):
    """Its adapter also learns the tokens of the template and the rows that the model does not know."""

    settings: FinetuneSettings

    @classmethod
    def choose(cls, settings: FinetuneSettings, device: torch.device, origin: Path | None = None) -> Self:
        settings = settings.suggest(model=CPU_MODEL if device.type == "cpu" else ACCELERATOR_MODEL, dropout=0.0)
        name = settings.model
        assert name is not None
        return cls.named(name, settings, device, origin, _moved_base(name, origin) if origin else None)

    def build(self, chat: ChatFormat, rows: ChatDataset | None = None) -> Any:
        """The model to train on these rows. With an adapter, that is all that its state dict holds."""
        added = _added_tokens_in(rows or (), chat)
        return self.load() if self.base is None else self._with_adapter(self._frozen(self.base), chat, added)

    def describe(self, chat: ChatFormat, model: Any, folder: Path) -> None:
        """Make a folder of weights one that stock transformers, or PEFT, loads."""
        chat.save(folder)
        language.describe_language_model(model, folder, chat.tokenizer.end_id)
        chat.save_end_ids(folder)
        self.describe_adapter(model, folder)

    def _with_adapter(self, model: Any, chat: ChatFormat, added: Mapping[int, Sequence[int]]) -> Any:
        settings = self.settings
        is_resumed = self.origin and self.origin.resolve().parent == Path(settings.output_dir).expanduser().resolve()
        tokens = [] if is_resumed else _unknown_tokens(model, chat, added)
        has_chatted = is_adapter(self.folder) and (self.origin or is_finetuned(self.folder))
        if markers := () if has_chatted or _can_end_a_turn(model, chat) else chat.marker_ids:
            names = _spelt(markers, chat)
            console.say(f"The model has not learnt to end a turn, so the embeddings of {names} are trained too.")
        if not is_adapter(self.folder):
            add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_targets, [*markers, *tokens])
        else:
            config = load_adapter(
                model, self.folder, trainable=True, trained_tokens=[*markers, *tokens]
            ).active_peft_config
            rows_before = read_json(self.folder / ADAPTER_CONFIG).get("trainable_token_indices")
            if self.origin and tokens and config.trainable_token_indices != rows_before:
                raise InputError(
                    f"The rows hold added tokens ({_spelt(tokens, chat)}) that the adapter has not all learnt, and a "
                    "fork cannot gain weights for them. Give the run as --model, in place of --fork."
                )
        if tokens:
            console.say(f"The rows hold added tokens, whose embeddings are trained too: {_spelt(tokens, chat)}.")
        store_adapter_only(with_fast_paths(model))
        return model


def _moved_base(model: str, origin: Path) -> Path:
    """Where --model says that the base of a resumed run is. It may name another place, but not another model."""
    before = config_of_run(origin).get("model", model)
    if model == before:
        return Path(model).expanduser()
    if not is_adapter(origin):
        raise InputError(
            f"The run in {origin.parent} began from {before}, and has all of its weights. Leave out --model."
        )
    folder = adapter_folder.whole_model_folder(stored_model(model))
    if not adapter_folder.has_fingerprint(folder, BaseRecord.load(origin).fingerprint):
        raise InputError(
            f"The run in {origin.parent} began from {before}, and {model} has other weights or another config.json. "
            "To resume it, give --model the same model. To start afresh, choose another --output-dir."
        )
    return folder


def _added_tokens_in(rows: Any, chat: ChatFormat) -> dict[int, list[int]]:
    """Each added token that the rows hold, with its row up to where it is first a target, if it ever is."""
    tokenizer = chat.tokenizer
    is_sought = np.zeros(tokenizer.vocab_size, bool)
    is_sought[[token["id"] for token in tokenizer.definition["added_tokens"] if token["content"].strip()]] = True
    is_sought[[*chat.marker_ids, *chat.end_ids]] = False
    found: dict[int, list[int]] = {}
    for index in range(len(rows)):
        for ids, is_target in rows.sequences(index):
            for place in is_sought[ids].nonzero()[0]:
                if not found.setdefault(token := int(ids[place]), []) and is_target[place]:
                    found[token] = ids[: place + 1].tolist()
                    is_sought[token] = False
    return {token: row for token, row in found.items() if token != tokenizer.unknown_id}


def _unknown_tokens(model: Any, chat: ChatFormat, added: Mapping[int, Sequence[int]]) -> list[int]:
    """The added tokens to train. LoRA cannot tell apart tokens whose embeddings were never trained.

    One that the template writes, such as <tool_call>, usually came with the model, and then the model predicts it.
    """
    return [
        token
        for token, row in sorted(added.items())
        if chat.tokenizer.tokens[token] not in chat.template.source or (row and not _predicts_last(model, row))
    ]


def _can_end_a_turn(model: Any, chat: ChatFormat) -> bool:
    """A base model may never have seen its template's tokens."""
    prepared = chat.prepared(_FINISHED_ANSWER)
    return _predicts_last(model, chat.ids_of("".join(chat.split_at(prepared, len(prepared.messages) - 1))))


@torch.no_grad()
def _predicts_last(model: Any, row: Sequence[int]) -> bool:
    """Whether the model finds the last token of a row among the likeliest."""
    if max(row) >= language.vocabulary_size(model):
        return False
    limit = language.context_length(model)
    [logits] = PaddedDecoder(model, limit, FastPaths()).next_logits([tuple(row[:-1][-limit:])])
    return int((logits >= logits[row[-1]]).sum()) <= _LIKELY_TOKENS


def _spelt(tokens: Sequence[int], chat: ChatFormat) -> str:
    more = f" and {len(tokens) - _MOST_NAMED:,} more" if len(tokens) > _MOST_NAMED else ""
    return ", ".join(chat.tokenizer.tokens[token] for token in tokens[:_MOST_NAMED]) + more
