"""SGD and AdamW, which start without importing torch's compiler and also update sharded weights."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from stoker.optim.shards import local


class GroupOptimizer(Optimizer):
    """An optimizer that updates one parameter group at a time."""

    # torch wraps these four in a guard that imports its compiler, which takes as long as importing torch itself.
    # The guard matters only to code that compiles the optimizer.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                    self.update(parameters, group)
        return loss

    def update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update these parameters, which all have gradients, with the settings of their group."""
        raise NotImplementedError

    def running(self, parameter: Tensor, name: str) -> Tensor:
        """The named running statistic of a parameter, which starts at zero."""
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]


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


class AdamW(GroupOptimizer):
    """The updates and the state of `torch.optim.AdamW(fused=True)`."""

    state_key = "AdamW"

    def __init__(self, params: ParamsT, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        # With "fused", loading a state dict puts the step counts on the device, where the kernel reads them.
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})

    def update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for parameter in parameters:
            alike[parameter.device, parameter.dtype].append(self._operands(parameter))
        for operands in alike.values():
            weights, grads, means, squares, steps = (list(column) for column in zip(*operands, strict=True))
            torch._foreach_add_(steps, 1)
            torch._fused_adamw_(
                *(weights, grads, means, squares, [], steps),
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                amsgrad=False,
                maximize=False,
            )

    def _operands(self, parameter: Any) -> tuple[torch.Tensor, ...]:
        state = self.state[parameter]
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        weight = local(parameter)
        moments = (local(self.running(parameter, name)) for name in ("exp_avg", "exp_avg_sq"))
        return weight, _laid_out_like(weight, local(parameter.grad)), *moments, state["step"]


def _laid_out_like(weight: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    # The kernel walks raw memory, so a gradient with other strides would be applied to the wrong elements.
    return grad if grad.stride() == weight.stride() else torch.empty_like(weight).copy_(grad)
