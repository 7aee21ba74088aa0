"""Chooses the model, the tokenizer and the recipe of a text task from its flags."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from stoker.data.text.token_file import TokenFile
from stoker.data.tokenizer import Tokenizer
from stoker.generation.context import fast_paths_of
from stoker.models import language
from stoker.models.gpt.config import GPTConfig
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.scoring import score_from_logits
from stoker.options import flag_of
from stoker.run.model_folder import model_folder
from stoker.runner.device import training_flops
from stoker.runner.task import ModelSize, Workspace
from stoker.runtime.device import CPU
from stoker.runtime.errors import InputError, did_you_mean
from stoker.settings import TrainingSettings
from stoker.tasks.text import TextJobSettings
from stoker.tasks.text.presets import (
    CLASSIC_RECIPE,
    FOR_SHORT_RUNS,
    LR_SCALES,
    MODEL_SIZES,
    MOST_DECAY,
    PRESETS,
    Recipe,
    pick_for_accelerator,
    pick_for_budget,
    pick_for_cpu,
    with_longer_context,
)

S = TypeVar("S", bound=TextJobSettings)
T = TypeVar("T", bound=TrainingSettings)

_SHAPE = {"architecture": "", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_embd": "hidden_size"}
"""Our flags for a model's shape, and transformers' names for them."""
_SHAPE_OF_UPDATE = ("block_size", "batch_size", "global_batch_size", "n_embd", "model_config")
_FINE_TUNING = {"optimizer": "adamw", "learning_rate": 5e-5, "scheduler": "warmupcosine", "weight_decay": 0.01}
_LEARNING_RATES = {"adamw": 2e-3, "muon": 1e-2, "sgd": 5e-2}
"""For training from scratch, when the optimizer is not the one that a recipe's learning rate was tuned for."""
_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class TextModel(Generic[S]):
    """Use it in three steps: `choose`, then get a tokenizer that agrees with `tokenizer_name`, then `fitted_to`."""

    settings: S
    pretrained: Path | None
    origin: Path | None = None
    vocab_size: int = 0
    end_id: int | None = None
    embeddings: int = 0
    """How many ids the model has embeddings for."""
    tie_embeddings: bool | None = None
    size: ModelSize | None = None
    device: torch.device = CPU
    """Where the model is checked. One that is to be sharded may not fit on one GPU."""

    @classmethod
    def choose(cls, settings: S, origin: Path | None = None) -> "TextModel[S]":
        """Check the flags, find any pretrained model, and apply the named recipe.

        A run that has an `origin` to load takes the model's description from there, and no weights from elsewhere.
        """
        _check_sources(settings)
        source = settings.pretrained_model or (None if settings.from_scratch else settings.model_size)
        recipe: dict[str, Any] = dict(CLASSIC_RECIPE | MODEL_SIZES[settings.model_size]) if settings.model_size else {}
        recipe |= PRESETS[settings.preset] if settings.preset else {}
        if source:
            recipe = (recipe or {"batch_size": 4, "block_size": 256}) | _FINE_TUNING | {"tokenizer": None}
            settings = replace(settings, from_scratch=False)
        pretrained = (origin or model_folder(source)) if source else None
        if pretrained:
            settings = with_safe_precision(settings, pretrained)
        chosen = cls(_with_recipe(settings, recipe, fine_tunes=bool(source)), pretrained, origin)
        if not source and all(getattr(chosen.settings, name) for name in _SHAPE):
            chosen._config()  # An impossible shape is refused before the data is prepared.
        return chosen

    @property
    def tokenizer_name(self) -> str | None:
        """What to tokenize with: a pretrained model's own tokenizer, else the flag's or the recipe's, else None."""
        return str(self.pretrained) if self.pretrained else self.settings.tokenizer

    def fitted_to(self, tokenizer: Tokenizer, train_tokens: int, workspace: Workspace) -> "TextModel[S]":
        """With the settings that depend on the data, and checked against the model's own limits."""
        settings = self.settings
        if not (self.pretrained or settings.preset or settings.model_size):
            picked = picked_recipe(settings, train_tokens, tokenizer.vocab_size, workspace)
            if _suits_longer_context(settings, workspace.device):
                picked = with_longer_context(picked)
            settings = _with_recipe(settings, picked, fine_tunes=False)
        fitted = replace(
            self,
            settings=settings,
            vocab_size=tokenizer.vocab_size,
            end_id=tokenizer.end_id,
            embeddings=tokenizer.vocab_size,
            device=CPU if settings.is_sharded else workspace.device,
        )
        if not (self.pretrained or settings.model_config):
            return replace(fitted, size=ModelSize(_weights_of(fitted._config())))
        with torch.device("meta"):
            meta_model = language.new_language_model(self.origin or self.pretrained or settings.model_config or "")
        if self.pretrained:
            _check_tokenizer(self.pretrained, settings, tokenizer)
            check_tokenizer_fits(tokenizer, meta_model, self.pretrained)
            fitted = replace(fitted, embeddings=language.vocabulary_size(meta_model))
        size = ModelSize(sum(weight.numel() for weight in meta_model.parameters()))
        return replace(fitted, settings=_within_limits(settings, meta_model), size=size)

    @property
    def announced(self) -> tuple[str, ...]:
        """The settings to tell the user of. The shape of a model that is given as a whole was not ours to pick."""
        is_given_whole = self.settings.pretrained_model or self.settings.model_config
        return ("block_size",) if is_given_whole else (*_SHAPE, "n_inner", "block_size")

    def build(self) -> nn.Module:
        """The model, whose `loss` for a batch with `shift_labels` is the cross-entropy of its logits."""
        model = self._stock_model()
        if not isinstance(model, GPT):
            model.to(self.device)
        score_from_logits(model)
        fast_paths_of(model)
        return model

    def _stock_model(self) -> nn.Module:
        settings = self.settings
        if self.origin and (self.pretrained or settings.model_config):
            return language.new_language_model(self.origin, dropout=settings.dropout)
        if self.pretrained:
            return language.load_language_model(self.pretrained, settings.dropout, device=self.device)
        config = settings.model_config or self._config()
        return language.new_language_model(config, self.vocab_size, settings.dropout, self.end_id)

    def _config(self) -> GPTConfig:
        shape = {name: getattr(self.settings, name) for name in (*_SHAPE, "n_inner", "block_size")}
        return GPTConfig(vocab_size=self.vocab_size or 1, tie_embeddings=self.tie_embeddings, **shape)


