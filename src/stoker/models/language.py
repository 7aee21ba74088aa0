"""Loading, creating and describing causal language models: our GPT where it is exact, else transformers' class."""

import copy
import json
import pickle
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from stoker.models.gpt.config import GPTConfig, from_transformers, to_transformers
from stoker.models.gpt.layers import Linear
from stoker.models.gpt.model import GPT
from stoker.models.huggingface.adapters import adapter_vocabulary, load_adapter, merged, read_adapter_weights
from stoker.models.huggingface.trial import require_causal, runs
from stoker.runtime.adapter_folder import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    BaseRecord,
    base_folder,
    is_adapter,
    tokenizer_folder,
    whole_weight_files,
)
from stoker.runtime.device import HALF_DTYPES, Precision, choose_precision
from stoker.runtime.errors import InputError, require
from stoker.runtime.files import PathLike, read_json, write_json
from stoker.runtime.hub import DESCRIPTION_FILES, NO_DOWNLOADED_CODE, local_folder, quiet_transformers
from stoker.runtime.run_folder import MANIFEST
from stoker.runtime.weights import WEIGHTS_FILE, read_weights, write_weights

GENERATION_CONFIG = "generation_config.json"

# Constant attention masks, which old GPT-2 checkpoints stored beside the weights.
_STORED_MASK = re.compile(r"\.attn\.(masked_)?bias$")
_DROPOUT_OPTION = re.compile(r"dropout(_prob|_rate)?$|pdrop$")
_CONTEXT_OPTIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_UNLIMITED_CONTEXT = 2048
_MOST_BYTES_WIDENED = 1e9
_OVERFLOWING_FP16 = ("gemma3",)


def load_language_model(name_or_folder: PathLike, dropout: float | None = None) -> nn.Module:
    """Load a trained model in fp32 and evaluation mode. No code that comes with a model is ever run.

    Args:
        name_or_folder: A model folder or a Hugging Face name. An adapter comes merged into its base model, and
            quantised weights come dequantised.
        dropout: Replaces the dropout rates in the model's configuration.

    Example:
        >>> model = load_language_model("runs/a/best")
    """
    folder = local_folder(name_or_folder)
    whole = _load_merged(folder, dropout) if is_adapter(folder) else None
    config = (
        from_transformers(whole.config.to_dict(), dropout) if whole else _our_config(folder / "config.json", dropout)
    )
    if config is None:
        return whole or _dequantized(load_with_transformers(folder, dropout), folder)
    with torch.device("meta"):
        model = GPT(config)
    model.load_state_dict(_fitted(whole.state_dict() if whole else read_state(folder), model, folder), assign=True)
    _keep_generation_settings(model, folder)
    return model.eval()


def load_for_inference(folder: Path, device: torch.device, precision: Precision) -> nn.Module:
    """A model as `prepare_for_decoding` leaves it. In half precision, its blocks are never all in fp32 on the way."""
    base = base_folder(folder) if is_adapter(folder) else folder
    in_4bit = BaseRecord.load(folder).load_in_4bit
    # Merging needs the weights dequantised, and a GPU that holds a model in 4 bits may not hold it in 16.
    stays_quantised = (in_4bit or stored_bits(base)) and (base == folder or device.type == "cuda")
    if not stays_quantised and (precision == "fp32" or _our_config(base / "config.json", None)):
        return prepare_for_decoding(load_language_model(folder), device, precision)
    dtype = HALF_DTYPES.get(precision, torch.float32)
    model = load_with_transformers(base, None, dtype if stays_quantised else "auto", in_4bit=in_4bit)
    if not stays_quantised:
        model = _dequantized(model, base)
    _widen_all_but_blocks(model, dtype)
    if base != folder:
        model = load_adapter(model, folder).get_base_model() if stays_quantised else merged(model, folder, dtype)
        _keep_generation_settings(model, folder)
    return prepare_for_decoding(model, device, precision)


def load_frozen(
    folder: Path, precision: Precision | None = None, *, in_4bit: bool = False, dropout: float | None = None
) -> Any:
    """A base model to put an adapter on. It is always transformers' class: our GPT reads some weights directly.

    Without a `precision` all of its weights are in fp32, even those of a model that `stays_in_16_bits`.
    """
    from stoker.models.huggingface.tuning import widen_on_use  # It imports torch's compiler, which takes a second.

    if precision == "fp32" and not in_4bit and stays_in_16_bits(folder):
        model = load_with_transformers(folder, dropout, "auto").requires_grad_(False)
        _widen_all_but_blocks(model, torch.float32)
        return widen_on_use(model)
    model = load_with_transformers(folder, dropout, HALF_DTYPES.get(precision or "", torch.float32), in_4bit=in_4bit)
    return model.requires_grad_(False)


