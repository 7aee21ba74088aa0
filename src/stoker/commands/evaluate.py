"""`stoker evaluate`: finds the job whose model it was given, and prints that job's scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.commands import jobs
from stoker.runtime import console
from stoker.runtime.errors import InputError
from stoker.runtime.files import without_nan
from stoker.runtime.run_folder import RunFolder

_FLAGS_OF = {job: flags for job in jobs().values() if (flags := job.settings_class().evaluation)}


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(*reversed(_FLAGS_OF.values())):  # type: ignore[misc]
    """Score a model on what it was trained on, or a language model on multiple-choice questions."""


def run(settings: EvaluateSettings) -> None:
    from stoker.run.model_folder import model_folder
    from stoker.runtime.device import varying_shapes
    from stoker.tasks.text.multiple_choice import question_scores

    folder = model_folder(settings.model)
    # The table goes from the general job to the particular ones.
    owner = next(job for job in reversed(_FLAGS_OF) if _FLAGS_OF[job].claims(folder, settings))
    with varying_shapes():
        scores = question_scores(folder, settings) or owner.evaluate(folder, settings)
    if _is_own_data(folder, settings.data):
        console.say("The run was trained from this data. Unless it has a held-out split, the scores will flatter.")
    if settings.json:
        print(json.dumps(without_nan(scores), ensure_ascii=False))
        return
    numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
    width = max(map(len, numbers))
    for name, value in numbers.items():  # Bare numbers, since scripts read this output.
        print(f"{name.replace('_', ' '):<{width}}  {value:{',' if isinstance(value, int) else '.4f'}}")


def _is_own_data(folder: Path, data: Sequence[str]) -> bool:
    from stoker.runner.opening import absolute

    try:
        config = RunFolder(folder.parent).config()
    except (InputError, OSError):  # It is not part of a run.
        return False
    own = config.get("train_file") or config.get("data_path") or []
    return not set(absolute(tuple(data))).isdisjoint([own] if isinstance(own, str) else own)