def with_safe_precision(settings: T, folder: Path) -> T:
    """The settings with fp32 in place of an fp16 that was picked for the device, if the model overflows in that."""
    if settings.precision != "fp16" or not language.overflows_in_fp16(
        folder, is_asked_for=settings.is_passed("precision")
    ):
        return settings
    return replace(settings, precision="fp32")


def picked_recipe(settings: TextJobSettings, train_tokens: int, vocab_size: int, workspace: Workspace) -> Recipe:
    """A new model and its recipe. Without a budget it goes by one device, so that more ranks only finish sooner."""
    flops_per_second = None if workspace.device.type == "cpu" else training_flops(settings)
    memory = flops_per_second and 1e9 * (settings.device_memory_gb or 0)
    if workspace.budget:
        return pick_for_budget(train_tokens, vocab_size, workspace.budget.flops(), memory)
    if flops_per_second and memory:
        return pick_for_accelerator(train_tokens, vocab_size, flops_per_second, memory)
    return pick_for_cpu(train_tokens, vocab_size)


def describe(tokenizer: Tokenizer, model: nn.Module, folder: Path) -> None:
    """Write what makes a folder of weights a language model that stock transformers loads."""
    tokenizer.save(folder)
    language.describe_language_model(model, folder, tokenizer.end_id)


def check_tokenizer_fits(tokenizer: Tokenizer, model: nn.Module, folder: Path) -> None:
    """Tokens that were added to the vocabulary may lack an embedding, as Gemma 3's for images does. No others may."""
    embeddings = language.vocabulary_size(model)
    optional = {token["id"] for token in tokenizer.definition["added_tokens"]}
    optional -= {tokenizer.end_id, tokenizer.unknown_id, *tokenizer.opening_ids}
    if any(index >= embeddings and index not in optional for index in tokenizer.tokens):
        raise InputError(
            f"The tokenizer in {folder} has {tokenizer.vocab_size:,} tokens and the model only {embeddings:,}. "
            "Use the tokenizer files that the model was trained with."
        )


def check_tokens_fit(file: TokenFile, embeddings: int) -> None:
    """Refuse data that holds one of the tokens that have no embedding."""
    if file.tokenizer.vocab_size > embeddings and (largest := int(file.tokens.max(initial=0))) >= embeddings:
        place = file.sources(first := int(file.tokens.argmax()), first + 1)[0]
        raise InputError(
            f"{place} holds the token {file.tokenizer.tokens[largest]}, for which the model has no embedding. "
            "Take it out of the text."
        )


def perplexity(loss: float) -> float:
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


def _weights_of(config: GPTConfig) -> int:
    """Those of the matrices, which is within a percent or so."""
    width = config.n_embd
    block = 4 * width**2 + (3 if config.traits.gated else 2) * width * config.inner_width
    return config.n_layer * block + (1 if config.tied else 2) * config.vocab_size * width


