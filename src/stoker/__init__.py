"""A training engine on PyTorch. Names load on first use, so `import stoker` is quick and changes nothing."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "api": [
        "classify",
        "evaluate",
        "export",
        "finetune",
        "generate",
        "keywords",
        "load_model",
        "predict",
        "pretrain",
        "report",
    ],
    "callbacks.averaging": ["WeightAveraging"],
    "callbacks.base": ["Callback"],
    "callbacks.early_stopping": ["EarlyStopping"],
    "callbacks.gradient_stats": ["GradientStats"],
    "callbacks.history": ["History"],
    "compat.base_model": ["BaseModel", "add_trainer"],
    "compat.datasets": ["IterDataset", "ListDataset"],
    "compat.distributed": [
        "AccelerateTrainer",
        "BaseModelDDP",
        "BaseModelDP",
        "DeepSpeedTrainer",
        "TrainerDDP",
        "TrainerDP",
    ],
    "compat.keras_callbacks": ["BaseLogger", "LambdaCallback", "ReduceLROnPlateau", "Summary", "TerminateOnNaN"],
    "compat.loggers": ["Logger", "SystemStateCallback", "Tensorboard", "WandbCallback"],
    "compat.monitoring": ["BaseMonitor", "Monitors", "get_monitor"],
    "compat.monitors": [
        *("EvalMonitor", "LRMonitor", "LossMonitor", "StepTimeMonitor", "TGSMonitor"),
        *("CPUMemoryMonitor", "DiskIOMonitor", "MemoryMonitor", "NetworkIOMonitor"),
    ],
    "compat.notify": ["EmailCallback", "RemoteMonitor"],
    "compat.saving": ["Checkpoint", "Evaluator"],
    "tasks.keywords.keyword_gpt": ["KeywordGPT"],
    "optim.schedules": ["get_scheduler"],
    "run.run": ["Run"],
    "runner.result": ["RunResult"],
    "runtime.errors": ["InputError", "NonFiniteError", "StokerWarning", "TrainingError"],
    "runtime.randomness": ["seed_everything"],
    "trainer": ["Trainer"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    return getattr(import_module(f"stoker.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
