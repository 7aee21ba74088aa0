"""LoRA through PEFT. Its layers are put into the model in place, which keeps its class and its signature."""

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.files import write_json
from stoker.runtime.weights import read_weights

ALL_LINEAR = "all-linear"
_PREFIX = "base_model.model."
"""PEFT's files name each weight as seen from the wrapper that it puts around a model."""


def add_lora(
    model: Any, rank: int, alpha: float, targets: Sequence[str] = (), trained_tokens: Sequence[int] = ()
) -> None:
    """Freeze the model and add an adapter: on the layers named, or else on every linear layer but the head.

    The rows of `trained_tokens` in the embedding and the head are trained too, and belong to the adapter.
    """
    from peft import LoraConfig, get_peft_model

    is_all = list(targets) in ([], [ALL_LINEAR])
    if not is_all:
        _check_targets(model, targets)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if float(alpha).is_integer() else alpha,
        target_modules=ALL_LINEAR if is_all else list(targets),
        exclude_modules=(_bypassed_layers(model) or None) if is_all else None,
        trainable_token_indices=_token_rows(model, trained_tokens),
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # Of settings that PEFT then corrects by itself.
            get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add LoRA to this model: {error} Name other layers with --lora-targets.") from error


def _check_targets(model: nn.Module, targets: Sequence[str]) -> None:
    """PEFT passes over a misspelt name as long as another one matches."""
    paths = [name.rpartition(".")[0] for name, weight in model.named_parameters(remove_duplicate=False)]
    paths += [name for name, weight in model.named_parameters() if weight.ndim == 3]
    known = sorted({path.rpartition(".")[2] for path in _linear_layers(model)})
    for target in targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            raise InputError(
                f"--lora-targets: the model has no layer {target}.{did_you_mean(target, known)} "
                f"Its linear layers are: {', '.join(known)}."
            )


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"}


@torch.no_grad()
def _bypassed_layers(model: Any) -> list[str]:
    """Linear layers on which an adapter would do nothing: those of an image encoder, or whose weight is only read."""
    layers = _linear_layers(model)
    called = set()
    handles = [layer.register_forward_pre_hook(lambda layer, args: called.add(layer)) for layer in layers.values()]
    model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    # One expert that was called speaks for the others.
    kinds = {re.sub(r"\d+", "", name) for name, layer in layers.items() if layer in called}
    idle = [name for name in layers if re.sub(r"\d+", "", name) not in kinds]
    # On a GPU, the fused kernel of a state-space layer reads this weight directly.
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log") and hasattr(module, "D")]
    return idle + [f"{name}.out_proj" for name in mixers]


def _token_rows(model: Any, tokens: Sequence[int]) -> dict[str, list[int]] | None:
    if not tokens:
        return None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: sorted(tokens) for name, module in model.named_modules() if module in tables}


def load_adapter(model: Any, folder: Path, *, trainable: bool = False) -> Any:
    """Put the adapter in `folder` into its base model, and return PEFT's wrapper of the two."""
    from peft import PeftConfig, PeftModel

    weights = read_adapter_weights(folder)
    _fit_vocabulary(model, weights)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = PeftConfig.from_pretrained(str(folder))
            config.inference_mode = not trainable
            if config.is_prompt_learning:
                raise ValueError(f"it is {config.peft_type.value}, which has no weights to merge")
            wrapper = PeftModel(model, config)
            load_adapter_weights(wrapper, weights)
    except Exception as error:  # Each kind of adapter validates with errors of its own.
        raise InputError(
            f"The adapter in {folder} cannot be used with its base model: {error}. "
            f"Give a LoRA adapter whose {ADAPTER_CONFIG} names the model that it was trained on."
        ) from error
    return wrapper