def _with_recipe(settings: S, recipe: dict[str, Any], *, fine_tunes: bool) -> S:
    if recipe.get("architecture") == "llama":
        # The recipe for keywords was tuned with the other architecture.
        architecture = settings.architecture or ("llama" if _is_pretraining(settings) else "modern")
        if architecture != "llama" or not _is_pretraining(settings):
            recipe = recipe | {"architecture": architecture, "weight_decay": min(recipe["weight_decay"], MOST_DECAY)}
    left_out = _ill_fitting(settings) if "momentum" in recipe else set()
    suggested = settings.suggest(**{name: value for name, value in recipe.items() if name not in left_out})
    if suggested.optimizer != recipe.get("optimizer", suggested.optimizer):
        learning_rate = _LEARNING_RATES[suggested.optimizer] / (40 if fine_tunes else 1)
        suggested = suggested.suggest(learning_rate=learning_rate, warmup_steps=None)
    return suggested


def _is_pretraining(settings: TextJobSettings) -> bool:
    return "init" in settings.options()


def _suits_longer_context(settings: TextJobSettings, device: torch.device) -> bool:
    """A short run cannot learn so many of gpt2's positions, and so few examples could not keep several GPUs busy."""
    is_ours_to_shape = _is_pretraining(settings) and not any(map(settings.is_given, _SHAPE_OF_UPDATE))
    return is_ours_to_shape and settings.architecture != "gpt2" and device.type == "cpu"


def _ill_fitting(settings: TextJobSettings) -> set[str]:
    """The parts of a short run's recipe that were tuned for another task, or beside what the user has changed."""
    if not _is_pretraining(settings):
        return {*FOR_SHORT_RUNS, "n_inner"}
    names = set()
    if settings.n_embd:
        names.add("n_inner")
    if settings.model_config or settings.architecture not in (None, "llama"):
        names |= {"n_inner", *LR_SCALES}
    if settings.model_config or settings.architecture == "gpt2":
        names.add("init")
    if settings.is_given("betas") or (settings.is_given("optimizer") and settings.optimizer != "muon"):
        names |= {"betas", "momentum", *LR_SCALES}
    return names


def _check_sources(settings: TextJobSettings) -> None:
    if settings.preset and settings.preset not in PRESETS:
        raise InputError(
            f"Unknown preset {settings.preset}.{did_you_mean(settings.preset, PRESETS)} "
            f"Choose from: {', '.join(PRESETS)}."
        )
    sources = [name for name in ("preset", "model_size", "pretrained_model", "model_config") if getattr(settings, name)]
    if len(sources) > 1 and sources not in (["model_size", "pretrained_model"], ["preset", "model_config"]):
        raise InputError(f"{flag_of(sources[0])} and {flag_of(sources[1])} both choose the model. Give only one.")
    if settings.pretrained_model and settings.from_scratch and settings.is_given("from_scratch"):
        raise InputError("--from-scratch contradicts --pretrained-model. For its shape alone, use --model-config.")
    if not settings.from_scratch and not (settings.model_size or settings.pretrained_model):
        raise InputError("--no-from-scratch needs weights to start from. Add --model-size or --pretrained-model.")


def _check_tokenizer(pretrained: Path, settings: TextJobSettings, tokenizer: Tokenizer) -> None:
    asked = settings.tokenizer
    if asked and (asked in ("char", "bpe") or Tokenizer.load(asked).fingerprint != tokenizer.fingerprint):
        raise InputError(
            f"The model in {pretrained} was trained with its own tokenizer, and the ids of {asked} would mean other "
            "text to it. Leave out --tokenizer."
        )


def _within_limits(settings: S, meta_model: Any) -> S:
    """The settings with the shape of a model that is given as a whole."""
    context = language.context_length(meta_model)
    if settings.block_size > context and settings.is_given("block_size"):
        raise InputError(
            f"--block-size {settings.block_size} is longer than the model's context of {context} tokens. Lower it."
        )
    if settings.n_inner and settings.is_given("n_inner"):
        raise InputError("--n-inner cannot change a given model. Leave it out.")
    is_ours = isinstance(meta_model.config, GPTConfig)
    shape: dict[str, Any] = {
        name: getattr(meta_model.config, name if is_ours else theirs, None) for name, theirs in _SHAPE.items()
    }
    for name in shape:
        if settings.is_given(name) and getattr(settings, name) not in (shape[name], None):
            raise InputError(f"{flag_of(name)} cannot change a given model, which has {shape[name]}. Leave it out.")
    return replace(settings, block_size=min(settings.block_size, context), n_inner=None, **shape)
