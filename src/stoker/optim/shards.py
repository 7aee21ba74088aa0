"""Working on tensors that may be sharded over ranks, without the slow import of `DTensor` when they are not."""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if _is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The whole tensor, gathered from all ranks if it is sharded."""
    if not _is_sharded(tensor):
        return tensor
    mesh = tensor.device_mesh
    if mesh.ndim > 1 or not tensor.placements[0].is_shard(0):
        return tensor.full_tensor()
    # `full_tensor` takes a coalesced gather, after which gloo's two threads can free one string twice (torch 2.13).
    own = tensor.detach().to_local()
    padded = own.new_zeros(math.ceil(len(tensor) / mesh.size()), *tensor.shape[1:])
    padded[: len(own)] = own
    parts = own.new_empty(mesh.size(), *padded.shape)
    dist.all_gather(list(parts), padded, group=mesh.get_group())
    return parts.flatten(0, 1)[: len(tensor)]


def placed_like(example: Any, tensor: Tensor) -> Tensor:
    """`tensor`, of which every rank has the same whole, sharded as `example` is. It needs no communication."""
    if not _is_sharded(example):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, example.device_mesh, example.placements, src_data_rank=None)
