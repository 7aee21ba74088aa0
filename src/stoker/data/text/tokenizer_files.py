"""Reads and writes tokenizers in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from stoker.runtime.adapter_folder import tokenizer_folder
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, read_json, write_json
from stoker.runtime.hub import local_folder
from stoker.runtime.run_folder import RunFolder

END = "<|endoftext|>"
DEFINITION, CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side", "split_special_tokens")
_USUAL_ENDS = (END, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]", "<sep>")
_OLDER_FILES = ("vocab.txt", "vocab.json", "*.model")
_UNSPELLABLE = "\0\uffff"


def load(name_or_folder: PathLike) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """A tokenizer and its settings, among which is always an end token."""
    path = Path(name_or_folder).expanduser()
    if not (path.is_file() and path.suffix.lower() == ".json"):
        folder = local_folder(name_or_folder, weights=False)
        run = RunFolder(folder)
        path = tokenizer_folder(run.best_model() if run.exists() else folder) / DEFINITION
    backend, stated = (_read(path), _stated_settings(path.parent)) if path.exists() else _convert(path.parent)
    config = {key: stated[key] for key in _KEPT_SETTINGS if key in stated}
    for role in _ROLES:
        token = stated.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            config[role] = token
    config["eos_token"] = config.get("eos_token") or _find_end(backend, config, path.parent)
    backend.add_special_tokens([] if _is_special(backend, config["eos_token"]) else [config["eos_token"]])
    return backend, config


def save(backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path) -> None:
    """Write tokenizer.json, and settings that make transformers use it as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DEFINITION).write_text(backend.to_str(), encoding="utf-8")
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # A model's own class would rebuild the pipeline its way.
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / CONFIG, {"pad_token": config["eos_token"]} | config | fixed)


def encoding_backend(
    definition: dict[str, Any], unknown_id: int | None, *, parse_special: bool
) -> tokenizers.Tokenizer:
    """A copy for encoding, in which no character vanishes, and no text yields a special token unless that is asked."""
    model, added = dict(definition["model"]), definition["added_tokens"]
    if model["type"] == "BPE":
        # With no unknown token BPE skips what it cannot spell. With one that is not in the vocabulary, it raises.
        unknown = next((token for token, index in model["vocab"].items() if index == unknown_id), _UNSPELLABLE)
        model |= {"unk_token": unknown, "dropout": None}
    elif model["type"] in ("Unigram", "WordLevel") and not parse_special:
        # These hold special tokens as ordinary entries too, and would match them in text.
        masked = {token["content"]: _UNSPELLABLE + token["content"] for token in added if token["special"]}
        added = [token | {"content": masked.get(token["content"], token["content"])} for token in added]
        if model["type"] == "Unigram":
            model["vocab"] = [[masked.get(token, token), score] for token, score in model["vocab"]]
        else:
            model["vocab"] = {masked.get(token, token): index for token, index in model["vocab"].items()}
            model["unk_token"] = masked.get(model["unk_token"], model["unk_token"])
    changes = {"model": model, "added_tokens": added, "post_processor": None}
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition | changes))
    backend.encode_special_tokens = not parse_special
    return backend


def _read(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library has no error class of its own.
        raise InputError(f"{path} is not a readable tokenizer ({error}). Restore it from a copy.") from error


def _stated_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", CONFIG):
        if (folder / name).is_file():
            settings |= {key: value for key, value in read_json(folder / name).items() if value is not None}
    if (folder / CHAT_TEMPLATE).is_file():
        settings["chat_template"] = (folder / CHAT_TEMPLATE).read_text(encoding="utf-8")
    return settings


def _convert(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Have transformers convert a tokenizer from before tokenizer.json, as most Chinese GPT-2 models have."""
    if not any(any(folder.glob(pattern)) for pattern in _OLDER_FILES):
        raise InputError(f"{folder} holds no tokenizer: it has no {DEFINITION}. Name one with --tokenizer.")
    from transformers import AutoTokenizer, BertTokenizer

    stated = _stated_settings(folder)
    is_bert = (folder / "vocab.txt").is_file() and "tokenizer_class" not in stated
    try:
        loaded = (BertTokenizer if is_bert else AutoTokenizer).from_pretrained(folder, trust_remote_code=False)
        return loaded.backend_tokenizer, stated | loaded.special_tokens_map
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise InputError(
            f"The tokenizer in {folder} cannot be converted ({str(error).strip():.300}). "
            f"Use one that has a {DEFINITION}; stoker runs no code that comes with a model."
        ) from error


def _find_end(backend: tokenizers.Tokenizer, config: dict[str, Any], folder: Path) -> str:
    """The separator of BERT's family, the model's own end token, a token with a usual name, or else a new one."""
    stated = read_json(folder / "config.json").get("eos_token_id") if (folder / "config.json").is_file() else None
    of_model = backend.id_to_token(stated) if isinstance(stated, int) and 0 <= stated < 2**32 else None
    candidates = [config.get("sep_token"), of_model if _is_special(backend, of_model) else None, *_USUAL_ENDS]
    return next((token for token in candidates if token and backend.token_to_id(token) is not None), END)


def _is_special(backend: tokenizers.Tokenizer, content: str | None) -> bool:
    return any(token.special and token.content == content for token in backend.get_added_tokens_decoder().values())
