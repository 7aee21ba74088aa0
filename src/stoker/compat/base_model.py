"""Modules that train themselves: `BaseModel`, and `add_trainer` for a module that exists already.

The Trainer stays a plain object beside the module's own attributes, so nothing of it enters the state dict.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from stoker.runtime.errors import InputError, did_you_mean
from stoker.trainer import Trainer

OVERRIDABLE = ("train_step", "eval_step", "predict_step", "loss_backward", "step")
METHODS = (
    *OVERRIDABLE,
    *("compile", "fit", "evaluate", "predict", "dry_step", "unwrap_model", "print_trainable_parameters"),
    *("save_weights", "load_weights", "save_steps_params", "load_steps_params"),
    *("save_to_checkpoint", "resume_from_checkpoint"),
)
CONTROLS = ("stop_training", "retain_graph", "run_callbacks", "train_dataloader", "resume_step", "resume_epoch")
"""Assigning to one of these always reaches the trainer."""
SETTINGS = ("criterion", "optimizer", "scheduler", "grad_accumulation_steps", "clip_grad_norm", "to_model_device")
"""Assigning to one of these reaches the trainer after `compile`. Before it, the name becomes the module's own."""
READINGS = (
    *("global_step", "local_step", "epoch", "epochs", "steps_per_epoch", "total_steps", "steps_done", "batch_size"),
    *("train_X", "train_y", "output", "loss", "loss_detail", "device", "callbacks", "verbose", "optimizer_name"),
)
NAMES = (*METHODS, *CONTROLS, *SETTINGS, *READINGS)


class InnerTrainer(Trainer):
    """The trainer of a module that trains itself. It takes its steps from the module, which may override them."""

    def train_step(self, train_X: Any, train_y: Any) -> Any:
        return self._step_named("train_step")(train_X, train_y)

    def loss_backward(self, loss: Tensor) -> Any:
        return self._step_named("loss_backward")(loss)

    def step(self) -> None:
        self._step_named("step")()

    def eval_step(self, X: Any, y: Any) -> Any:
        return self._step_named("eval_step")(X, y)

    def predict_step(self, X: Any, **kwargs: Any) -> Any:
        return self._step_named("predict_step")(X, **kwargs)

    def _step_named(self, name: str) -> Any:
        own = None if holds(self.module, name) else getattr(self.module, name, None)
        if name == "predict_step" and hasattr(self.module, "training_step"):
            own = None  # Lightning's method of that name takes other arguments.
        return own if callable(own) else getattr(super(), name)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # A callback written for torch4keras reaches the model's own methods through `self.trainer`.
            module = vars(self).get("module")
            if name in NAMES or name in Trainer.__annotations__ or name.startswith("_") or not hasattr(module, name):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
            return getattr(module, name)


