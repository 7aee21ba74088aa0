"""LoRA through PEFT. Its layers are put into the model in place, which keeps its class and its signature."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.runtime.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS, base_reference
from stoker.runtime.errors import InputError, did_you_mean
from stoker.runtime.files import read_json, write_json
from stoker.runtime.hub import quiet_transformers
from stoker.runtime.weights import read_weights_or_bin

ALL_LINEAR = "all-linear"
_PREFIX = "base_model.model."
"""PEFT's files name each weight as seen from the wrapper that it puts around a model."""
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"


@quiet_transformers()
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
        exclude_modules=(_unadaptable_layers(model) or None) if is_all else None,
    )
    _train_token_rows(model, config, trained_tokens, {})
    try:
        with warnings.catch_warnings(action="ignore"):  # Of settings that PEFT then corrects by itself.
            get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"Cannot add LoRA to this model: {error} Name other layers with --lora-targets.") from error


def _check_targets(model: nn.Module, targets: Sequence[str]) -> None:
    """PEFT ignores a misspelt name as long as another one matches."""
    paths = [name.rpartition(".")[0] for name, weight in model.named_parameters(remove_duplicate=False)]
    paths += [name for name, weight in model.named_parameters() if weight.ndim == 3]
    layers = linear_layers(model)
    routers = [path for path, layer in layers.items() if type(layer).__name__.endswith("Router")]
    known = sorted({path.rpartition(".")[2] for path in layers if path not in routers})
    for target in targets:
        if any(f".{path}".endswith(f".{target}") for path in routers):
            raise InputError(f"--lora-targets: {target} chooses the experts, and LoRA cannot wrap it. Leave it out.")
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            raise InputError(
                f"--lora-targets: the model has no layer {target}.{did_you_mean(target, known)} "
                f"Its linear layers are: {', '.join(known)}."
            )


def is_linear(layer: nn.Module) -> bool:
    """GPT-2's linear layers are of a class Conv1D, and transformers is not imported for the sake of its name."""
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"


def linear_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if is_linear(layer)}


@torch.no_grad()
def _unadaptable_layers(model: Any) -> list[str]:
    """Linear layers that LoRA cannot change: an image encoder's, those whose weight is only read, and some routers."""
    layers = linear_layers(model)
    called = set()

    def note(layer: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor):  # Llama 4's router returns a tuple, which PEFT cannot add to.
            called.add(layer)

    handles = [layer.register_forward_hook(note) for layer in layers.values()]
    model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    # One expert that was called speaks for the others.
    kinds = {re.sub(r"\d+", "", name) for name, layer in layers.items() if layer in called}
    idle = [name for name in layers if re.sub(r"\d+", "", name) not in kinds]
    # On a GPU, the fused kernel of a state-space layer reads this weight directly.
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log") and hasattr(module, "D")]
    return idle + [f"{name}.out_proj" for name in mixers]


def _tables(model: Any) -> dict[str, Any]:
    """The embedding and then the head, by name. Both have a row for each token."""
    names = {module: name for name, module in model.named_modules()}
    return {names[table]: table for table in (model.get_input_embeddings(), model.get_output_embeddings())}


def _are_tied(tables: Mapping[str, Any]) -> bool:
    embedding, head = tables.values()
    return embedding.weight is head.weight


def _with_tied(names: list[str], tables: Mapping[str, Any], config: Any) -> list[str]:
    """The tables that PEFT adapts when it is asked for these."""
    return list(tables) if names and _are_tied(tables) and getattr(config, "ensure_weight_tying", False) else names


def _trained_whole(tables: Mapping[str, Any], config: Any) -> list[str]:
    saved = tuple(getattr(config, "modules_to_save", None) or ())
    return _with_tied([name for name in tables if name.endswith(saved)], tables, config)


