"""What every back end for several ranks shares: one starting point, and weights that never drift apart."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from stoker.backends.base import Backend, device_of, shape_of
from stoker.runtime.errors import InputError
from stoker.runtime.rendezvous import own_gpu
from stoker.runtime.world import World

FIRST_GPU = torch.device("cuda", 0)


def move_to_own_gpu(module: Any) -> None:
    """Move a model or a loss. A script written for one device says "cuda", which is the first GPU on every rank."""
    if not isinstance(module, nn.Module) or device_of(module) != FIRST_GPU:
        return
    # These have been told their devices.
    if not any(isinstance(part, DataParallel | DistributedDataParallel) for part in module.modules()):
        module.to(own_gpu())


class ParallelBackend(Backend):
    """An engine averages the gradients that it knows of. This class looks after the rest."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.loss_factor = float(world.size)

    def attach(self, module: nn.Module, optimizers: Sequence[Optimizer], **settings: Any) -> None:
        move_to_own_gpu(module)
        super().attach(module, optimizers, **settings)
        layout = hash(tuple(shape_of(weight) for weight in self.module.parameters()))
        if len(set(self.world.gather(layout))) > 1:
            raise InputError("The ranks have built different models. Give every rank the same layers and sizes.")
        self.copy_from_main(self._outside_the_model())
        self.copy_from_main(self.module.buffers())
        self.distribute()
        self._saved_names = set(self.module.state_dict())

    def distribute(self) -> None:
        """Hand the attached module to the engine, with rank 0's weights."""
        raise NotImplementedError

    @contextmanager
    def updating(self, norm: float) -> Iterator[Sequence[Optimizer]]:
        with super().updating(norm) as optimizers:
            yield optimizers
        self.share_statistics()

    def share_statistics(self) -> None:
        """Give all ranks rank 0's buffers, such as BatchNorm's, so that they score and save one model."""
        self.copy_from_main(buffer for name, buffer in self.module.named_buffers() if name in self._saved_names)

    @torch.no_grad()
    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite these tensors, which every rank holds whole, with rank 0's."""
        if self.world.size > 1 and (data := [tensor.data for tensor in tensors]):
            with self.world.detecting_lost_ranks():
                dist._broadcast_coalesced(dist.group.WORLD, data, 2**26, 0)  # type: ignore[arg-type]

    def average_by_hand(self, parameters: Sequence[Tensor]) -> None:
        """Average gradients that the engine has not, such as those of a loss's own weights.

        One that no rank has stays None, so that the optimizer leaves its parameter alone, as on one device.
        """
        if not parameters or self.world.size == 1:
            return
        found = self.world.gather(bytes(weight.grad is not None for weight in parameters))
        for weight, *on_ranks in zip(parameters, *found, strict=True):
            if any(on_ranks):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                dist.all_reduce(weight.grad.div_(self.world.size))

    def _optimized(self) -> list[Any]:
        return [weight for group in self.parameter_groups() for weight in group]

    def _outside_the_model(self) -> list[Any]:
        inside = set(self.module.parameters())
        return [weight for weight in self._optimized() if weight not in inside]
