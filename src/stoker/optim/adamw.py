"""AdamW on torch's fused kernel."""

from collections import defaultdict
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from stoker.optim.base import GroupOptimizer
from stoker.optim.shards import local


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
