"""What sets several runs apart: their names, their settings, and what makes their scores unlike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stoker.reporting.history import RunHistory
from stoker.runtime.run_folder import settings_in


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    parts = [path.resolve().parts for path in paths]
    longest = max(map(len, parts))
    length = next((n for n in range(1, longest) if len({each[-n:] for each in parts}) == len(parts)), longest)
    return [Path(*each[-length:]).as_posix() for each in parts]


def settings_table(histories: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Each setting's value in each run: all the settings of one run, or only those in which several differ."""
    runs = [{"job": history.config["job"], **settings_in(history.config)} for history in histories]
    for run, history in zip(runs, histories, strict=True):
        if run.get("time_budget"):
            run["max_steps"] = history.summary.get("total_steps", run.get("max_steps"))  # The setting was only a cap.
        if run.get("max_steps", -1) != -1:
            run.pop("num_epochs", None)  # It had no effect.
    names = dict.fromkeys(name for run in runs for name in run if name != "output_dir")
    table = {name: [_spell(run.get(name)) for run in runs] for name in names}
    return {name: values for name, values in table.items() if len(histories) == 1 or len(set(values)) > 1}


def cautions(runs: dict[str, RunHistory]) -> list[str]:
    """The reasons why these runs' scores should not be read against each other."""

    def fingerprint(name: str) -> Callable[[RunHistory], Any]:
        return lambda history: history.config.get("fingerprints", {}).get(name)

    found = []
    if groups := _split(runs, lambda history: history.config["job"]):
        found.append(f"These are different jobs ({groups}), so their losses do not measure the same thing.")
    if tokenizers := _split(runs, fingerprint("tokenizer")):
        found.append(
            f"The tokenizers differ ({tokenizers}), so loss and perplexity per token are not comparable. "
            "Bits per byte is, on the same text."
        )
    if groups := _split(runs, fingerprint("val")):
        doubt = ", or is the same text in other tokens" if groups == tokenizers else ""
        found.append(f"The validation data differs ({groups}){doubt}. Scores on different data are not comparable.")
    return found


def _split(runs: dict[str, RunHistory], key: Callable[[RunHistory], Any]) -> str:
    """The runs in groups that agree on `key`, as text. Empty if all that have it agree."""
    groups = defaultdict(list)
    for name, history in runs.items():
        if (value := key(history)) not in (None, "none"):
            groups[value].append(name)
    return " against ".join(", ".join(names) for names in groups.values()) if len(groups) > 1 else ""


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_spell, value)) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
