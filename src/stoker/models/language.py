"""Loading, creating and describing causal language models: our GPT where it is exact, else transformers' class."""

import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from stoker.models.gpt.config import GPTConfig, from_transformers, to_transformers
from stoker.models.gpt.layers import Linear
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.adapters import adapter_vocabulary, is_linear, load_adapter, merged, read_adapter_weights
from stoker.models.huggingface.loading import (
    dequantized,
    is_large,
    load_frozen,
    load_with_transformers,
    loadable,
    new_with_transformers,
    stays_in_16_bits,
    stock_context_length,
    stored_bits,
    stored_half,
)
from stoker.runtime.adapter_folder import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    BaseRecord,
    base_folder,
    is_adapter,
    tokenizer_folder,
    whole_model_folder,
)
from stoker.runtime.device import CPU, HALF_DTYPES, Precision, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, read_json, write_json
from stoker.runtime.hub import DESCRIPTION_FILES, local_folder
from stoker.runtime.run_folder import MANIFEST
from stoker.runtime.weights import WEIGHTS_FILE, read_weights_or_bin, write_weights

GENERATION_CONFIG = "generation_config.json"

# Constant attention masks, which old GPT-2 checkpoints stored beside the weights.
_STORED_MASK = re.compile(r"\.attn\.(masked_)?bias$")
_OVERFLOWING_FP16 = ("gemma3",)


def is_language_model(folder: Path) -> bool:
    """Whether a folder holds a causal language model, or an adapter for one."""
    return is_adapter(folder) or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in class_names_in(folder))


def class_names_in(folder: Path) -> list[str]:
    """What a folder's config.json calls its model: the `model_type` and the `architectures`."""
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return [str(name) for name in (config.get("model_type"), *(config.get("architectures") or ()))]


def load_language_model(
    name_or_folder: PathLike, dropout: float | None = None, *, device: torch.device = CPU, precision: Precision = "fp32"
) -> nn.Module:
    """Load a trained model in evaluation mode. No code that comes with a model is ever run.

    Args:
        name_or_folder: A model folder or a Hugging Face name. An adapter comes merged into its base model, and
            quantised weights come dequantised.
        dropout: Replaces the dropout rates in the model's configuration.
        device: Where the weights go as they are read.
        precision: The type of the weights. Our GPT's are always in fp32.

    Example:
        >>> model = load_language_model("runs/a/best")
    """
    folder = local_folder(name_or_folder)
    base = whole_model_folder(folder)
    if (config := _our_config(base / "config.json", dropout)) and base == folder:
        return _gpt_with(read_state(folder), config, folder).to(device)
    if config:
        model = _load_stock(folder, dropout)
        config = from_transformers(model.config.to_dict(), dropout)  # An adapter may have grown its vocabulary.
        return (_gpt_with(model.state_dict(), config, folder) if config else model).to(device)
    return _load_stock(folder, dropout, precision, device)


def load_for_inference(folder: Path, device: torch.device, precision: Precision, *, in_4bit: bool = False) -> nn.Module:
    """A model as `prepare_for_decoding` leaves it. An adapter is merged, unless that means widening a large base."""
    base, record = whole_model_folder(folder), BaseRecord.load(folder)
    if in_4bit or record.load_in_4bit or stored_bits(base):
        stays_narrow = in_4bit or base == folder or device.type != "cpu" or is_large(base)
    else:
        stays_narrow = precision == "fp32" and stays_in_16_bits(base) and not _our_config(base / "config.json", None)
    if not stays_narrow:
        return prepare_for_decoding(load_language_model(folder, device=device, precision=precision), device, precision)
    in_4bit = in_4bit or record.load_in_4bit
    model = load_frozen(base, precision, device, in_4bit=in_4bit, double_quant=record.double_quant)
    if base != folder:
        load_adapter(model, folder)
        _keep_generation_settings(model, folder)
    return prepare_for_decoding(model, device, precision)


def precision_for_export(folder: Path, asked: Precision | None) -> Precision:
    """The type to load a model in for an export: fp32, except that a large one in 16 bits is not widened unasked."""
    base = whole_model_folder(folder)
    own = stored_half(base) if is_large(base) else None
    return (asked or own) if own else "fp32"


def precision_for(folder: Path, name: str, device: torch.device) -> Precision:
    """As `choose_precision`, but never fp16 for a model that overflows in it."""
    precision = choose_precision(name, device)
    return "fp32" if precision == "fp16" and overflows_in_fp16(folder, is_asked_for=name == "fp16") else precision


def overflows_in_fp16(folder: Path, *, is_asked_for: bool) -> bool:
    """Whether a model's activations outgrow fp16. If the user asked for fp16, that is an error."""
    kind = str(read_json(whole_model_folder(folder) / "config.json").get("model_type"))
    overflows = kind.startswith(_OVERFLOWING_FP16)
    if overflows and is_asked_for:
        raise InputError(f"A {kind} model overflows in fp16. Leave out --precision, or give bf16 or fp32.")
    return overflows


