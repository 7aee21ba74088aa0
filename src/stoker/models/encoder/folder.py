"""Reads and writes sentence-transformers' folder format, without that library."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stoker.models.encoder.defaults import SMALL_ENGLISH
from stoker.models.encoder.model import POOLINGS, Dense, Encoder, Head, Normalize
from stoker.models.encoder.tokens import TextReader
from stoker.runtime.errors import InputError
from stoker.runtime.files import read_json, write_json
from stoker.runtime.hub import NO_DOWNLOADED_CODE, name_and_commit, quiet_transformers
from stoker.runtime.run_folder import CONFIG
from stoker.runtime.weights import WEIGHTS_FILE, frozen_file_of, read_weights, read_weights_or_bin, write_weights

MODULES = "modules.json"
_READING = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
ENCODER_FILES = (MODULES, _READING, _PROMPTS, f"[0-9]*_*/{CONFIG}", f"[0-9]*_*/{WEIGHTS_FILE}", "[0-9]*_*/*.bin")
"""For `ModelKind.own_files`."""

_POOLING_KEYS = {mode: mode for mode in POOLINGS} | {"cls": "cls_token"}
_POOLING_KEYS |= {mode: f"{mode}_tokens" for mode in ("max", "mean", "weightedmean")}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
_E5 = re.compile(r"(^|[/_-])e5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "document": "passage: ", "passage": "passage: "}
_USUAL_LENGTH = 512


@quiet_transformers()
def load_encoder(folder: Path) -> Encoder:
    """The encoder in a model folder, in fp32 and on the CPU. A plain one from transformers gets mean pooling."""
    modules = _modules(folder)
    backbone = _load_backbone(folder)
    encoder = Encoder(backbone, _load_reader(folder, backbone), ("mean",))
    for kind, path in modules[1:]:
        if kind == "Pooling":
            encoder.pooling = _load_pooling(folder / path, encoder.reader)
        elif kind == "Dense":
            encoder.append(_load_dense(folder, path))
        else:
            encoder.append(Normalize())
    try:
        encoder.choose_path()
    except Exception as error:  # Each architecture has its own.
        raise InputError(f"The model in {folder} cannot encode text ({error}). Give a text encoder.") from error
    return encoder.eval()


@quiet_transformers()
def describe_encoder(encoder: Encoder, folder: Path) -> None:
    """Make a model folder of one that holds the encoder's state dict."""
    reader = encoder.reader
    encoder.config.architectures = [type(encoder.backbone).__name__]
    encoder.config.save_pretrained(folder)
    reader.tokenizer.model_max_length = reader.max_length
    reader.tokenizer.save_pretrained(folder)
    write_json(folder / _READING, {"max_seq_length": reader.max_length, "do_lower_case": reader.lower_case})
    prompts = {"prompts": reader.prompts, "default_prompt_name": reader.default_prompt_name}
    write_json(folder / _PROMPTS, prompts | {"similarity_fn_name": "cosine", "windows": reader.windows})

    # These older keys are the ones that every release of sentence-transformers reads.
    pooling = {f"pooling_mode_{key}": mode in encoder.pooling for mode, key in _POOLING_KEYS.items()}
    if list(encoder.pooling) != [mode for mode in POOLINGS if mode in encoder.pooling]:
        pooling = {"pooling_mode": encoder.pooling}  # type: ignore[dict-item]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    write_json(folder / "1_Pooling" / CONFIG, {"word_embedding_dimension": encoder.config.hidden_size, **pooling})
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    for path in encoder.after_pooling:
        kinds[path] = "Normalize"
        if isinstance(layer := encoder.get_submodule(path), Dense):
            kinds[path] = "Dense"
            _describe_dense(layer, folder, path)
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(kinds.items())
    ]
    write_json(folder / MODULES, modules)


def finish_encoder_copy(source: Path, copy: Path) -> None:
    """Make a copied folder mean to the stock libraries what `source` means to stoker."""
    if lacks_its_prefixes(source):
        describe_encoder(load_encoder(source), copy)
    # A run has the later layers in its main file too, where transformers reports them as unexpected.
    if doubled := tuple(f"{path}." for kind, path in _modules(source) if kind == "Dense" and _weights_of(path, source)):
        state = read_weights(source / WEIGHTS_FILE)
        write_weights({name: state[name] for name in state if not name.startswith(doubled)}, copy / WEIGHTS_FILE)