def _fit_vocabulary(model: Any, weights: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens brings a longer embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    stored = weights.get(f"{_PREFIX}{name}.weight", weights.get(f"{_PREFIX}{name}.base_layer.weight"))
    if stored is not None and len(stored) != len(embedding.weight):
        model.resize_token_embeddings(len(stored), mean_resizing=False)


def merged(model: Any, folder: Path) -> nn.Module:
    """The model with the adapter in `folder` added into its weights, and nothing of PEFT left in it."""
    wrapper = load_adapter(model, folder)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(embedding, "merge") or hasattr(head, "merge"):
        # LoRA on one of a tied pair would otherwise be merged into both.
        head = head.get_base_layer() if hasattr(head, "merge") else head
        head.weight = nn.Parameter(head.weight.detach().clone())
    try:
        with warnings.catch_warnings(action="ignore"):
            model = wrapper.merge_and_unload(safe_merge=True)
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise InputError(f"The adapter in {folder} cannot be merged into its base model: {error}") from error
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if getattr(model.config, "tie_word_embeddings", False):
        if torch.equal(embedding.weight, head.weight):
            head.weight = embedding.weight
        else:
            model.config.tie_word_embeddings = False
    return model.requires_grad_().eval()


def read_adapter_weights(folder: Path) -> dict[str, Tensor]:
    """The weights in an adapter's folder, under PEFT's names."""
    from peft import load_peft_weights

    if (folder / ADAPTER_WEIGHTS).exists() or not (folder / PICKLED_ADAPTER_WEIGHTS).exists():
        return read_weights(folder / ADAPTER_WEIGHTS)
    try:
        return load_peft_weights(str(folder), device="cpu")  # It reads with weights_only=True.
    except Exception as error:  # Unpickling fails in many ways.
        raise InputError(f"{folder / PICKLED_ADAPTER_WEIGHTS} is damaged or holds more than weights.") from error


def adapter_weights(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The adapter's part of a state dict, under the names that it has in PEFT's file."""
    from peft import get_peft_model_state_dict

    weights = get_peft_model_state_dict(model, dict(state), save_embedding_layers=False)
    return {_PREFIX + name.removeprefix(_PREFIX): weight for name, weight in weights.items()}


def store_adapter_only(model: nn.Module) -> None:
    """From now on the model's state dict is PEFT's file, so that nothing saves or loads the frozen weights."""
    state = model.state_dict(keep_vars=True)
    own_names = {id(weight): name for name, weight in reversed(state.items())}
    stored_names = {own_names[id(weight)]: name for name, weight in adapter_weights(model, state).items()}
    model.register_state_dict_post_hook(partial(_keep_adapter, stored_names))
    model.register_load_state_dict_pre_hook(partial(_restore_names, stored_names))
    model.register_load_state_dict_post_hook(partial(_miss_no_frozen, stored_names))


def _keep_adapter(stored_names: Mapping[str, str], model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        weight = state.pop(key)
        if name := stored_names.get(key.removeprefix(prefix)):
            state[prefix + name] = weight


def _restore_names(stored_names: Mapping[str, str], model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for own, stored in stored_names.items():
        if prefix + stored in state:
            state[prefix + own] = state.pop(prefix + stored)


def _miss_no_frozen(stored_names: Mapping[str, str], model: nn.Module, keys: Any) -> None:
    keys.missing_keys[:] = [stored_names[key] for key in keys.missing_keys if key in stored_names]


def load_adapter_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The reverse of `adapter_weights`. Unlike PEFT, it refuses weights that are missing or left over."""
    from peft import set_peft_model_state_dict

    is_wrapped = hasattr(model, "get_base_model")
    named = {name if is_wrapped else name.removeprefix(_PREFIX): weight for name, weight in weights.items()}
    result = set_peft_model_state_dict(model, named)
    if missing := [name for name in result.missing_keys if ".lora_" in name]:
        raise InputError(f"it lacks {missing[0]}")
    if result.unexpected_keys:
        raise InputError(f"the model has no place for {result.unexpected_keys[0]}")


def describe_adapter(model: Any, folder: Path, base: str) -> None:
    """Write the adapter_config.json with which stock PEFT loads this model's adapter."""
    config = copy.copy(model.peft_config["default"])
    config.base_model_name_or_path = base
    config.inference_mode = True
    settings = {name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()}
    write_json(folder / ADAPTER_CONFIG, settings)