def merge_adapter(adapter: Path, target: Path, precision: Precision = "fp32") -> None:
    """Fill `target` with a whole model: the adapter's base with the adapter merged in, and their tokenizer."""
    model = _load_stock(adapter, None, precision)
    for source in (tokenizer_folder(adapter), adapter):
        for path in (path for pattern in DESCRIPTION_FILES for path in source.glob(pattern)):
            if path.name not in (ADAPTER_CONFIG, BASE_RECORD, MANIFEST) and not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
    write_weights(model.state_dict(), target / WEIGHTS_FILE)
    describe_language_model(model, target, None, precision)


def new_language_model(
    config: GPTConfig | PathLike, vocab_size: int | None = None, dropout: float | None = None, end_id: int | None = None
) -> nn.Module:
    """An untrained model from our configuration, a config.json, or the folder or Hugging Face name that has one.

    `vocab_size` and `end_id` are those of the tokenizer that it is for.
    """
    if isinstance(config, GPTConfig):
        dropout = config.dropout if dropout is None else dropout
        return GPT(replace(config, vocab_size=vocab_size or config.vocab_size, dropout=dropout))
    path = Path(config).expanduser()
    if not path.is_file() and path.suffix != ".json":
        folder = local_folder(config, weights=False)
        if is_adapter(folder):
            return _new_like_adapter(folder, vocab_size, dropout, end_id)
        path = folder / "config.json"
    ours = _our_config(path, dropout)
    model = new_language_model(ours, vocab_size) if ours else new_with_transformers(path, vocab_size, dropout, end_id)
    if vocab_size is None and path.name == "config.json":  # With another vocabulary, its ids would mean other tokens.
        _keep_generation_settings(model, path.parent)
    return model


def _new_like_adapter(adapter: Path, vocab_size: int | None, dropout: float | None, end_id: int | None) -> nn.Module:
    """An untrained model of the shape that the adapter has once it is merged."""
    base = base_folder(adapter)
    model: Any = new_language_model(base, vocab_size, dropout, end_id)
    if vocab_size is None and (size := adapter_vocabulary(model, adapter, read_adapter_weights(adapter))):
        if not isinstance(model, GPT):
            model.resize_token_embeddings(size, mean_resizing=False)
            return model
        model = new_language_model(model.config, size)
        _keep_generation_settings(model, base)
    return model


def prepare_for_decoding(model: nn.Module, device: torch.device, precision: Precision) -> nn.Module:
    """Move a model that will not be trained again to `device`, and store its matrices in `precision`.

    Decoding one token reads every weight once and does little else, so half the bytes take about half the time.
    Autocast alone would instead convert every weight anew for every token. Call the model under autocast as usual.
    """
    head = model.get_output_embeddings()  # type: ignore[operator]
    for module in model.modules():
        if precision != "fp32" and (module is head or is_linear(module) or isinstance(module, Linear)):
            module.to(HALF_DTYPES[precision])
        if type(module).__name__ == "Conv1D" and device.type == "cpu":
            # The fast kernels for a few rows need each output's weights side by side in memory.
            weight = module.get_parameter("weight")
            weight.data = weight.data.T.contiguous().T
    return model.to(device).eval().requires_grad_(False)


def context_length(model: Any) -> int:
    """The most tokens that the model reads at once; 2,048 for an architecture that sets no limit."""
    return model.config.block_size if isinstance(model.config, GPTConfig) else stock_context_length(model.config)


def vocabulary_size(model: Any) -> int:
    """How many token ids the model has embeddings for."""
    embedding = model.get_input_embeddings()
    # PEFT's wrapper for trained tokens computes its weight, which it cannot do from shards.
    weight = getattr(embedding, "original_module", embedding).weight
    return getattr(weight, "ds_shape", weight.shape)[0]  # Under ZeRO-3 the weight itself is empty.


def end_ids(model: Any) -> list[int]:
    """The tokens that end a text according to the model's folder, such as a chat model's end of turn."""
    stated = _generation_settings(model).get("eos_token_id")
    known = range(vocabulary_size(model))
    return [
        token for token in (stated if isinstance(stated, list) else [stated]) if type(token) is int and token in known
    ]