def lacks_its_prefixes(folder: Path) -> bool:
    """E5 was trained with prefixes that only its card tells of. A folder that stoker wrote says what it needs."""
    options = read_json(folder / _PROMPTS) if (folder / _PROMPTS).exists() else {}
    if "windows" in options or any((options.get("prompts") or {}).values()):
        return False
    names = ((name_and_commit(folder) or (folder.resolve().name,))[0], read_json(folder / CONFIG).get("_name_or_path"))
    return any(_E5.search(str(name)) for name in names)


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder."""
    if not (folder / MODULES).exists():
        return []
    try:
        listed = [(each["type"], each["path"]) for each in json.loads((folder / MODULES).read_bytes())]
        modules = [(re.sub(r"^sentence_transformers\..*\.", "", kind), path) for kind, path in listed]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{folder / MODULES} is damaged ({error}). Download or copy the model again.") from error
    kinds = " ".join(kind for kind, _ in modules)
    is_inside = all(re.fullmatch(r"[\w-]*", str(path)) for _, path in modules)
    if not (re.fullmatch(r"Transformer Pooling( Dense| Normalize)*", kinds) and is_inside) or modules[0][1]:
        raise InputError(
            f"The model in {folder} is made of: {kinds}. stoker reads a Transformer in the folder itself, and Pooling, "
            "Dense and Normalize in its subfolders, and never runs code that comes with a model. Choose another."
        )
    return modules


def _load_backbone(folder: Path) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING, AutoConfig

    if (kind := read_json(folder / CONFIG).get("model_type")) not in CONFIG_MAPPING:
        raise InputError(
            f"{folder} holds a {kind!r} model, which is not a text encoder that transformers has built in. stoker "
            f"never runs code that comes with a model. Choose another, such as {SMALL_ENGLISH}."
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        has_encoder = type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING  # As T5, whose decoder is left out.
        model_class = (MODEL_FOR_TEXT_ENCODING_MAPPING if has_encoder else MODEL_MAPPING)[type(config)]
        is_split = frozen_file_of(folder / WEIGHTS_FILE)  # A checkpoint's frozen weights lie in its run folder.
        backbone, report = model_class.from_pretrained(
            None if is_split else folder,
            state_dict=read_weights(folder / WEIGHTS_FILE) if is_split else None,
            config=config,
            dtype=torch.float32,
            output_loading_info=True,
            **NO_DOWNLOADED_CODE,
        )
    except Exception as error:  # Each architecture and each weight reader has its own.
        raise InputError(f"Cannot load a text encoder from {folder}: {error}") from error
    for name, weight in backbone.named_parameters():
        is_missing = name in report["missing_keys"]
        if name.startswith("pooler"):  # Nothing reads it.
            weight.requires_grad_(False)
            if is_missing:
                weight.zero_()
        elif is_missing:
            raise InputError(f"The weights in {folder} lack {name}. Give a folder with a whole text encoder.")
    return backbone


def _load_reader(folder: Path, backbone: Any) -> TextReader:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, padding_side="right")
    except Exception as error:
        raise InputError(f"Cannot load a tokenizer from {folder}: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing.
        raise InputError(f"{folder} has no tokenizer. Save the model's own into it, with `save_pretrained`.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    reading, options = (read_json(folder / name) if (folder / name).exists() else {} for name in (_READING, _PROMPTS))

    limit = getattr(backbone.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        limit -= table.padding_idx + 1  # type: ignore[union-attr]  # RoBERTa counts its positions from there.
    length = reading.get("max_seq_length") or tokenizer.model_max_length
    if limit <= 0:
        limit = length if length < 2**20 else _USUAL_LENGTH

    prompts = dict(_E5_PROMPTS) if lacks_its_prefixes(folder) else options.get("prompts") or {}
    return TextReader(
        tokenizer,
        min(length, limit),
        limit,
        options.get("windows", 1),
        prompts,
        options.get("default_prompt_name"),
        bool(reading.get("do_lower_case")),
    )


def _load_pooling(folder: Path, reader: TextReader) -> tuple[str, ...]:
    config = read_json(folder / CONFIG)
    modes = config.get("pooling_mode") or [
        mode for mode, key in _POOLING_KEYS.items() if config.get(f"pooling_mode_{key}")
    ]
    modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
    if set(modes) - set(POOLINGS) or (config.get("include_prompt") is False and any(reader.prompts.values())):
        raise InputError(f"stoker lacks the pooling that {folder / CONFIG} describes. Choose another model.")
    return modes


def _load_dense(folder: Path, path: str) -> Dense:
    config = read_json(folder / path / CONFIG)
    activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
    if not activation or config.get("use_residual"):
        raise InputError(f"stoker lacks the layer that {folder / path / CONFIG} describes. Choose another model.")
    own = folder / path / WEIGHTS_FILE
    weights = _weights_of(path, folder) or read_weights_or_bin(
        own if own.exists() else own.with_name("pytorch_model.bin")
    )
    try:
        sizes = config["in_features"], config["out_features"]
        layer = Head(*sizes) if path.endswith("_Head") else Dense(*sizes, config.get("bias", True), activation())
        layer.load_state_dict(dict(layer.named_buffers()) | weights)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{folder / path} is damaged ({error}). Download or copy the model again.") from error
    return layer


def _describe_dense(layer: Dense, folder: Path, path: str) -> None:
    activation = type(layer.activation)
    config = {"in_features": layer.linear.in_features, "out_features": layer.linear.out_features}
    kind = {
        "bias": layer.linear.bias is not None,
        "activation_function": f"{activation.__module__}.{activation.__name__}",
    }
    (folder / path).mkdir(exist_ok=True)
    write_json(folder / path / CONFIG, config | kind)
    # The folder's weights need not be the module's: they may be averaged, or gathered from shards.
    if weights := _weights_of(path, folder):
        temperature = weights.pop("temperature", 1)
        write_weights({name: weight / temperature for name, weight in weights.items()}, folder / path / WEIGHTS_FILE)


def _weights_of(path: str, folder: Path) -> dict[str, Tensor]:
    """Those of one layer, if the folder's main file has them, as it does where stoker wrote it."""
    state = read_weights(folder / WEIGHTS_FILE) if (folder / WEIGHTS_FILE).exists() else {}
    return {name.removeprefix(f"{path}."): weight for name, weight in state.items() if name.startswith(f"{path}.")}