def stays_in_16_bits(folder: Path) -> bool:
    """Whether a frozen model keeps its stored type when it computes in fp32. A small one is faster widened at once."""
    config = read_json(folder / "config.json")
    is_half = config.get("dtype", config.get("torch_dtype")) in ("bfloat16", "float16")
    size = sum(path.stat().st_size for path in whole_weight_files(folder))
    return is_half and not stored_bits(folder) and size > _MOST_BYTES_WIDENED


def stored_bits(folder: Path) -> int | None:
    """The bits of a weight in a model that is stored quantised."""
    if not isinstance(stored := read_json(folder / "config.json").get("quantization_config"), dict):
        return None
    return stored.get("bits") or (4 if stored.get("load_in_4bit") or stored.get("quant_method") == "mxfp4" else 8)


def precision_for(folder: Path, name: str, device: torch.device) -> Precision:
    """As `choose_precision`, but never fp16 for a model that overflows in it."""
    precision = choose_precision(name, device)
    return "fp32" if precision == "fp16" and overflows_in_fp16(folder, is_asked_for=name == "fp16") else precision


def overflows_in_fp16(folder: Path, *, is_asked_for: bool) -> bool:
    """Whether a model's activations outgrow fp16. If the user asked for fp16, that is an error."""
    kind = str(read_json((base_folder(folder) if is_adapter(folder) else folder) / "config.json").get("model_type"))
    overflows = kind.startswith(_OVERFLOWING_FP16)
    if overflows and is_asked_for:
        raise InputError(f"A {kind} model overflows in fp16. Leave out --precision, or give bf16 or fp32.")
    return overflows


def merge_adapter(adapter: Path, target: Path) -> None:
    """Fill `target` with a whole model: the adapter's base with the adapter merged in, and their tokenizer."""
    model = _load_merged(adapter, None)
    for source in (tokenizer_folder(adapter), adapter):
        for path in (path for pattern in DESCRIPTION_FILES for path in source.glob(pattern)):
            if path.name not in (ADAPTER_CONFIG, BASE_RECORD, MANIFEST) and not path.name.endswith(".index.json"):
                shutil.copyfile(path, target / path.name)
    write_weights(model.state_dict(), target / WEIGHTS_FILE)
    describe_language_model(model, target, None)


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
    model = new_language_model(ours, vocab_size) if ours else _new_with_transformers(path, vocab_size, dropout, end_id)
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
        # transformers has a Conv1D of its own, and is not imported here for the sake of a name.
        is_conv1d = type(module).__name__ == "Conv1D"
        if precision != "fp32" and (module is head or is_conv1d or isinstance(module, nn.Linear | Linear)):
            module.to(HALF_DTYPES[precision])
        if is_conv1d and device.type == "cpu":
            # The fast kernels for a few rows need each output's weights side by side in memory.
            weight = module.get_parameter("weight")
            weight.data = weight.data.T.contiguous().T
    return model.to(device).eval().requires_grad_(False)


def context_length(model: Any) -> int:
    """The most tokens that the model reads at once; 2,048 for an architecture that sets no limit."""
    if isinstance(model.config, GPTConfig):
        return model.config.block_size
    limits = (getattr(model.config.get_text_config(), name, None) for name in _CONTEXT_OPTIONS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_CONTEXT)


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


def describe_language_model(model: Any, folder: PathLike, end_id: int | None) -> None:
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
        config.dtype = torch.float32
        if not end_ids(model):
            config.eos_token_id = end
        write_json(Path(folder, "config.json"), _loadable(json.loads(config.to_json_string())))
    write_json(Path(folder, GENERATION_CONFIG), generation)


def _generation_settings(model: Any) -> dict[str, Any]:
    """The content of generation_config.json. Our GPT holds it as it is, so as not to need transformers."""
    settings = getattr(model, "generation_config", None) or {}
    return settings if isinstance(settings, dict) else json.loads(settings.to_json_string())


