"""The pretrained model that a run on text starts from: whole, or frozen under a LoRA adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from stoker.generation.context import fast_paths_of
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
from stoker.runtime import adapter_folder
from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BaseRecord, is_adapter
from stoker.runtime.device import CPU, HALF_DTYPES, Precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, remove, rename
from stoker.runtime.weights import WEIGHTS_FILE, count_parameters
from stoker.tasks.text.model import with_safe_precision

_TUNED_WIDTH = 576
_OF_LORA = ("lora_alpha", "lora_targets", "load_in_4bit")


@dataclass(frozen=True)
class PretrainedModel:
    """Where the weights come from."""

    settings: Any
    """Those of a training command that has `LoraSettings`."""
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
    def named(
        cls, name: str, settings: Any, device: torch.device, origin: Path | None = None, moved_base: Path | None = None
    ) -> Self:
        folder = model_folder(origin or name)
        if origin and is_adapter(folder) != bool(settings.lora_rank):
            raise InputError(f"{origin} was trained with another --lora-rank. Leave that flag out.")
        if not settings.lora_rank:
            refuse_lora_flags(settings)
            base = None
        elif is_adapter(folder):
            settings = settings if origin else _continuing_adapter(name, settings, folder)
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
    def has_plain_base(self) -> bool:
        """Whether there are frozen weights that are neither quantised nor sharded."""
        settings = self.settings
        return self.base is not None and not (settings.load_in_4bit or settings.is_sharded or stored_bits(self.base))

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"base model": adapter_folder.base_fingerprint(self.base)} if self.base else {}

    def load(self) -> Any:
        """The model with the weights in `folder`, and no new adapter."""
        if self.base is None:
            return with_fast_paths(language.load_language_model(self.folder, self.settings.dropout, device=self.device))
        model = self._frozen(self.base)
        if is_adapter(self.folder):
            load_adapter(model, self.folder, trainable=True)
        return with_fast_paths(model)

    def build_for_text(self) -> Any:
        """The model to train, whose state dict is the adapter alone."""
        assert self.base is not None
        settings = self.settings
        if is_adapter(self.folder):
            model = self.load()
        else:
            model = self._frozen(self.base)
            add_lora(model, settings.lora_rank, settings.lora_alpha, settings.lora_targets)
            with_fast_paths(model)
        store_adapter_only(model)
        return model

    def describe_adapter(self, model: Any, folder: Path) -> None:
        """Turn the folder of a model with an adapter into one that PEFT loads."""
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


def lora_learning_rate(meta_model: Any, tuned: float = 2e-3) -> float:
    """It falls from the `tuned` one as a model is wider than the one that it was tuned on. The rank does not matter."""
    width = meta_model.get_input_embeddings().weight.shape[1]
    return tuned * min(1.0, _TUNED_WIDTH / width)


def refuse_lora_flags(settings: Any) -> None:
    if given := settings.asked_for(_OF_LORA):
        raise InputError(
            f"{flag_of(given[0])} needs an adapter, and --lora-rank 0 has none. Leave it out, or raise that."
        )


def with_fast_paths(model: Any) -> Any:
    """Those of generation are tried here too, since a back end may shard the model before it first generates."""
    fast_paths_of(ready_for_rows(model))
    return model


def _continuing_adapter(name: str, settings: Any, folder: Path) -> Any:
    """A model that is an adapter is trained further as it is, so that the result needs only the one base."""
    config = read_json(folder / ADAPTER_CONFIG)
    own = {
        "lora_rank": config.get("r", settings.lora_rank),
        "lora_alpha": float(config.get("lora_alpha", settings.lora_alpha)),
        "lora_targets": (),
        "load_in_4bit": BaseRecord.load(folder).load_in_4bit,
    }
    settings = settings.suggest(**own)
    for setting in ("lora_rank", "lora_alpha", "lora_targets"):
        if getattr(settings, setting) != own[setting]:
            raise InputError(
                f"{name} is an adapter, which is trained further as it is, so {flag_of(setting)} cannot change. "
                "Leave it out, or merge the adapter first with `stoker export`."
            )
    return settings
