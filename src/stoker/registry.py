"""The table of tasks. It alone names them, and it imports no more of one than is asked for."""

from dataclasses import dataclass, make_dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.runtime.errors import InputError
from stoker.settings import EvaluationSettings, ModelSettings, PredictionSettings

if TYPE_CHECKING:
    from stoker.model_kind import ModelKind


@dataclass(frozen=True)
class TaskPackage:
    """A package `name` with `NameSettings` in __init__.py, `NameTask` in task.py and `KINDS` in kind.py."""

    module: str
    summary: str

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def _prefix(self) -> str:
        return self.name.title().replace("_", "")

    def settings_class(self) -> Any:
        return getattr(import_module(self.module), f"{self._prefix}Settings")

    def build_task(self, settings: Any, workspace: Any) -> Any:
        return getattr(import_module(f"{self.module}.task"), f"{self._prefix}Task")(settings, workspace)

    def kinds(self) -> "tuple[type[ModelKind], ...]":
        return import_module(f"{self.module}.kind").KINDS


# From the general to the particular: of the kinds that claim a model, the last one gets it.
TASKS = [
    TaskPackage("stoker.tasks.pretrain", "Train or continue a language model."),
    TaskPackage("stoker.tasks.finetune", "Fine-tune a chat model on conversations, preferences or a reward."),
    TaskPackage("stoker.tasks.keywords", "Train a model that writes a passage from keywords."),
    TaskPackage("stoker.tasks.embed", "Tune an embedding model for search on queries and their documents."),
    TaskPackage("stoker.tasks.classify", "Train a classifier of texts or of images."),
]


def task_named(name: str) -> TaskPackage:
    for task in TASKS:
        if task.name == name:
            return task
    raise InputError(f"This stoker has no task called {name}. Upgrade it.")


def open_model(settings: ModelSettings) -> "ModelKind":
    """The model that a command's settings name, as the kind that claims it."""
    from stoker.run.model_folder import stored_model

    stored = stored_model(settings.model)
    kinds = (kind for task in reversed(TASKS) for kind in task.kinds())
    return next(kind for kind in kinds if kind.claims(stored, settings))(stored, settings)


def evaluate_settings() -> Any:
    """The flags of `evaluate`: those of every kind of model together."""
    return _joined(EvaluationSettings, [task.settings_class().evaluation for task in TASKS])


def predict_settings() -> Any:
    """The flags of `predict`: those of every kind of model together."""
    return _joined(PredictionSettings, [task.settings_class().prediction for task in TASKS])


def _joined(base: type, parts: list[type]) -> type:
    own = [part for part in dict.fromkeys(reversed(parts)) if part is not base]
    namespace = {"__doc__": base.__doc__}
    return make_dataclass(base.__name__, [], bases=(*own, base), namespace=namespace, frozen=True, kw_only=True)
