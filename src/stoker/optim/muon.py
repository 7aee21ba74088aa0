"""Muon: momentum, made nearly orthogonal, for the hidden matrices; AdamW for everything else."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from stoker.optim.adamw import AdamW
from stoker.optim.base import is_sharded
from stoker.runtime.device import has_native_bf16

_QUINTICS = ((3.4445, -4.7750, 2.0315),) * 5
# AdamW's updates have about this root mean square. Matching it lets one learning rate serve both rules.
_UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if has_native_bf16(x.device) else x
    for a, b, c in _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(AdamW):
    """Muon for the groups marked `"muon": True`, with `betas[0]` as its momentum, and AdamW for the others."""

    def update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        if not group.get("muon"):
            super().update(parameters, group)
            return
        alike = defaultdict(list)
        for parameter in parameters:
            alike[parameter.shape, parameter.device, parameter.dtype].append(parameter)
        for batch in alike.values():
            self._update_alike(batch, group)

    def _update_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        beta = group["betas"][0]
        directions = []
        for parameter in parameters:
            momentum = self.running(parameter, "momentum_buffer").lerp_(parameter.grad, 1 - beta)
            direction = parameter.grad.lerp(momentum, beta)
            directions.append((direction.full_tensor() if is_sharded(direction) else direction).flatten(1))
        x = torch.stack(directions)
        updates = orthogonalize(x.mT).mT if x.shape[1] > x.shape[2] else orthogonalize(x)
        rate = group["lr"] * _UPDATE_RMS * math.sqrt(max(x.shape[1:]))
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(_placed_like(parameter, update.reshape(parameter.shape)), alpha=-rate)


def _placed_like(parameter: Any, update: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return update
    from torch.distributed.tensor import distribute_tensor

    # Every rank has computed the whole update, so each takes its part with no communication.
    return distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
