"""A model card, from the record of the run that made the model. No path of this machine goes into it."""

import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, get_args, get_origin, get_type_hints

import yaml

from stoker import registry
from stoker.model_kind import ModelKind
from stoker.models.language import read_state
from stoker.options import Option
from stoker.reporting.history import best_scores, scores_in, settings_in_effect
from stoker.reporting.paths import PathRemover
from stoker.run.identity import FIT
from stoker.runtime import console
from stoker.runtime.adapter_folder import is_adapter
from stoker.runtime.errors import InputError
from stoker.runtime.hub import downloaded_name
from stoker.runtime.run_folder import RunFolder, config_of_run

CARD = "README.md"
_MOST_NAMES = 50


def model_card(title: str, exported: ModelKind, stored: Path) -> str:
    """The README.md of an exported model. `stored` is where it was kept: in a run, that tells which step it is."""
    stored = stored.resolve()
    if (stored / CARD).is_file() and not is_adapter(stored):  # It keeps the card that it has.
        own = (stored / CARD).read_text(encoding="utf-8", errors="replace")
        return PathRemover([str(stored), *re.findall(r"(?m)^base_model: *(.*)", own)]).clean(own, only_known=True)
    config = config_of_run(stored)
    hub_base = downloaded_name(base) if (base := _base_model(config)) else None
    remover = PathRemover(config)
    config = remover.clean(config)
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
        summary = remover.clean(_summary(RunFolder(stored.parent)))
        if is_adapter(stored):  # The run counted the adapter's too.
            summary["parameters"] = sum(tensor.numel() for tensor in set(read_state(exported.stored).values()))
        step = _step_of(stored.name, summary)
        facts = _facts(config, summary, step, hub_base or _base_model(config))
        parts += [_table(["", ""], facts), *_scores(config, summary, step), *_settings(config, summary)]
    else:
        parts.append("Exported with stoker from a model that is not part of a run, so its training is not on record.")
    return "\n\n".join([*parts, *exported.card_sections()]) + "\n"


def names_section(title: str, names: Sequence[str]) -> list[str]:
    return [f"## {title}", _names(list(names))]


def usage_section(program: str) -> list[str]:
    return ["## Use", "Run this in the model's folder.", f"```python\n{program}\n```"]


def _summary(run: RunFolder) -> dict[str, Any]:
    """A damaged record must not keep a valid model from being exported."""
    try:
        return run.summary()
    except InputError as error:
        console.say(f"The model card has no scores. {error}")
        return {}


def _base_model(config: dict[str, Any]) -> str | None:
    """With `from_scratch`, a model's name gives only its architecture."""
    named = None if config.get("from_scratch") else config.get("model_size") or config.get("model")
    return config.get("pretrained_model") or named


def _settings_class(config: dict[str, Any]) -> Any:
    return registry.task_named(config["job"]).settings_class()


def _step_of(name: str, summary: dict[str, Any]) -> int | None:
    if found := re.fullmatch(r"checkpoint-(\d+)", name):
        return int(found[1])
    if name == "best" and summary.get("best_evaluation"):
        return summary["best_evaluation"].get("step")
    return summary.get("step") if name in ("best", "final") and summary.get("status") == "finished" else None


def _facts(config: dict[str, Any], summary: dict[str, Any], step: int | None, base: str | None) -> list[list[str]]:
    command = "Trainer.fit" if config["job"] == FIT else f"stoker {config['job']}"
    facts = [
        ["Trained by", f"{_code(command)}, version {config.get('versions', {}).get('stoker', 'unknown')}"],
        ["Base model", _code(base) if base else "None on record"],
    ]
    data = {} if config["job"] == FIT else {"Training data": _settings_class(config).data_setting()}
    for label, key in (data | {"Validation data": "val_file"}).items():
        if given := config.get(key):
            facts.append(
                [label, _names([_last_part(path) for path in (given if isinstance(given, list) else [given])])]
            )
    if summary.get("parameters"):
        facts.append(["Parameters", f"{summary['parameters']:,}"])
    if step is not None:
        facts.append(
            ["Steps", f"{step:,}" + (", with those of the run that it forked" if config.get("parent") else "")]
        )
    return facts


def _scores(config: dict[str, Any], summary: dict[str, Any], step: int | None) -> list[str]:
    """Only scores of these very weights are given."""

    def own(*evaluations: dict[str, Any] | None) -> dict[str, Any]:
        return next((each for each in evaluations if each and step is not None and each.get("step") == step), {})

    validation = own(best_scores(summary), summary.get("last_evaluation"))
    test = own(summary.get("test_evaluation"))
    if not validation and not test:
        return ["## Scores", "The run has none for these weights. `stoker evaluate` gives them."]
    columns = {"Validation, before training": summary.get("first_evaluation"), "Validation": validation, "Test": test}
    shown = {title: scores for title, scores in columns.items() if scores}
    names = scores_in(validation | test)
    rows = [[_code(name), *(_score(name, scores.get(name)) for scores in shown.values())] for name in names]
    most = config.get("max_scored")
    scope = [f"Scores of generated text are from answers to at most {most:,} rows."] if most else []
    return ["## Scores", _table(["", *shown], rows), *scope]


def _settings(config: dict[str, Any], summary: dict[str, Any]) -> list[str]:
    """The shape and the recipe, and whatever else moved the weights. Free text, such as a prompt, stays out."""
    settings = settings_in_effect(config, summary)
    if config["job"] != FIT:
        declared = _settings_class(config)
        recipe = {*declared.picked, "precision", "seed"}
        hints = get_type_hints(declared)

        def is_shown(name: str, option: Option) -> bool:
            is_choice = any(get_origin(hint) is Literal for hint in (hints[name], *get_args(hints[name])))
            matters = option.names_model or (not option.may_change and settings[name] != option.default)
            return name in recipe or (matters and (is_choice or not isinstance(settings[name], str)))

        options = declared.options()
        settings = {name: settings[name] for name in settings if name in options and is_shown(name, options[name])}
    rows = [[_code(name), _code(str(value))] for name, value in settings.items() if value not in (None, [], -1)]
    return ["## Settings", _table(["", ""], rows)]


def _last_part(path: str) -> str:
    """A file's or folder's own name. The run may have been made on either kind of system."""
    parts = PureWindowsPath(str(path))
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
