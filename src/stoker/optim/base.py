"""What stoker's optimizers share: a start without torch's compiler, and a step taken group by group."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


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