def _train_token_rows(model: Any, config: Any, tokens: Sequence[int], weights: dict[str, Tensor]) -> None:
    """Add tokens to those whose rows an adapter trains, and their present rows to its weights."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not tokens:
        return
    tables = _tables(model)
    embedding, head = tables
    # A table that the adapter changes in another way learns the tokens there, and PEFT cannot wrap it twice.
    targeted = _with_tied([name for name in tables if check_target_module_exists(config, name)], tables, config)
    free = [name for name in tables if name not in targeted + _trained_whole(tables, config)]
    if _are_tied(tables) and embedding in free:
        free = [embedding] if head in free else []  # PEFT gives a tied head the embedding's rows.
    before = getattr(config, "trainable_token_indices", None) or {}
    rows = dict(before) if isinstance(before, dict) else {embedding: before}
    for name in free:
        key = next((key for key in rows if name.endswith(key)), name)
        if new := sorted(set(tokens).intersection(range(len(tables[name].weight))).difference(rows.get(key, ()))):
            rows[key] = [*rows.get(key, ()), *new]
            stored = f"{_PREFIX}{name}.{_TOKEN_ROWS}"
            weights[stored] = torch.cat([weights.get(stored, torch.empty(0)), tables[name].weight[new].float().cpu()])
    config.trainable_token_indices = rows or None


@quiet_transformers()
def load_adapter(model: Any, folder: Path, *, trainable: bool = False, trained_tokens: Sequence[int] = ()) -> Any:
    """Put the adapter in `folder` into its base model, and return PEFT's wrapper of the two.

    The rows of `trained_tokens` in the embedding and the head become part of it, where they are not already.
    """
    from peft import PeftConfig, PeftModel, set_peft_model_state_dict

    weights = read_adapter_weights(folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = PeftConfig.from_pretrained(str(folder))
            config.inference_mode = not trainable
            if config.is_prompt_learning:
                raise ValueError(f"it is {config.peft_type.value}, which has no weights to merge")
            if size := adapter_vocabulary(model, folder, weights):
                model.resize_token_embeddings(size, mean_resizing=False)
            model.has_adapters_tables = _take_tables(model, config, weights)
            _train_token_rows(model, config, trained_tokens, weights)
            wrapper = PeftModel(model, config)
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.float()  # PEFT leaves a whole trained layer in the type of its base.
            result = set_peft_model_state_dict(wrapper, weights)
            # PEFT itself accepts weights that are missing or left over.
            if missing := [name for name in result.missing_keys if ".lora_" in name]:
                raise ValueError(f"it lacks {missing[0]}")
            if result.unexpected_keys:
                raise ValueError(f"the model has no place for {result.unexpected_keys[0]}")
    except Exception as error:  # Each kind of adapter validates with errors of its own.
        raise InputError(
            f"The adapter in {folder} cannot be used with its base model: {error}. "
            f"Give a LoRA adapter whose {ADAPTER_CONFIG} names the model that it was trained on."
        ) from error
    return wrapper


def adapter_vocabulary(base: Any, folder: Path, weights: Mapping[str, Tensor]) -> int | None:
    """How many tokens an adapter needs embeddings for, if its base has another number."""
    own = len(base.get_input_embeddings().weight)
    prefixes = tuple(f"{_PREFIX}{name}." for name in _tables(base))
    whole = [name for name in weights if name.startswith(prefixes) and name.endswith(".weight") and "lora_" not in name]
    rows = read_json(folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    tokens = [token for each in rows.values() for token in each] if isinstance(rows, dict) else rows
    size = max([len(weights[whole[0]]) if whole else own, *(token + 1 for token in tokens)])
    return None if size == own else size


@torch.no_grad()
def _take_tables(model: Any, config: Any, weights: dict[str, Tensor]) -> bool:
    """Move an adapter's frozen copies of the embedding and the head into the model, and tell whether it had any.

    PEFT saves them after a vocabulary has grown, under every name that its wrappers give them.
    """
    tables, has_any = _tables(model), False
    for name, table in tables.items():
        paths = ["base_layer.", "token_adapter.base_layer.", "original_module."]
        for part, own in table.named_parameters():
            weights.pop(f"{_PREFIX}{name}.modules_to_save.{part}", None)
            for path in paths if name in _trained_whole(tables, config) else ["", *paths]:
                if (stored := weights.pop(f"{_PREFIX}{name}.{path}{part}", None)) is not None:
                    own.copy_(stored)
                    has_any = True
    rows = [f"{_PREFIX}{name}.{_TOKEN_ROWS}" for name in tables]
    if _are_tied(tables) and set(rows) <= weights.keys() and torch.equal(*(weights[name] for name in rows)):
        del weights[rows[1]]
    return has_any


def merged(model: Any, folder: Path) -> nn.Module:
    """The model with the adapter in `folder` added into its weights, and nothing of PEFT left in it."""
    wrapper = load_adapter(model, folder)
    tables = list(_tables(model).values())
    if any(hasattr(table, "merge") for table in tables):
        # LoRA on one of a tied pair would otherwise be merged into both.
        for head in (layer for name, layer in linear_layers(tables[1]).items() if "lora_" not in name):
            head.weight = nn.Parameter(head.weight.detach().clone())
    try:
        with warnings.catch_warnings(action="ignore"):
            for layer in model.modules():
                if hasattr(layer, "lora_A") and layer not in tables:
                    _merge_in_fp32(layer)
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


def _merge_in_fp32(layer: Any) -> None:
    """Only this layer is widened, and its sum is rounded once, into the memory that it had."""
    stored = {weight: weight.data for weight in layer.get_base_layer().parameters()}
    layer.float().merge(safe_merge=True)
    for weight, data in stored.items():
        weight.data = data.copy_(weight.data)


def read_adapter_weights(folder: Path) -> dict[str, Tensor]:
    """The weights in an adapter's folder, under PEFT's names."""
    is_pickled = (folder / PICKLED_ADAPTER_WEIGHTS).exists() and not (folder / ADAPTER_WEIGHTS).exists()
    return read_weights_or_bin(folder / (PICKLED_ADAPTER_WEIGHTS if is_pickled else ADAPTER_WEIGHTS))


def adapter_weights(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The adapter's part of a state dict, under the names that it has in PEFT's file."""
    from peft import get_peft_model_state_dict

    weights = get_peft_model_state_dict(model, dict(state), save_embedding_layers=False)
    if getattr(model, "has_adapters_tables", False):
        tables = tuple(f"{name}." for name in _tables(model))
        frozen = (name for name, weight in model.named_parameters() if not weight.requires_grad)
        weights |= {name: state[name] for name in frozen if name.startswith(tables)}
    return {_PREFIX + name.removeprefix(_PREFIX): weight for name, weight in weights.items()}


