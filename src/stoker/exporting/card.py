"""A model card, from the record of the run that made the model. No path of this machine goes into it."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from stoker.model_kind import ModelKind
from stoker.models.language import read_state
from stoker.runtime import console
from stoker.runtime.adapter_folder import is_adapter
from stoker.runtime.errors import InputError
from stoker.runtime.hub import downloaded_name
from stoker.runtime.run_folder import RunFolder

_DATA = {"Training data": ("train_file", "data_path", "data"), "Validation data": ("val_file",)}
_SETTINGS = (
    *("architecture", "n_layer", "n_head", "n_embd", "n_inner", "block_size", "input_size", "freeze_backbone"),
    *("lora_rank", "lora_alpha", "load_in_4bit", "train_on", "dpo_beta"),
    *("global_batch_size", "optimizer", "learning_rate", "scheduler", "warmup_steps", "weight_decay", "dropout"),
    *("precision", "seed"),
)
_MOST_NAMES = 50


def model_card(title: str, exported: ModelKind, stored: Path) -> str:
    """The README.md of an exported model. `stored` is where it was kept: in a run, that tells which step it is."""
    stored = stored.resolve()
    run = RunFolder(stored.parent)
    config = run.config() if run.exists() else {}
    base = _base_model(config)
    hub_base = downloaded_name(base) if base else None
    header = {
        "pipeline_tag": exported.pipeline_tag,
        "base_model": hub_base,
        "tags": ["stoker"],
    }
    parts = [
        "---\n" + yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False) + "---",
        f"# {_code(title)}",
    ]
    if config:
        summary = _summary(run)
        if is_adapter(stored):  # The run counted the adapter's too.
            summary["parameters"] = sum(tensor.numel() for tensor in set(read_state(exported.stored).values()))
        step = _step_of(stored.name, summary)
        facts = _facts(config, summary, step, hub_base or (base and _last_part(base)))
        parts += [_table(["", ""], facts), *_scores(config, summary, step), "## Settings", _settings(config, summary)]
    else:
        parts.append("Exported with stoker from a model that is not part of a run, so its training is not on record.")
    return "\n\n".join([*parts, *exported.card_sections()]) + "\n"


def names_section(title: str, names: Sequence[str]) -> list[str]:
    return [f"## {title}", _names(list(names))]


def _summary(run: RunFolder) -> dict[str, Any]:
    """A damaged record must not keep a sound model from being exported."""
    try:
        return run.summary()
    except InputError as error:
        console.warn(f"The model card has no scores. {error}")
        return {}


def _base_model(config: dict[str, Any]) -> str | None:
    named = config.get("pretrained_model") or config.get("model")
    # These name a layout, whose published weights are taken only on request.
    layout = "gpt2" if named == "gpt2" and config.get("job") == "classify" else config.get("model_size")
    if layout and not config.get("pretrained_model"):
        return None if config.get("from_scratch") else layout
    return named if isinstance(named, str) and named != "convnet" else None


def _step_of(name: str, summary: dict[str, Any]) -> int | None:
    if found := re.fullmatch(r"checkpoint-(\d+)", name):
        return int(found[1])
    if name == "best" and summary.get("best_evaluation"):
        return summary["best_evaluation"].get("step")
    return summary.get("step") if name in ("best", "final") and summary.get("status") == "finished" else None


def _facts(config: dict[str, Any], summary: dict[str, Any], step: int | None, base: str | None) -> list[list[str]]:
    job = f"stoker {config['job']}" if config["job"] != "fit" else "Trainer.fit"
    facts = [
        ["Trained by", f"{_code(job)}, version {config.get('versions', {}).get('stoker', 'unknown')}"],
        ["Base model", _code(base) if base else "None on record"],
    ]
    for label, keys in _DATA.items():
        if given := next((config[key] for key in keys if config.get(key)), None):
            facts.append(
                [label, _names([_last_part(path) for path in (given if isinstance(given, list) else [given])])]
            )
    if summary.get("parameters"):
        facts.append(["Parameters", f"{summary['parameters']:,}"])
    if step is not None:
        facts.append(
            ["Updates", f"{step:,}" + (", with those of the run that it forked" if config.get("parent") else "")]
        )
    return facts


def _scores(config: dict[str, Any], summary: dict[str, Any], step: int | None) -> list[str]:
    """Only scores of these very weights stand under "This model"."""
    evaluations = (summary.get(name) or {} for name in ("best_evaluation", "last_evaluation"))
    own = [scores for scores in evaluations if step is not None and scores.get("step") == step]
    if not own:
        return ["## Scores", "The run has none for these weights. `stoker evaluate` gives them."]
    columns = {"This model": own[0] | own[-1]}
    if summary.get("first_evaluation"):
        columns = {"Before training": summary["first_evaluation"]} | columns
    numbers = [name for name, value in columns["This model"].items() if isinstance(value, int | float)]
    names = [name for name in numbers if name not in ("step", "count")]
    rows = [[_code(name), *(_score(name, scores.get(name)) for scores in columns.values())] for name in names]
    scope = "On the run's validation data."
    if "chrf" in names and config["job"] == "finetune" and (most := config.get("max_scored")):
        scope += f" `exact_match`, `chrf` and `ended` are from answers to at most {most:,} of its rows."
    return ["## Scores", scope, _table(["", *columns], rows)]


def _settings(config: dict[str, Any], summary: dict[str, Any]) -> str:
    had_effect = {
        "lora_alpha": config.get("lora_rank"),
        "dpo_beta": "preference_accuracy" in (summary.get("last_evaluation") or {}),
    }
    names = [name for name in _SETTINGS if config.get(name) is not None and had_effect.get(name, True)]
    return _table(["", ""], [[_code(name), _code(str(config[name]))] for name in names])


def _last_part(path: str) -> str:
    """A file's or folder's own name. The run may have been made on either kind of system."""
    parts = PureWindowsPath(re.sub(r"\?\w+=.*", "", str(path)))  # A link's query may hold a key.
    return parts.name if parts.name not in ("", "..", "~") else "a folder"


def _names(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(_code(str(name)) for name in names[:_MOST_NAMES]) + more


def _score(name: str, value: Any) -> str:
    return console.score(name, value) if isinstance(value, int | float) else ""


def _code(text: str) -> str:
    """A code span, in which a user's text stays text."""
    text = " ".join(text.split())
    if "`" not in text:
        return f"`{text}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", text))))
    return f"{fence} {text} {fence}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
