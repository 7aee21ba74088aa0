"""The model that a fine-tuning run starts from, with the adapter that it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from stoker.data.chat.chat_format import ChatFormat
from stoker.data.chat.dataset import ChatDataset
from stoker.data.chat.messages import ASSISTANT, USER, Conversation, turn
from stoker.generation.context import Context, ContextWindow, FastPaths, fast_paths_of
from stoker.models import language
from stoker.models.huggingface.adapters import (
    add_lora,
    describe_adapter,
    linear_layers,
    load_adapter,
    store_adapter_only,
)
from stoker.models.huggingface.loading import load_frozen, stays_in_16_bits, stored_bits
from stoker.models.huggingface.tuning import ready_for_rows
from stoker.options import flag_of
from stoker.run.model_folder import model_folder, stored_model
from stoker.runner.task import ModelSize
from stoker.runtime import adapter_folder, console
from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BaseRecord, is_adapter
from stoker.runtime.device import CPU, HALF_DTYPES, Precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, remove, rename
from stoker.runtime.run_folder import RunFolder
from stoker.runtime.weights import WEIGHTS_FILE, count_parameters
from stoker.tasks.finetune import FinetuneSettings
from stoker.tasks.text.model import with_safe_precision

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ACCELERATOR_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_OF_LORA = ("lora_alpha", "lora_targets", "load_in_4bit")
_FINISHED_ANSWER = Conversation((turn(USER, "What is the capital of France?"), turn(ASSISTANT, "It is Paris.")))
_LIKELY_TOKENS = 10
_MOST_NAMED = 8


@dataclass(frozen=True)
class ChatModel:
    """Where the weights come from."""

    settings: FinetuneSettings
    folder: Path
    """The model that the run names, or the checkpoint that it goes on from."""
    base: Path | None
    """The frozen model under the adapter. Without one, all weights are trained."""
    origin: Path | None = None
    """The checkpoint that the run resumes or forks."""
    device: torch.device = CPU
    """Where the weights are loaded and checked. Those that are to be sharded may not fit on one GPU."""
    double_quant: bool = True
    """An adapter goes on with its base rounded as it was."""

    @classmethod
    def choose(cls, settings: FinetuneSettings, device: torch.device, origin: Path | None = None) -> Self:
        settings = settings.suggest(model=CPU_MODEL if device.type == "cpu" else ACCELERATOR_MODEL, dropout=0.0)
        name = settings.model
        assert name is not None
        folder = model_folder(origin or name)
        if origin and is_adapter(folder) != bool(settings.lora_rank):
            raise InputError(f"{origin} was trained with another --lora-rank. Leave that flag out.")
        moved_base = _moved_base(name, origin) if origin else None
        if not settings.lora_rank:
            if given := [name for name in _OF_LORA if settings.is_passed(name)]:
                raise InputError(f"{flag_of(given[0])} needs an adapter, and --lora-rank 0 has none. Leave one out.")
            base = None
        elif is_adapter(folder):
            settings = settings if origin else _continuing_adapter(settings, folder)
            base = adapter_folder.base_folder(folder, moved_base)
        elif Path(name).expanduser().is_dir() and stored_model(name) != folder:
            raise InputError(f"{name} is in shards, and an adapter needs a whole base. Give its `stoker export`.")
        else:
            base = folder
        settings = with_safe_precision(settings, base or folder)
        device = CPU if settings.is_sharded else device
        return cls(settings, folder, base, origin, device, BaseRecord.load(folder).double_quant)

    def meta_model(self) -> Any:
        """The model without its weights."""
        with torch.device("meta"):
            return language.new_language_model(self.base or self.folder)

    def size(self, meta_model: Any) -> ModelSize:
        """An adapter is too small to count beside its base."""
        weights = count_parameters(meta_model.parameters())
        if self.base is None:
            return ModelSize(trained=weights)
        bits = 16 if self._frozen_precision in HALF_DTYPES else 32
        # Only the linear layers of the blocks are quantised: not the embedding, the head or a mixture's experts.
        head = meta_model.get_output_embeddings()
        linear = count_parameters(layer.weight for layer in linear_layers(meta_model).values() if layer is not head)
        unquantised = 16 if self._frozen_precision and stays_in_16_bits(self.base) else bits
        linear_bits = stored_bits(self.base) or (4 if self.settings.load_in_4bit else unquantised)
        return ModelSize(trained=0, frozen_bytes=(linear * linear_bits + (weights - linear) * bits) // 8)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"base model": adapter_folder.base_fingerprint(self.base)} if self.base else {}

    def load(self) -> Any:
        """The model with the weights in `folder`, and no new adapter."""
        if self.base is None:
            return _with_fast_paths(
                language.load_language_model(self.folder, self.settings.dropout, device=self.device)
            )
        model = self._frozen(self.base)
        if is_adapter(self.folder):
            load_adapter(model, self.folder, trainable=True)
        return _with_fast_paths(model)

    def build(self, chat: ChatFormat, rows: ChatDataset | None = None) -> Any:
        """The model to train on these rows. With an adapter, that is all that its state dict holds."""
        added = _added_tokens_in(rows or (), chat)
        return self.load() if self.base is None else self._with_adapter(self._frozen(self.base), chat, added)

    def describe(self, chat: ChatFormat, model: Any, folder: Path) -> None:
        """Make a folder of weights one that stock transformers, or PEFT, loads."""
        chat.save(folder)
        language.describe_language_model(model, folder, chat.tokenizer.end_id)
        chat.save_end_ids(folder)
        if self.base is None:
            return
        remove(folder / "config.json")  # transformers would take the folder for a whole model.
        describe_adapter(model, folder, self.base)
        BaseRecord(adapter_folder.base_fingerprint(self.base), self.settings.load_in_4bit, self.double_quant).save(
            folder
        )
        if (folder / WEIGHTS_FILE).exists():
            rename(folder / WEIGHTS_FILE, folder / ADAPTER_WEIGHTS)

    @property
    def _frozen_precision(self) -> Precision | None:
        """Sharding wants one type for all the weights of a block, and an adapter's are in fp32."""
        precision = self.settings.precision
        return None if precision == "auto" or self.settings.is_sharded else precision

    def _frozen(self, base: Path) -> Any:
        settings = self.settings
        if settings.is_sharded and (settings.load_in_4bit or stored_bits(base)):
            remedy = "leave out --load-in-4bit" if settings.load_in_4bit else "a base that is not quantised"
            raise InputError(f"Quantised weights cannot be sharded. Use --backend ddp, or {remedy}.")
        return load_frozen(
            base,
            self._frozen_precision,
            self.device,
            in_4bit=settings.load_in_4bit,
            double_quant=self.double_quant,
            dropout=settings.dropout,
        )

    def _with_adapter(self, model: Any, chat: ChatFormat, added: Mapping[int, Sequence[int]]) -> Any:
        settings = self.settings
        is_resumed = self.origin and self.origin.resolve().parent == Path(settings.output_dir).expanduser().resolve()
        tokens = [] if is_resumed else _unknown_tokens(model, chat, added)
        if not is_adapter(self.folder):
            if markers := () if _can_end_a_turn(model, chat) else chat.marker_ids:
                names = _spelt(markers, chat)
                console.say(f"The model has not learnt to end a turn, so the embeddings of {names} are trained too.")
            add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_targets, [*markers, *tokens])
        else:
            config = load_adapter(model, self.folder, trainable=True, trained_tokens=tokens).active_peft_config
            rows_before = read_json(self.folder / ADAPTER_CONFIG).get("trainable_token_indices")
            if self.origin and tokens and config.trainable_token_indices != rows_before:
                raise InputError(
                    f"The rows hold added tokens ({_spelt(tokens, chat)}) that the adapter has not all learnt, and a "
                    "fork cannot gain weights for them. Give the run as --model, in place of --fork."
                )
        if tokens:
            console.say(f"The rows hold added tokens, whose embeddings are trained too: {_spelt(tokens, chat)}.")
        store_adapter_only(_with_fast_paths(model))
        return model


