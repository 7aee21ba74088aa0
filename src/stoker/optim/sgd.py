"""SGD with momentum."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from stoker.optim.base import GroupOptimizer
from stoker.optim.shards import local


class SGD(GroupOptimizer):
    """The updates and the state of `torch.optim.SGD` with momentum."""

    state_key = "SGD"

    def __init__(self, params: ParamsT, lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        weights = [local(parameter) for parameter in parameters]
        velocities = [local(self.running(parameter, "momentum_buffer")) for parameter in parameters]
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, [local(parameter.grad) for parameter in parameters])
        if group["weight_decay"]:
            torch._foreach_add_(velocities, weights, alpha=group["weight_decay"])
        torch._foreach_add_(weights, velocities, alpha=-group["lr"])