class FromTrainer:
    """A name that the trainer answers to, unless the module has a part or an attribute of its own by that name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: "TrainsItself | None", owner: type | None = None) -> Any:
        if module is None:
            return lambda module, *args, **kwargs: self.__get__(module)(*args, **kwargs)
        if holds(module, self.name) or vars(module).get("_is_registering"):
            return nn.Module.__getattr__(module, self.name)
        if self.name in OVERRIDABLE:
            return getattr(super(InnerTrainer, module._trainer), self.name)
        return getattr(module._trainer, self.name)


class TrainsItself(nn.Module):
    """Keeps a trainer beside a module without letting either take the other's names."""

    @functools.cached_property
    def _trainer(self) -> InnerTrainer:
        return InnerTrainer(self)

    def __setattr__(self, name: str, value: Any) -> None:
        is_compiled = "_trainer" in vars(self) and self._trainer.optimizer is not None
        is_own = name in vars(self) or holds(self, name)
        if not is_own and (name in CONTROLS or (name in SETTINGS and is_compiled)):
            setattr(self._trainer, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A copy, such as a moving average of the weights, is the model alone.
        return {name: value for name, value in super().__getstate__().items() if name != "_trainer"}

    def add_module(self, name: str, module: nn.Module | None) -> None:
        with self._registering():
            super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with self._registering():
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        with self._registering():
            super().register_buffer(name, tensor, persistent)

    @contextmanager
    def _registering(self) -> Iterator[None]:
        """Hide the trainer's names, because torch refuses to register a part under a name that is taken."""
        vars(self)["_is_registering"] = True
        try:
            yield
        finally:
            vars(self).pop("_is_registering", None)


class BaseModel(TrainsItself):
    """An `nn.Module` with the methods and attributes of `Trainer`. Subclass it, or wrap `module` in it.

    Its `compile` is the Trainer's. For torch's, call `nn.Module.compile(model)`.

    Args:
        module: A module to wrap. A subclass leaves it out, and defines `forward`.

    Example:
        >>> model = BaseModel(nn.Linear(4, 2))
        >>> model.compile(loss=nn.CrossEntropyLoss(), optimizer=torch.optim.AdamW(model.parameters()))
        >>> model.fit(loader, epochs=3)
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        super().__init__()
        if module is not None:
            self.module = module

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not holds(self, "module"):
            raise NotImplementedError(f"{type(self).__name__} needs a forward method, or a module to wrap.")
        return self.module(*inputs, **kwargs)


for _name in NAMES:
    setattr(BaseModel, _name, FromTrainer(_name))


def add_trainer(
    obj: nn.Module, include: str | Iterable[str] | None = None, exclude: str | Iterable[str] | None = None
) -> Any:
    """Give `obj` the methods and attributes of `Trainer`, in place, and return it.

    Args:
        obj: The module. The names that it has already stay its own.
        include: Names that become the trainer's all the same.
        exclude: Names that are not added.

    Example:
        >>> model = add_trainer(nn.Linear(4, 2))
        >>> model.compile(loss=nn.CrossEntropyLoss(), optimizer=torch.optim.AdamW(model.parameters()))
    """
    if isinstance(obj, TrainsItself | Trainer):
        return obj
    if not isinstance(obj, nn.Module):
        raise InputError(f"add_trainer takes an nn.Module, not {type(obj).__name__}.")
    included, excluded = known_names(include), known_names(exclude)
    for name in included:
        vars(obj).pop(name, None)
    kind: Any = type(obj)
    obj.__class__ = training_class(kind, included, excluded)
    return obj


@functools.cache
def training_class(kind: Any, included: frozenset[str], excluded: frozenset[str]) -> type[nn.Module]:
    """A subclass of `kind` with the trainer's names. It keeps `kind`'s name, which saved models record."""

    def is_added(name: str) -> bool:
        is_own = getattr(kind, name, None) is not getattr(nn.Module, name, None)
        return name in included or not (is_own or name in excluded)

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_module, (kind, included, excluded), module.__getstate__()

    members = {name: FromTrainer(name) for name in NAMES if is_added(name)}
    bases = (TrainsItself,) if kind is nn.Module else (kind, TrainsItself)
    return type(kind.__name__, bases, {**members, "__module__": kind.__module__, "__reduce_ex__": reduce})


def blank_module(kind: Any, included: frozenset[str], excluded: frozenset[str]) -> nn.Module:
    """An empty instance for pickle to fill, since it cannot find a class made at run time by its name."""
    return object.__new__(training_class(kind, included, excluded))


def known_names(names: str | Iterable[str] | None) -> frozenset[str]:
    """`names` as a set, if the trainer has them all."""
    chosen = frozenset([names] if isinstance(names, str) else names or ())
    for name in sorted(chosen.difference(NAMES)):
        raise InputError(f"A trainer has no {name!r}.{did_you_mean(name, NAMES)} It has: {', '.join(NAMES)}.")
    return chosen


def holds(module: nn.Module, name: str) -> bool:
    """Whether `name` is one of the module's submodules, parameters or buffers."""
    return any(name in vars(module).get(kind, ()) for kind in ("_modules", "_parameters", "_buffers"))
