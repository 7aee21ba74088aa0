"""torch4keras' names for training on several devices. Each is a `Trainer` on one of the back ends."""

import logging
from collections.abc import Iterable, Mapping
from inspect import signature
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stoker.backends.accelerate import AccelerateBackend
from stoker.backends.deepspeed.backend import DeepSpeedBackend
from stoker.compat.base_model import BaseModel
from stoker.compat.monitors import LossMonitor, LRMonitor, Monitors
from stoker.runtime.aliases import ALIASES
from stoker.runtime.device import choose_device
from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike
from stoker.runtime.world import World, join_world
from stoker.trainer import Trainer

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


class BaseModelDP(nn.DataParallel, BaseModel):
    """torch's `DataParallel`, with its arguments, and the methods of `Trainer`. One process drives all the GPUs.

    Example:
        >>> model = BaseModelDP(net, device_ids=[0, 1])
    """


class BaseModelDDP(DistributedDataParallel, BaseModel):
    """torch's `DistributedDataParallel`, with its arguments, and the methods of `Trainer`.

    Progress is shown on `master_rank`, which is one rank or several. Files are always written by rank 0.

    Args:
        module: The model.
        master_rank: Which ranks print.

    Example:
        >>> model = BaseModelDDP(net, device_ids=[local_rank])
    """

    def __init__(self, module: nn.Module, *args: Any, master_rank: int | Iterable[int] = 0, **kwargs: Any) -> None:
        shows_progress = _is_among(master_rank, join_world(even_alone=True))
        super().__init__(module, *args, **kwargs)
        self._trainer.shows_progress = shows_progress


TrainerDP, TrainerDDP = BaseModelDP, BaseModelDDP


class AccelerateTrainer(Trainer):
    """A `Trainer` on Accelerate.

    Args:
        module: The model.
        **configs: The arguments of its `Accelerator`.

    Example:
        >>> trainer = AccelerateTrainer(net, mixed_precision="bf16")
    """

    def __init__(self, module: nn.Module, **configs: Any) -> None:
        self._accelerate = AccelerateBackend(join_world(), **configs)
        self._accelerate.start(choose_device())
        self.accelerator = self._accelerate.accelerator
        super().__init__(module)
        module.to(self.accelerator.device)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `Trainer.compile`. The accumulation, if it is not given, is the Accelerator's."""
        own = {"grad_accumulation_steps": self.accelerator.gradient_accumulation_steps}
        kwargs |= _not_given(own, args, kwargs)
        super().compile(*args, backend=self._accelerate, **kwargs)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """`accelerator.prepare`, for a loop of your own. `fit` and `evaluate` need nothing prepared."""
        return self.accelerator.prepare(*args, **kwargs)


class DeepSpeedTrainer(Trainer):
    """A `Trainer` on DeepSpeed.

    Args:
        module: The model.
        config_path: DeepSpeed's JSON config, as a file or a dict.

    Example:
        >>> trainer = DeepSpeedTrainer(net, {"zero_optimization": {"stage": 2}})
    """

    def __init__(self, module: nn.Module, config_path: PathLike | Mapping[str, Any]) -> None:
        super().__init__(module)
        self._deepspeed = DeepSpeedBackend(config_path)
        self.ds_config = self._deepspeed.config.values

    @property
    def deepspeed_engine(self) -> Any:
        """What `deepspeed.initialize` returned, from `compile` on."""
        return self._deepspeed.engine

    def compile(
        self,
        *args: Any,
        log_level: str = "warning",
        inference: bool = False,
        master_rank: int | Iterable[int] = 0,
        **kwargs: Any,
    ) -> None:
        """As `Trainer.compile`. What is not given here is taken from the config.

        With `inference` there is no optimizer, and stage 3 shards the weights for `predict` and `evaluate`.
        """
        if str(log_level).lower() not in _LOG_LEVELS:
            raise InputError(f"log_level cannot be {log_level!r}. Choose from: {', '.join(_LOG_LEVELS)}.")
        backend = self._deepspeed
        backend.log_level = getattr(logging, log_level.upper())
        backend.trains = not inference
        self.shows_progress = _is_among(master_rank, backend.world)
        kwargs |= _not_given(backend.config.compile_settings(), args, kwargs)
        super().compile(*args, backend=backend, **kwargs)

    def _install_callbacks(self, own: list[Any], validation: Any) -> Any:
        return super()._install_callbacks(with_config_monitors(own, self.backend), validation)


def with_config_monitors(callbacks: list[Any], backend: Any) -> list[Any]:
    """`callbacks`, with monitors of the loss and the learning rate for a `monitor_config` that has none to record."""
    if not backend.monitor_config or any(isinstance(each, Monitors) for each in callbacks):
        return callbacks
    return [*callbacks, Monitors([LossMonitor(), LRMonitor()])]


def _not_given(settings: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of an engine's `settings` on which a call of `compile` is silent."""
    by_place = list(signature(Trainer.compile).parameters)[1 : 1 + len(args)]
    given = {*by_place, *(ALIASES.get(name, name) for name in kwargs)}
    return {name: value for name, value in settings.items() if name not in given}


def _is_among(master_rank: int | Iterable[int], world: World) -> bool:
    ranks = list(master_rank) if isinstance(master_rank, Iterable) else [master_rank]
    if not ranks or not all(isinstance(rank, int) and 0 <= rank < world.size for rank in ranks):
        raise InputError(f"master_rank must be one or more ranks from 0 to {world.size - 1}, not {master_rank!r}.")
    return world.rank in ranks