def _keep_generation_settings(model: Any, folder: Path) -> None:
    """Give the model its folder's, as `from_pretrained` does, so that they are saved with it again."""
    stored = read_json(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else {}
    if isinstance(model, GPT):
        config = read_json((base_folder(folder) if is_adapter(folder) else folder) / "config.json")
        tokens = {name: config[name] for name in ("bos_token_id", "eos_token_id") if config.get(name) is not None}
        cast(Any, model).generation_config = tokens | stored
    elif stored:
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig.from_dict(stored)


def _loadable(config: dict[str, Any]) -> dict[str, Any]:
    """The text part of a larger family, such as Emu3, loads only from inside that family's configuration."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    kinds = [kind for kind, name in CLASSES.items() if [name] == config["architectures"]]
    if config["model_type"] in CLASSES or not kinds:
        return config
    return {"model_type": kinds[0], "architectures": config["architectures"], "text_config": config}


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
    if (folder / WEIGHTS_FILE).exists():
        return read_weights(folder / WEIGHTS_FILE)
    if shards := sorted(folder.glob("model-*.safetensors")):
        return {name: tensor for shard in shards for name, tensor in read_weights(shard).items()}
    if shards := sorted(folder.glob("pytorch_model*.bin")):
        return {name: tensor for shard in shards for name, tensor in _read_pickled(shard).items()}
    raise InputError(f"{folder} has no {WEIGHTS_FILE}. Give a folder that holds a trained model.")


def _read_pickled(path: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (OSError, EOFError, RuntimeError, TypeError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged or holds more than weights. Save the model as safetensors.") from error


def _fitted(stored: dict[str, Tensor], model: GPT, folder: Path) -> dict[str, Tensor]:
    """The stored weights under the model's names, once it is clear that they are this model's."""
    wanted = model.state_dict()
    prefix = f"{model.config.traits.trunk_name}."  # The published GPT-2 files leave it out.
    state = {
        name if name.startswith((prefix, "lm_head.")) else prefix + name: tensor
        for name, tensor in stored.items()
        if not _STORED_MASK.search(name)
    }
    # A second head, such as one for multiple choice or for values, is left out, as transformers leaves it.
    parts = {name.removeprefix(prefix).partition(".")[0] for name in wanted} | {"lm_head"}
    state = {name: tensor for name, tensor in state.items() if name.removeprefix(prefix).partition(".")[0] in parts}
    if model.config.tied and "lm_head.weight" in state:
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
    return {name: state.pop(name).to(torch.float32, copy=True) for name in wanted}


def _transformers_config(path: Path, dropout: float | None) -> Any:
    from transformers import (
        CONFIG_MAPPING,
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoConfig,
    )

    def is_in(classes: Any, kind: object) -> bool:
        """These mappings also hold what the calling program has registered."""
        return isinstance(kind, str) and kind in CONFIG_MAPPING and CONFIG_MAPPING[kind] in classes

    stored = read_json(path)
    kind = stored["model_type"]
    if is_in(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, kind) and not is_in(MODEL_FOR_CAUSAL_LM_MAPPING, kind):
        text = stored.get("text_config")
        is_causal = isinstance(text, dict) and is_in(MODEL_FOR_CAUSAL_LM_MAPPING, text.get("model_type"))
    else:
        is_causal = is_in(MODEL_FOR_CAUSAL_LM_MAPPING, kind)
    if not is_causal:
        raise InputError(
            f"{path} describes a {kind!r} model, which is not a causal language model that transformers has built in. "
            "Choose one that is, such as gpt2, or register your own class with AutoModelForCausalLM.register before "
            "you call stoker from Python. It never runs code that comes with a model."
        )
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # Each architecture validates with errors of its own.
        raise InputError(f"{path} does not describe a model that can be built: {error}") from error
    options = config.get_text_config()
    for name, value in options.to_dict().items():
        if dropout is not None and _DROPOUT_OPTION.search(name) and type(value) in (int, float):
            setattr(options, name, float(dropout))
    if hasattr(options, "rescale_every"):
        options.rescale_every = 0  # RWKV would divide its weights in place for each evaluation, and be saved so.
    return config


def _load_merged(adapter: Path, dropout: float | None) -> Any:
    # An adapter that was trained on rounded weights has learnt to make up for their rounding.
    base = base_folder(adapter)
    model = load_with_transformers(base, dropout, in_4bit=BaseRecord.load(adapter).load_in_4bit)
    model = merged(_dequantized(model, base), adapter)
    _keep_generation_settings(model, adapter)
    return model


@quiet_transformers()
def _dequantized(model: Any, folder: Path) -> Any:
    if not getattr(model, "is_quantized", False):
        return model
    try:
        return model.dequantize().requires_grad_()
    except NotImplementedError as error:
        raise InputError(
            f"The weights in {folder} are quantised in a form that transformers cannot undo, so they can be neither "
            "trained nor merged. Give the model that they were made from."
        ) from error


def _widen_all_but_blocks(model: Any, dtype: torch.dtype) -> None:
    """Put the embedding, the head and the norms in fp32, and experts in `dtype`. Linear layers stay as they are."""
    head = model.get_output_embeddings()
    for module in model.modules():
        is_linear = module is not head and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        for tensor in () if is_linear else (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                is_experts = tensor.ndim == 3 and "Experts" in type(module).__name__
                tensor.data = tensor.data.to(dtype if is_experts else torch.float32)


def _attention_for(config: Any) -> dict[str, Any]:
    """The default attention of transformers 5.17 leaves out a cap on the scores, such as Gemma 2 has."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def _quantisation(config: Any, in_4bit: bool) -> dict[str, Any]:
    """The options of `from_pretrained` for weights that are stored quantised, or are to be as they load."""
    from transformers import BitsAndBytesConfig, Mxfp4Config

    stored = getattr(config, "quantization_config", None)
    if stored and stored.get("quant_method") == "mxfp4":
        # Its kernels come from the Hub, and have no backward pass.
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if in_4bit or (stored and stored.get("quant_method") == "bitsandbytes"):
        require("bitsandbytes", "bitsandbytes")
    if stored:
        return {"device_map": "cpu"}
    if in_4bit:
        return {
            "device_map": "cpu",
            "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        }
    return {}


def _auto_class(config: Any) -> Any:
    """Some families, such as Mistral 3, come only with an image encoder, and run on text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


@quiet_transformers()
def load_with_transformers(
    folder: Path, dropout: float | None, dtype: torch.dtype | Literal["auto"] = torch.float32, *, in_4bit: bool = False
) -> Any:
    """The whole model in a folder as transformers' class, even where our GPT would do. "auto" is the stored type."""
    config = _transformers_config(folder / "config.json", dropout)
    options = _attention_for(config) | _quantisation(config, in_4bit)
    try:
        model, report = _auto_class(config).from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, **NO_DOWNLOADED_CODE, **options
        )
    except Exception as error:  # As above, and the weight readers have theirs.
        raise InputError(f"Cannot load the model in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The weights in {folder} lack {missing[0]}. Give a folder with a whole language model.")
    for layer in model.modules():
        # On a CPU with bf16, bitsandbytes' first pass in eval mode repacks a layer for good, into a form that has no
        # backward pass and that transformers unpacks wrongly.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype = model.config.dtype  # A stored choice was made for another device.
            layer.compute_type_is_set = True
    require_causal(model, folder)
    return model.eval()


@quiet_transformers()
def _new_with_transformers(path: Path, vocab_size: int | None, dropout: float | None, end_id: int | None) -> nn.Module:
    config = _transformers_config(path, dropout)
    vars(config).pop("quantization_config", None)  # It describes stored weights, and these are new.
    options = config.get_text_config()
    ends = getattr(options, "eos_token_id", None)
    ends_alike = end_id is None or end_id in (ends if isinstance(ends, list) else [ends])
    padding = getattr(options, "pad_token_id", None)
    if vocab_size is not None and not (vocab_size == options.vocab_size and ends_alike):
        options.vocab_size = vocab_size
        _forget_token_ids(options, end_id or 0)
    model = _built(config, path)
    if torch.get_default_device().type == "meta":
        return model
    if getattr(options, "pad_token_id", None) != padding and not runs(model, context_length(model)):
        options.pad_token_id = padding  # RoBERTa counts its positions from it, and Reformer fills chunks with it.
        model = _built(config, path)
    require_causal(model, path)
    return model


def _forget_token_ids(options: Any, stand_in: int) -> None:
    """They were another tokenizer's. Some families must have an id, and get `stand_in`."""
    from huggingface_hub.errors import StrictDataclassError

    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        try:
            setattr(options, name, None)
        except StrictDataclassError:
            setattr(options, name, stand_in)


def _built(config: Any, path: Path) -> Any:
    try:
        options = _attention_for(config)
        return _auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False, **options)
    except Exception as error:
        raise InputError(f"{path} does not describe a model that can be built: {error}") from error
