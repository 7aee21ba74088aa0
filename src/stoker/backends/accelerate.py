"""Hugging Face Accelerate: its launcher's settings, devices, loss scale and DDP, under our counting of an update."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.backends.base import device_of
from stoker.backends.ddp import DDP_OPTIONS, DDPBackend, LossGate
from stoker.runtime.device import choose_precision
from stoker.runtime.errors import InputError, require
from stoker.runtime.world import World

_REPLICATING = ("NO", "MULTI_")


class AccelerateBackend(DDPBackend):
    """Optimizers and schedulers stay unwrapped: Accelerate's wrapper would step a scheduler once per process."""

    def __init__(self, world: World, **options: Any) -> None:
        super().__init__(world)
        self._accelerate = require("accelerate", "accelerate")
        self._options = options
        self.accelerator: Any = None

    def start(self, device: torch.device) -> None:
        """Build the Accelerator for this kind of device, if there is none yet."""
        if self.accelerator is not None:
            return
        handlers = list(self._options.get("kwargs_handlers") or ())
        if not any(isinstance(handler, self._accelerate.DistributedDataParallelKwargs) for handler in handlers):
            handlers.append(self._accelerate.DistributedDataParallelKwargs(**DDP_OPTIONS))
        # Unless it is told of the CPU, it takes each rank there for a lone process, and they drift apart.
        options = {"cpu": device.type == "cpu", **self._options, "kwargs_handlers": handlers}
        self.accelerator = self._accelerate.Accelerator(**options)
        kind = self.accelerator.distributed_type.value
        if not kind.startswith(_REPLICATING):
            raise InputError(f"Accelerate is set up for {kind}. Use the fsdp or deepspeed back end for that instead.")
        if self.accelerator.num_processes != self.world.size:
            raise InputError(
                f"Accelerate sees {self.accelerator.num_processes} of the {self.world.size} ranks. "
                "On CPUs, give cpu=True to every Accelerator in the script."
            )

    def attach(self, module: nn.Module, optimizers: Sequence[Optimizer], **settings: Any) -> None:
        self.start(device_of(module))
        own_precision, own_accumulation = self.accelerator.mixed_precision, self.accelerator.gradient_accumulation_steps
        precision = settings.get("precision", "fp32")
        if own_precision != "no":
            if precision not in ("fp32", "auto", own_precision):
                raise _contradiction("mixed_precision", own_precision, "mixed_precision", precision)
            settings["precision"] = choose_precision(own_precision, self.accelerator.device)
        if own_accumulation not in (1, accumulation := settings.get("accumulation", 1)):
            raise _contradiction(
                "gradient_accumulation_steps", own_accumulation, "grad_accumulation_steps", accumulation
            )
        self.loss_factor = float(self.world.size * own_accumulation)
        self.scaler = self.accelerator.scaler
        super().attach(module.to(self.accelerator.device), optimizers, **settings)

    def wrap(self, gate: LossGate) -> nn.Module:
        wrapped = self.accelerator.prepare_model(gate)
        self.accelerator._models.clear()  # It would keep an outdated DDP alive, and with it that one's hooks.
        return wrapped

    def run_backward(self, loss: Tensor, retain_graph: bool) -> None:
        if self.scaler is not None and self.accelerator.scaler is None:
            loss = self.scaler.scale(loss)
        self.accelerator.backward(loss, retain_graph=retain_graph or None)


def _contradiction(its_name: str, its_value: object, our_name: str, our_value: object) -> InputError:
    return InputError(
        f"Accelerate has {its_name}={its_value!r}, but the Trainer has {our_name}={our_value!r}. Make them equal."
    )