def describe_language_model(model: Any, folder: PathLike, end_id: int | None, precision: Precision = "fp32") -> None:
    """Write the config.json and generation_config.json with which stock transformers loads this model's weights.

    `end_id` is added to the end tokens that the model came with.
    """
    ends = list(dict.fromkeys([*end_ids(model), *([] if end_id is None else [end_id])]))
    end = ends if len(ends) > 1 else next(iter(ends), None)
    generation = _generation_settings(model) | {"eos_token_id": end}
    if isinstance(model.config, GPTConfig):
        generation = {"bos_token_id": end_id, "pad_token_id": end_id} | generation
        # No padding id: transformers would stop training that token's embedding.
        tokens = {"bos_token_id": generation["bos_token_id"], "eos_token_id": end, "pad_token_id": None}
        write_json(Path(folder, "config.json"), to_transformers(model.config) | tokens)
    else:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]  # Sharding swaps in a subclass.
        config.dtype = HALF_DTYPES.get(precision, torch.float32)
        if not end_ids(model):
            config.eos_token_id = end
        write_json(Path(folder, "config.json"), loadable(json.loads(config.to_json_string())))
    write_json(Path(folder, GENERATION_CONFIG), generation)


def _generation_settings(model: Any) -> dict[str, Any]:
    """The content of generation_config.json. Our GPT holds it as it is, so as not to need transformers."""
    settings = getattr(model, "generation_config", None) or {}
    return settings if isinstance(settings, dict) else json.loads(settings.to_json_string())


def _keep_generation_settings(model: Any, folder: Path) -> None:
    """Give the model its folder's, as `from_pretrained` does, so that they are saved with it again."""
    stored = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    if isinstance(model, GPT):
        config = read_json(whole_model_folder(folder) / "config.json")
        tokens = {name: config[name] for name in ("bos_token_id", "eos_token_id") if config.get(name) is not None}
        cast(Any, model).generation_config = tokens | stored
    elif stored:
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig.from_dict(stored)


def _our_config(path: Path, dropout: float | None) -> GPTConfig | None:
    stored = read_json(path)
    if not isinstance(stored.get("model_type"), str):
        raise InputError(
            f'{path} has no "model_type", so it describes no model. Give the config.json of a model folder.'
        )
    try:
        return from_transformers(stored, dropout)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not describe a model that can be built: {error}") from error


def read_state(folder: Path) -> dict[str, Tensor]:
    """The weights in a model folder as they are stored, in one file or in several."""
    for pattern in (WEIGHTS_FILE, "model-*.safetensors", "pytorch_model*.bin"):
        if paths := sorted(folder.glob(pattern)):
            return {name: tensor for path in paths for name, tensor in read_weights_or_bin(path).items()}
    raise InputError(f"{folder} has no {WEIGHTS_FILE}. Give a folder that holds a trained model.")


def _load_stock(folder: Path, dropout: float | None, precision: Precision = "fp32", device: torch.device = CPU) -> Any:
    """Transformers' class, dequantised and with any adapter merged in."""
    base, dtype = whole_model_folder(folder), HALF_DTYPES.get(precision, torch.float32)
    # An adapter that was trained on rounded weights has learnt to make up for their rounding.
    record = BaseRecord() if base == folder else BaseRecord.load(folder)
    model = load_with_transformers(
        base, dropout, dtype, device, in_4bit=record.load_in_4bit, double_quant=record.double_quant
    )
    model = dequantized(model, base)
    if base != folder:
        model = merged(model, folder)
        _keep_generation_settings(model, folder)
    return model


def _gpt_with(stored: dict[str, Tensor], config: GPTConfig, folder: Path) -> GPT:
    """Our GPT with the stored weights, once it is clear that they are this model's."""
    with torch.device("meta"):
        model = GPT(config)
    wanted = model.state_dict()
    prefix = f"{config.traits.trunk_name}."  # The published GPT-2 files leave it out.
    state = {
        name if name.startswith((prefix, "lm_head.")) else prefix + name: tensor
        for name, tensor in stored.items()
        if not _STORED_MASK.search(name)
    }
    # A second head, such as one for multiple choice or for values, is left out, as transformers leaves it.
    parts = {name.removeprefix(prefix).partition(".")[0] for name in wanted} | {"lm_head"}
    state = {name: tensor for name, tensor in state.items() if name.removeprefix(prefix).partition(".")[0] in parts}
    if config.tied and "lm_head.weight" in state:
        embedding, head = next(iter(wanted)), state.pop("lm_head.weight")
        if not torch.equal(state.setdefault(embedding, head), head):
            raise InputError(
                f"{folder} has a head that differs from its embedding, though config.json ties them. "
                'Set "tie_word_embeddings" to false there.'
            )
    for name in sorted(wanted.keys() | state.keys()):
        found, needed = (tuple(side[name].shape) if name in side else "absent" for side in (state, wanted))
        if found != needed:
            raise InputError(
                f"The weights in {folder} do not fit its config.json: {name} is {found} and should be {needed}. "
                "Use the two files that were saved together."
            )
    # Copied, because what was read may be a mapping of a file that training goes on to replace.
    model.load_state_dict({name: state.pop(name).to(torch.float32, copy=True) for name in wanted}, assign=True)
    _keep_generation_settings(model, folder)
    return model.eval()
