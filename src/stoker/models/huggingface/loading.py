"""Loading and creating a causal language model as transformers' class, in fp32, in 16 bits or quantised."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stoker.models.huggingface.trial import require_causal, runs, trial_rows, widened_linear
from stoker.runtime.adapter_folder import whole_weight_files
from stoker.runtime.device import CPU, HALF_DTYPES, Precision
from stoker.runtime.errors import InputError, require
from stoker.runtime.files import read_json
from stoker.runtime.hub import NO_DOWNLOADED_CODE, quiet_transformers
from stoker.runtime.randomness import forked_random

_DROPOUT_OPTION = re.compile(r"dropout(_prob|_rate)?$|pdrop$")
_CONTEXT_OPTIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_UNLIMITED_CONTEXT = 2048
_MOST_BYTES_WIDENED = 1e9
_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3")
_STORED_HALVES: dict[object, Precision] = {"bfloat16": "bf16", "float16": "fp16"}


@quiet_transformers()
def load_with_transformers(
    folder: Path,
    dropout: float | None,
    dtype: torch.dtype | Literal["auto"] = torch.float32,
    device: torch.device = CPU,
    *,
    in_4bit: bool = False,
    double_quant: bool = True,
) -> Any:
    """The whole model in a folder as transformers' class, even where our GPT would do. "auto" is the stored type.

    Each weight goes from its file to the device, and is converted or quantised on the way.
    """
    config = _transformers_config(folder / "config.json", dropout)
    options = _attention_for(config) | _quantisation(config, in_4bit, double_quant)
    if device != CPU or in_4bit or stored_bits(folder):  # Unasked, a quantiser would take the first GPU.
        # transformers copies with several threads, which crashes MPS. A Mac has only the one memory anyway.
        options["device_map"] = CPU if device.type == "mps" else device
    try:
        model, report = _auto_class(config).from_pretrained(
            folder, config=config, dtype=dtype, output_loading_info=True, **NO_DOWNLOADED_CODE, **options
        )
    except Exception as error:  # Each architecture and each reader of weights has errors of its own.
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
    require_causal(model.to(device) if device.type == "mps" else model, folder)
    return model.eval()


def load_frozen(
    folder: Path,
    precision: Precision | None = None,
    device: torch.device = CPU,
    *,
    in_4bit: bool = False,
    double_quant: bool = True,
    dropout: float | None = None,
) -> Any:
    """A base model to put an adapter on. It is always transformers' class: our GPT reads some weights directly.

    Without a `precision` all of its weights are in fp32, even those of a model that `stays_in_16_bits`.
    """
    if precision == "fp32" and not in_4bit and stays_in_16_bits(folder):
        return _widen_on_use(load_with_transformers(folder, dropout, "auto", device).requires_grad_(False))
    dtype = HALF_DTYPES.get(precision or "", torch.float32)
    model = load_with_transformers(folder, dropout, dtype, device, in_4bit=in_4bit, double_quant=double_quant)
    return model.requires_grad_(False)


def is_llama_like(module: nn.Module, part: str) -> bool:
    """Whether it is transformers' class for this `part`, such as "Attention", in a family that our kernels compute."""
    kind = type(module)
    return kind.__module__.startswith("transformers.") and kind.__name__ in [name + part for name in _LLAMA_LIKE]


def is_large(folder: Path) -> bool:
    """Whether a model is too large to widen as a whole. A small one is faster, or more exact, that way."""
    size = sum(path.stat().st_size for path in whole_weight_files(folder))
    return size * 16 / (stored_bits(folder) or 16) > _MOST_BYTES_WIDENED


def stored_half(folder: Path) -> Precision | None:
    """The 16-bit type that a model is stored in, or was quantised from."""
    config = read_json(folder / "config.json")
    return _STORED_HALVES.get(str(config.get("dtype", config.get("torch_dtype"))))


