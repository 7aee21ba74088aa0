"""A run that continues or forks another takes over every setting that is not given anew."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from stoker.jobs.options import flag_of
from stoker.jobs.settings import TrainingSettings
from stoker.run.run import parse_steps
from stoker.runtime.errors import InputError, naming
from stoker.runtime.run_folder import CONFIG, settings_in

S = TypeVar("S", bound=TrainingSettings)

_OF_THIS_LAUNCH = ("output_dir", "fork", "dry_run", "device", "compile", "nproc", "backend", "deepspeed_config")
_MODEL_SOURCES = ("preset", "model_size", "pretrained_model", "model_config", "model")


def inherit(settings: S, config: dict[str, Any]) -> S:
    """`settings` with what `config` settled, so that no later preset or default can change a run under way."""
    stored = {name: value for name, value in settings_in(config).items() if name in settings.options()}
    if "num_epochs" in settings.given and "max_steps" not in settings.given:
        settings = replace(settings, max_steps=-1, given=settings.given | {"max_steps"})
    typed = {name: getattr(settings, name) for name in settings.given}
    if any(typed.get(name, stored.get(name)) != stored.get(name) for name in ("batch_size", "gradient_accumulation")):
        stored.pop("global_batch_size", None)
    for name in _MODEL_SOURCES:
        if settings.fork and typed.get(name, stored.get(name)) != stored.get(name, typed.get(name)):
            raise InputError(f"A fork keeps its parent's model, so {flag_of(name)} cannot change. Leave it out.")
    kept = {name: value for name, value in stored.items() if name not in _OF_THIS_LAUNCH}
    with naming(CONFIG if kept else ""):
        return settings.from_values(kept | typed)


def check_skips(steps: Sequence[str], parent: Mapping[str, Any] | None) -> None:
    """Refuse to leave out a step that the checkpoint being forked has already taken."""
    first = min((first for first, _ in parse_steps(steps)), default=None)
    if parent and first is not None and first <= parent["step"]:
        raise InputError(
            f"--skip-steps cannot leave out step {first}: the checkpoint to fork is from after step {parent['step']}. "
            f"Fork one from before step {first}; `stoker inspect` lists a run's checkpoints."
        )
