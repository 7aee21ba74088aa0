"""A training engine on PyTorch. Names load on first use, so `import stoker` is quick and changes nothing."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "callbacks.base": ["Callback"],
    "callbacks.dashboards": ["SystemStateCallback", "Tensorboard", "WandbCallback"],
    "callbacks.gradient_stats": ["GradientStats"],
    "callbacks.history": ["BaseLogger", "History"],
    "callbacks.lambdas": ["LambdaCallback"],
    "callbacks.monitoring": ["Monitors"],
    "callbacks.notify": ["EmailCallback", "RemoteMonitor"],
    "callbacks.plateau": ["ReduceLROnPlateau"],
    "callbacks.saving": ["Checkpoint", "Evaluator"],
    "callbacks.stopping": ["EarlyStopping", "TerminateOnNaN"],
    "callbacks.summary": ["Summary"],
    "callbacks.text_log": ["Logger"],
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
    "run.run": ["Run"],
    "models.keyword_gpt": ["KeywordGPT"],
    "monitors.base": ["BaseMonitor"],
    "monitors.shared_writer": ["get_monitor"],
    "monitors.system": ["CPUMemoryMonitor", "DiskIOMonitor", "MemoryMonitor", "NetworkIOMonitor"],
    "monitors.training": ["EvalMonitor", "LRMonitor", "LossMonitor", "StepTimeMonitor", "TGSMonitor"],
    "optim.schedules": ["get_scheduler"],
    "runtime.errors": ["InputError", "NonFiniteError", "TrainingError"],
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