def stays_in_16_bits(folder: Path) -> bool:
    """Whether a frozen model keeps its stored type when it computes in fp32."""
    return bool(stored_half(folder)) and not stored_bits(folder) and is_large(folder)


def stored_bits(folder: Path) -> int | None:
    """The bits of a weight in a model that is stored quantised and stays so, which one in MXFP4 does not."""
    stored = read_json(folder / "config.json").get("quantization_config")
    if not isinstance(stored, dict) or stored.get("quant_method") == "mxfp4":
        return None
    return stored.get("bits") or (4 if stored.get("load_in_4bit") else 8)


@quiet_transformers()
def dequantized(model: Any, folder: Path) -> Any:
    """The model with weights in floating point, if they were quantised."""
    if not getattr(model, "is_quantized", False):
        return model
    try:
        return model.dequantize().requires_grad_()
    except NotImplementedError as error:
        raise InputError(
            f"The weights in {folder} are quantised in a form that transformers cannot undo, so they can be neither "
            "trained nor merged. Give the model that they were made from."
        ) from error


def _widen_on_use(model: Any) -> Any:
    """The frozen model in fp32, but for the linear layers of its blocks, which are widened one at a time."""
    head = model.get_output_embeddings()
    for module in model.modules():
        if type(module) is nn.Linear and module is not head:
            module.forward = partial(_widened, module)  # type: ignore[method-assign]
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.float()
    try:
        with forked_random(), torch.no_grad():
            model(input_ids=trial_rows(model), use_cache=False)
    except RuntimeError:  # The family reads some of those weights itself.
        return model.float()
    return model


def _widened(layer: nn.Linear, x: Tensor) -> Tensor:
    output = _WidenedProduct.apply(x.float(), layer.weight)
    return output if layer.bias is None else output + layer.bias


class _WidenedProduct(torch.autograd.Function):
    """`x @ weight.T` for a frozen weight. Autograd would keep its widened copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return widened_linear(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return grad @ weight.to(grad.dtype), None


@quiet_transformers()
def new_with_transformers(path: Path, vocab_size: int | None, dropout: float | None, end_id: int | None) -> nn.Module:
    """An untrained model from the config.json at `path`, for a tokenizer with this size and end token."""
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
    if getattr(options, "pad_token_id", None) != padding and not runs(model, stock_context_length(model.config)):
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


def stock_context_length(config: Any) -> int:
    """The most tokens that such a model reads at once; 2,048 for an architecture that sets no limit."""
    limits = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_OPTIONS)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_CONTEXT)


def loadable(config: dict[str, Any]) -> dict[str, Any]:
    """The text part of a larger family, such as Emu3, loads only from inside that family's configuration."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

    kinds = [kind for kind, name in CLASSES.items() if [name] == config["architectures"]]
    if config["model_type"] in CLASSES or not kinds:
        return config
    return {"model_type": kinds[0], "architectures": config["architectures"], "text_config": config}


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
    kind = stored.get("model_type")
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


def _attention_for(config: Any) -> dict[str, Any]:
    """The default attention of transformers 5.17 leaves out a cap on the scores, such as Gemma 2 has."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def _quantisation(config: Any, in_4bit: bool, double_quant: bool) -> dict[str, Any]:
    """The options of `from_pretrained` for weights that are stored quantised, or are to be as they load."""
    from transformers import BitsAndBytesConfig, Mxfp4Config

    stored = getattr(config, "quantization_config", None)
    if stored and stored.get("quant_method") == "mxfp4":
        if in_4bit:
            raise InputError("This model's experts are in MXFP4, and load in 16 bits only. Leave out --load-in-4bit.")
        # Its kernels come from the Hub, and have no backward pass.
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if in_4bit or (stored and stored.get("quant_method") == "bitsandbytes"):
        require("bitsandbytes", "bitsandbytes")
    if stored or not in_4bit:
        return {}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double_quant)
    return {"quantization_config": nf4}


def _auto_class(config: Any) -> Any:
    """Some families, such as Mistral 3, come only with an image encoder, and run on text alone."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
