"""Working on tensors that may be sharded over ranks, without the slow import of `DTensor` when they are not."""

from typing import Any

from torch import Tensor


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if _is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """The whole tensor, gathered from all ranks if it is sharded."""
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def placed_like(example: Any, tensor: Tensor) -> Tensor:
    """`tensor`, of which every rank has the same whole, sharded as `example` is. It needs no communication."""
    if not _is_sharded(example):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, example.device_mesh, example.placements, src_data_rank=None)