def _with_fast_paths(model: Any) -> Any:
    """Those of generation are tried here too, since a back end may shard the model before it first generates."""
    fast_paths_of(ready_for_rows(model))
    return model


def _moved_base(model: str, origin: Path) -> Path:
    """Where --model says that the base of a resumed run is. It may name another place, but not another model."""
    run = RunFolder(origin.parent)
    before = run.config().get("model") if run.exists() else model
    if model == before:
        return Path(model).expanduser()
    if not is_adapter(origin):
        raise InputError(f"The run in {run.path} began from {before}, and has all of its weights. Leave out --model.")
    folder = adapter_folder.whole_model_folder(stored_model(model))
    if not adapter_folder.has_fingerprint(folder, BaseRecord.load(origin).fingerprint):
        raise InputError(
            f"The run in {run.path} began from {before}, and {model} has other weights or another config.json. "
            "To resume it, give --model the same model. To start afresh, choose another --output-dir."
        )
    return folder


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
    [logits] = Context(model, [ContextWindow(tuple(row[:-1]))], limit, FastPaths()).next_logits()
    return int((logits >= logits[row[-1]]).sum()) <= _LIKELY_TOKENS


def _spelt(tokens: Sequence[int], chat: ChatFormat) -> str:
    more = f" and {len(tokens) - _MOST_NAMED:,} more" if len(tokens) > _MOST_NAMED else ""
    return ", ".join(chat.tokenizer.tokens[token] for token in tokens[:_MOST_NAMED]) + more