def store_adapter_only(model: nn.Module) -> None:
    """From now on the model's state dict is PEFT's file, so that nothing saves or loads the frozen weights."""
    state = model.state_dict(keep_vars=True)
    first_names = {id(weight): name for name, weight in reversed(state.items())}
    own_names = {name: first_names[id(weight)] for name, weight in adapter_weights(model, state).items()}
    model.register_state_dict_post_hook(partial(_keep_adapter, own_names))
    model.register_load_state_dict_pre_hook(partial(_restore_names, own_names))
    model.register_load_state_dict_post_hook(partial(_miss_no_frozen, own_names))


def _keep_adapter(own_names: Mapping[str, str], model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    whole = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    kept = set()
    for stored, own in own_names.items():
        if own in whole:
            # PEFT wants a tied weight under each of its names, and a file holds the same tensor only once.
            state[prefix + stored] = whole[own].clone() if own in kept else whole[own]
            kept.add(own)


def _restore_names(own_names: Mapping[str, str], model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for stored, own in own_names.items():
        if prefix + stored in state:
            state[prefix + own] = state.pop(prefix + stored)


def _miss_no_frozen(own_names: Mapping[str, str], model: nn.Module, keys: Any) -> None:
    missing = set(keys.missing_keys)
    keys.missing_keys[:] = [stored for stored, own in own_names.items() if own in missing]


def describe_adapter(model: Any, folder: Path, base: Path) -> None:
    """Write the adapter_config.json with which stock PEFT loads this model's adapter."""
    config = model.peft_config["default"]
    settings = {name: sorted(value) if isinstance(value, set) else value for name, value in config.to_dict().items()}
    write_json(folder / ADAPTER_CONFIG, settings | {"inference_mode": True} | base_reference(base, folder))
