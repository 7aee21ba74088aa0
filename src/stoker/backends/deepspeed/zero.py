"""The one place that knows ZeRO's insides: which stretch of which parameter lies in this rank's flat partitions.

With that, its state is read and written in torch's own layout. DeepSpeed's checkpoints would tie a run to one number
of ranks, and loading them runs a pickle.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.backends.base import shape_of
from stoker.runtime.world import World


def partition_weights(model: nn.Module, config: dict[str, Any], device: torch.device, half: torch.dtype | None) -> None:
    """Shard rank 0's weights for stage 3, one at a time. The engine would first move them all to the device."""
    from deepspeed import zero

    for buffer in model.buffers():
        buffer.data = buffer.to(device)
    first: Any = next((weight for weight in model.parameters() if hasattr(weight, "ds_id")), None)
    for weight in model.parameters():
        if hasattr(weight, "ds_id"):
            continue
        dtype = half if half and weight.is_floating_point() else weight.dtype
        weight.data = weight.detach().to(device, dtype).contiguous()
        if first is None:
            first = weight
            zero.Init(nn.ParameterList([weight]), config_dict_or_path=config, dtype=half or torch.float32)
        else:
            first.convert_to_zero_parameters([weight])


@dataclass(frozen=True)
class Stretch:
    """The elements of one parameter that this rank optimises. There may be none."""

    partition: Tensor
    in_partition: slice
    in_parameter: slice


class Zero:
    """DeepSpeed's optimizer of stage 1, 2 or 3 around `optimizer`, whose groups held `groups` before."""

    def __init__(self, wrapper: Any, optimizer: Optimizer, groups: list[list[Any]], world: World) -> None:
        self.wrapper, self.optimizer, self.groups, self.world = wrapper, optimizer, groups, world
        self.shards_weights = hasattr(wrapper, "fp32_partitioned_groups_flat")
        find = self._stretch_in_stage_3 if self.shards_weights else self._stretch_in_stages_1_and_2
        self.stretches = {
            weight: find(weight, number)
            for number, group in enumerate(groups)
            for weight in group
            if weight.requires_grad
        }
        self._measure = "_get_norm_groups" if self.shards_weights else "scaled_global_norm"
        self._measured: Any = None

    def gradient_norm(self, device: torch.device) -> Tensor:
        """The norm of the reduced gradients, without the loss scale."""
        self._measured = getattr(self.wrapper, self._measure)()
        parts = self._measured if self.shards_weights else [self._measured]
        norms = torch.stack([torch.as_tensor(part, dtype=torch.float32, device=device) for part in parts])
        return norms.where(norms >= 0, torch.inf).norm() / self.wrapper.loss_scale  # Its word for "not finite" is -1.

    def stepping(self, *, discard: bool) -> AbstractContextManager[Any]:
        """Have the step reuse the norm. It clears its many buffers only on an overflow, so `discard` reports one."""
        overflow = torch.tensor(torch.inf)
        norm = self._measured if not discard else [overflow] if self.shards_weights else overflow
        return patch.object(self.wrapper, self._measure, lambda: norm)

    def gather(self, weight: Any, source: Tensor) -> Tensor:
        """The whole of a parameter's part in `source`, which is laid out as its partition is."""
        stretch = self.stretches[weight]
        whole = torch.zeros(shape_of(weight), dtype=source.dtype, device=weight.device)
        whole.view(-1)[stretch.in_parameter] = source.detach()[stretch.in_partition]
        dist.all_reduce(whole)
        return whole

    @torch.no_grad()
    def put(self, weight: Any, target: Tensor, whole: Tensor) -> None:
        """The reverse of `gather`."""
        stretch = self.stretches[weight]
        target[stretch.in_partition] = whole.reshape(-1)[stretch.in_parameter]

    def state_dict(self) -> dict[str, Any]:
        """On rank 0, what the optimizer's state dict would be on one device."""
        state: dict[int, dict[str, Any]] = {}
        for number, weight in self._numbered():
            partition = self.stretches[weight].partition
            for name, value in sorted(self.optimizer.state.get(partition, {}).items()):
                if isinstance(value, Tensor):
                    value = self.gather(weight, value) if value.shape == partition.shape else value.clone()
                if self.world.is_main:
                    state.setdefault(number, {})[name] = value.cpu() if isinstance(value, Tensor) else value
        numbers = iter(range(sum(map(len, self.groups))))
        return {
            "state": state,
            "param_groups": [
                settings | {"params": [next(numbers) for _ in group]}
                for settings, group in zip(self.optimizer.param_groups, self.groups, strict=True)
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if [len(group["params"]) for group in saved["param_groups"]] != [len(group) for group in self.groups]:
            raise ValueError("its parameter groups have other sizes")
        for group, settings in zip(self.optimizer.param_groups, saved["param_groups"], strict=True):
            group.update({name: value for name, value in settings.items() if name != "params"})
        self.optimizer.state.clear()
        for number, weight in self._numbered():
            partition = self.stretches[weight].partition
            for name, value in saved["state"].get(number, {}).items():
                own = self.optimizer.state[partition]
                if not isinstance(value, Tensor):
                    own[name] = value
                elif name != "step" and value.shape == shape_of(weight):
                    self.put(weight, own.setdefault(name, torch.zeros_like(partition)), value)
                else:  # A partition has one count of steps for all of its parameters.
                    own[name] = value.to(partition.device, copy=True)

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        weights = (weight for group in self.groups for weight in group)
        return ((number, weight) for number, weight in enumerate(weights) if weight in self.stretches)

    def _stretch_in_stages_1_and_2(self, weight: Any, group: int) -> Stretch:
        partition, mapping = self.wrapper.single_partition_of_fp32_groups[group], weight._hp_mapping
        if mapping is None:
            return Stretch(partition, slice(0), slice(0))
        ours, its = mapping.hp_fragment_address, mapping.lp_fragment_address
        return Stretch(partition, slice(ours.start, ours.start + ours.numel), slice(its.start, its.start + its.numel))

    def _stretch_in_stage_3(self, weight: Any, _: int) -> Stretch:
        number, offset, padded = self.wrapper.grad_position[self.wrapper.get_param_id(weight)]
        start = self.world.rank * padded
        size = max(0, min(padded, weight.ds_numel - start))
        partition = self.wrapper.fp32_partitioned_groups_flat[number]
        return Stretch(partition, slice(offset, offset + size), slice(start, start + size))
