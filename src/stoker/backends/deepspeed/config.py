"""A DeepSpeed config, checked against the Trainer's settings. What both can say, they must say alike."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stoker.runtime.errors import InputError
from stoker.runtime.files import PathLike, read_json

AUTO = "auto"
"""As a value, it leaves a setting to the Trainer, or else to DeepSpeed's default."""

_WRITERS = ("tensorboard", "wandb", "csv_monitor")
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OURS = (*_BATCH_KEYS, *_WRITERS, "monitor_config", "optimizer", "scheduler", "gradient_clipping")
_NOT_DATA_PARALLEL = ("pipeline", "tensor_parallel", "sequence_parallel_size", "expert_parallel")
_OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_DEFAULT = {"zero_optimization": {"stage": 2}}


class DeepSpeedConfig:
    """The user's JSON file or dict, or ZeRO stage 2 without one."""

    def __init__(self, source: PathLike | Mapping[str, Any] | None) -> None:
        self.is_given = source is not None
        if source is None or isinstance(source, Mapping):
            self.name, self.values = "The DeepSpeed config", copy.deepcopy(dict(_DEFAULT if source is None else source))
        else:
            self.name, self.values = str(source), read_json(source)
        self.stage = self.get("zero_optimization.stage") or 0
        self._refuse_unsupported()

    def get(self, path: str) -> Any:
        """The value at a dotted path, or None if it is absent or "auto"."""
        value: Any = self.values
        for depth, key in enumerate(keys := path.split(".")):
            if not isinstance(value, Mapping):
                place = ".".join(keys[:depth])
                raise InputError(f'{self.name}: "{place}" must be an object in braces, not {json.dumps(value)}.')
            if (value := value.get(key)) is None or value == AUTO:
                return None
        return value

    @property
    def monitor_config(self) -> Mapping[str, Any] | None:
        """Its writers, whether they stand under "monitor_config" or at the top, as DeepSpeed has them."""
        prefix = "monitor_config." if "monitor_config" in self.values else ""
        return self.values if any(self.get(f"{prefix}{writer}.enabled") for writer in _WRITERS) else None

    def compile_settings(self) -> dict[str, Any]:
        """What it says of `compile`'s keywords."""
        said = {
            "grad_accumulation_steps": self.get("gradient_accumulation_steps"),
            "clip_grad_norm": self.get("gradient_clipping"),
            "mixed_precision": next((name for name in ("fp16", "bf16") if self.get(f"{name}.enabled")), None),
        }
        return {name: value for name, value in said.items() if value is not None}

    def check_update(self, accumulation: int, max_grad_norm: float | None, precision: str) -> None:
        """Refuse another accumulation, clipping or number format than the Trainer's."""
        self._agree("gradient_accumulation_steps", accumulation, "grad_accumulation_steps (--gradient-accumulation)")
        self._agree("gradient_clipping", max_grad_norm or 0, "clip_grad_norm (--max-grad-norm)")
        for name in ("fp16", "bf16"):
            self._agree(f"{name}.enabled", precision == name, "mixed_precision (--precision)", shown=precision)

    def check_batch_size(self, batch_size: int, batches_per_update: int) -> None:
        self._agree("train_micro_batch_size_per_gpu", batch_size, "batch size (--batch-size)")
        self._agree("train_batch_size", batch_size * batches_per_update, "examples per update (--global-batch-size)")

    def optimizer_for(self, module: nn.Module, given: Any) -> Any:
        """`given`, if the config agrees with it; without one, the optimizer that the config names."""
        kind, options = self.get("optimizer.type"), dict(self.get("optimizer.params") or {})
        options.pop("torch_adam", None)
        # DeepSpeed's "Adam" is AdamW unless told otherwise.
        name = "adamw" if options.pop("adam_w_mode", True) and str(kind).lower() == "adam" else str(kind).lower()
        if kind is None or isinstance(given, list | tuple):
            return given
        if given is None:
            return self._build_optimizer(module, name, options)
        if not type(given).__name__.lower().endswith((name, str(kind).lower())):
            raise self._contradiction("optimizer.type", "optimizer (--optimizer)", type(given).__name__)
        for key in options.keys() & given.defaults.keys():
            own = given.defaults[key]
            self._agree(f"optimizer.params.{key}", list(own) if isinstance(own, tuple) else own, f"optimizer's {key}")
        return given

    def scheduler_for(self, optimizer: Any, given: Any) -> Any:
        """`given`, if the config leaves the schedule open; without one, the schedule that the config names."""
        from deepspeed.runtime import lr_schedules

        kind, options = self.get("scheduler.type"), _without_auto(self.get("scheduler.params") or {})
        if kind is None or optimizer is None or (given is not None and not options):
            return given
        if given is not None:
            raise self._contradiction("scheduler", "scheduler (--scheduler)", type(given).__name__)
        try:
            return (getattr(lr_schedules, kind, None) or getattr(torch.optim.lr_scheduler, kind))(optimizer, **options)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f'{self.name}: its "scheduler" cannot be built ({error}). Mend it, or pass a scheduler to compile.'
            ) from error

    def for_engine(self, stage: int, accumulation: int, max_grad_norm: float | None, precision: str) -> dict[str, Any]:
        """The config that DeepSpeed is started with. Batches, the optimizer, its schedule and the logs stay ours."""
        config = _without_auto({key: value for key, value in self.values.items() if key not in _OURS})
        config["zero_optimization"] = config.get("zero_optimization", {}) | {"stage": stage} if stage else {"stage": 0}
        for name in ("fp16", "bf16"):  # Without ZeRO the weights stay in fp32, under autocast as on any back end.
            config[name] = config.get(name, {}) | {"enabled": bool(stage) and precision == name}
        config["bf16"]["check_grad_overflow"] = True
        return config | {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": float(max_grad_norm or 0) if stage else 0.0,  # Its own default is 1.
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def _build_optimizer(self, module: nn.Module, name: str, options: dict[str, Any]) -> Optimizer:
        if name not in _OPTIMIZERS or AUTO in options.values():
            raise InputError(
                f'{self.name}: an "optimizer" is built from it only if it is Adam, AdamW or SGD, with no "auto" value. '
                "Build this one yourself, and pass it to compile."
            )
        trainable = [weight for weight in module.parameters() if weight.requires_grad]
        try:
            return _OPTIMIZERS[name](trainable, **({"weight_decay": 0.0} | options))
        except (TypeError, ValueError) as error:
            raise InputError(f'{self.name}: its "optimizer" cannot be built ({error}). Mend its "params".') from error

    def _refuse_unsupported(self) -> None:
        if self.stage not in (0, 1, 2, 3):
            raise InputError(f'{self.name}: "zero_optimization.stage" is {self.stage!r}. Choose 0, 1, 2 or 3.')
        for key in _NOT_DATA_PARALLEL:
            if self.get(key) not in (None, {}, 1):
                raise InputError(f'{self.name} has "{key}", but stoker splits only the data between ranks. Remove it.')
        for part in ("offload_optimizer", "offload_param"):
            if self.get(f"zero_optimization.{part}.device") == "nvme":
                raise InputError(
                    f'{self.name}: "{part}" on nvme cannot be checkpointed by stoker. Use "device": "cpu".'
                )

    def _agree(self, path: str, ours: Any, our_name: str, shown: Any = None) -> None:
        if self.get(path) not in (None, ours):
            raise self._contradiction(path, our_name, ours if shown is None else shown)

    def _contradiction(self, path: str, our_name: str, ours: Any) -> InputError:
        return InputError(
            f'{self.name} has "{path}": {json.dumps(self.get(path))}, but the Trainer\'s {our_name} is {ours}. '
            'Make them equal, or remove that entry or set it to "auto".'
        )


def _without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if value is not None and value != AUTO}
    return {key: _without_auto(value) if isinstance(value, Mapping) else value for key, value in kept.items()}
