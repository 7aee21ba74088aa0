"""FSDP2: each rank holds a slice of every weight, gradient and optimizer state, and gathers one block at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from stoker.backends.base import checkpoint_optimizers, checkpoint_weights, no_gradient_error
from stoker.backends.blocks import recompute_blocks, separable_blocks
from stoker.backends.shard_files import is_sharded, read_weight_shards, write_shards
from stoker.backends.sharded import ShardedBackend, build_once, matrix_layers, weights_of, widen_outside_autocast
from stoker.backends.wrappers import refuse_parallel_wrapper
from stoker.optim.shards import local, placed_like, whole
from stoker.runtime.device import HALF_DTYPES
from stoker.runtime.errors import InputError

_GATHERED_IN = "_stoker_gathered_in"


class FSDPBackend(ShardedBackend):
    """Shards block by block. What lies outside the blocks, such as a tied embedding and head, is one more unit.

    In mixed precision a block's matrices are gathered as autocast would round them, which halves their traffic and
    changes no number. Gradients are summed in fp32.
    """

    def build_model(
        self, build: Callable[[], nn.Module], device: torch.device, *, recompute: bool = False
    ) -> nn.Module:
        model = build_once(build, self.world)
        if recompute:
            recompute_blocks(model)
        self._shard(model, device)
        return model

    def distribute(self) -> None:
        refuse_parallel_wrapper(self.runner, "FSDP")
        if not isinstance(self.module, FSDPModule):
            before = list(self.module.parameters())
            self._shard(self.module, self.device)
            self._rebind(dict(zip(before, self.module.parameters(), strict=True)))
        if (gathered_in := getattr(self.module, _GATHERED_IN, self.precision)) != self.precision:
            raise InputError(
                f"FSDP has sharded this model for {gathered_in}, and would go on rounding its matrices to that. "
                f"For {self.precision}, build the model anew and load its weights."
            )
        self._root = cast(FSDPModule, self.module)
        self._root.reshard()
        # Outputs may read the head's weight after backward, and the next micro-batch needs it again anyway.
        self._root.set_reshard_after_backward(False, recurse=False)
        self._usage = _Usage(self.module)

    def begin(self) -> None:
        if isinstance(self.module, FSDPModule):
            self.module.reshard()
        super().begin()

    def micro_batch(self, is_last: bool) -> AbstractContextManager[Any]:
        self._root.set_requires_gradient_sync(is_last)
        return self.world.detecting_lost_ranks()

    def finish_gradients(self) -> Sequence[Tensor]:
        self._root.reshard()
        self._usage.drop_unused_gradients(self.world.gather)
        self.average_by_hand([w for w in self._optimized() if w.requires_grad and not isinstance(w, DTensor)])
        if not (gradients := self.gradients()):
            raise no_gradient_error()
        squares = torch.stack(torch._foreach_norm([self._piece(grad) for grad in gradients])).float().square().sum()
        dist.all_reduce(squares)
        norm = squares.sqrt()
        if self.scaler is not None:
            # With the norm among them, an overflow in one rank's slice lowers the scale on all.
            holders = [_holder_of(grad) for grad in (*map(local, gradients), norm)]
            self.scaler.unscale_(SimpleNamespace(param_groups=[{"params": holders}]))  # type: ignore[arg-type]
        return [norm]

    @contextmanager
    def updating(self, norm: float) -> Iterator[Sequence[Any]]:
        # The weights that are kept whole share their groups with sharded ones.
        with implicit_replication(), super().updating(norm) as optimizers:
            yield optimizers

    def gathered(self, tensor: Any) -> Tensor:
        return whole(tensor)

    def overwrite(self, tensor: Any, value: Tensor) -> None:
        local(tensor).copy_(local(placed_like(tensor, value)))

    def optimizer_states(self) -> list[dict[str, Any]]:
        def on_main(value: Any, _: Any) -> Any:
            gathered = whole(value)
            return gathered.cpu() if self.world.is_main else None

        return self._with_tensors_changed(super().optimizer_states(), on_main)

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        super().load_optimizer_states(self._with_tensors_changed(states, _sharded_like))

    def save(self, folder: Path, write_model: Any = None) -> None:
        write_shards(folder, self.world, self._named_state(), [optimizer.state_dict() for optimizer in self.optimizers])

    @torch.no_grad()
    def load(self, folder: Path, *, with_optimizers: bool = True) -> None:
        if is_sharded(folder):
            named = self._named_state()
            for name, value in read_weight_shards(folder, into=named).items():
                if value is not named[name]:
                    self.overwrite(named[name], value.to(self.device))
        else:
            self.load_full_state_dict(checkpoint_weights(folder) if self.world.is_main else {})
        if with_optimizers:
            self.load_optimizer_states(checkpoint_optimizers(folder, self._by_optimizer()))

    def _shard(self, model: nn.Module, device: torch.device) -> None:
        """Fill and shard one unit after another, so that a device never holds more than one of them whole."""
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # type: ignore[arg-type]
        kept_whole = {weight for weight in model.parameters() if not weight.ndim}  # FSDP cannot slice these.
        half = HALF_DTYPES.get(self.precision)
        for tensor in model.buffers():
            tensor.data = tensor.to(device)
        for unit in [*separable_blocks(model), model]:
            weights = [weight for weight in unit.parameters() if not isinstance(weight, DTensor)]
            for weight in weights:
                weight.data, weight.grad = weight.to(device).contiguous(), None
            self.copy_from_main(weights)
            # A unit is gathered in one format, so the few weights that must stay in fp32 are left out of it.
            others = set(weights) - weights_of(matrix_layers(unit))
            is_halved = half is not None and unit is not model and _can_be_halved(weights, others)
            policy = MixedPrecisionPolicy()
            if is_halved:
                policy = MixedPrecisionPolicy(half, reduce_dtype=torch.float32, cast_forward_inputs=False)
                kept_whole |= others
                widen_outside_autocast(unit, device)
                setattr(model, _GATHERED_IN, self.precision)
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=kept_whole)
            if hasattr(sharded, "set_reduce_scatter_unused_params"):
                sharded.set_reduce_scatter_unused_params(True)  # Ranks may have used different weights.

    def _rebind(self, sharded: dict[Tensor, Tensor]) -> None:
        """Sharding makes new parameters. An optimizer built before it would go on updating the old ones."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["params"][:] = [sharded.get(weight, weight) for weight in group["params"]]
            for old in [weight for weight in optimizer.state if weight in sharded]:
                state, new = optimizer.state.pop(old), sharded[old]
                optimizer.state[new] = {name: _sharded_like(value, new) for name, value in state.items()}

    def _by_optimizer(self) -> list[list[Tensor]]:
        return [[w for group in optimizer.param_groups for w in group["params"]] for optimizer in self.optimizers]

    def _with_tensors_changed(self, states: Sequence[Any], change: Callable[[Any, Any], Any]) -> list[dict[str, Any]]:
        """Optimizer states with `change(tensor, its parameter)` in the place of each tensor."""

        def changed(own: dict[str, Any], weight: Tensor) -> dict[str, Any]:
            return {name: change(value, weight) if isinstance(value, Tensor) else value for name, value in own.items()}

        return [
            state | {"state": {number: changed(own, weights[number]) for number, own in sorted(state["state"].items())}}
            for state, weights in zip(states, self._by_optimizer(), strict=True)
        ]

    def _named_state(self) -> dict[str, Any]:
        self._root.reshard()
        return super()._named_state()

    def _named_parameters(self) -> list[tuple[str, Any]]:
        self._root.reshard()
        return super()._named_parameters()

    def _piece(self, tensor: Tensor) -> Tensor:
        return local(tensor.detach()).flatten() if isinstance(tensor, DTensor) else super()._piece(tensor)


def _can_be_halved(weights: Sequence[Tensor], others: set[nn.Parameter]) -> bool:
    """Whether a block is in fp32, and all but the weights of its matrix layers are as small as a norm's."""
    is_fp32 = all(weight.dtype == torch.float32 for weight in weights)
    return is_fp32 and len(others) < len(weights) and all(weight.ndim <= 1 for weight in others)


def _sharded_like(value: Any, weight: Tensor) -> Any:
    is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor) and value.ndim
    return placed_like(weight, value.to(weight.device)) if is_whole and value.shape == weight.shape else value


class _Usage:
    """Notes which weights an update has reached.

    FSDP gives the others gradients of zero, with which an optimizer would decay them. On one device they have none.
    """

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
        self._used = bytearray(len(self._weights))
        numbers = {id(weight): number for number, weight in enumerate(self._weights)}
        for unit in model.modules():
            if isinstance(unit, FSDPModule):
                unwatched = {name: numbers[id(w)] for name, w in unit.named_parameters() if id(w) in numbers}
                for inner_name, inner in unit.named_modules():
                    if inner is not unit and isinstance(inner, FSDPModule):
                        unwatched = {k: n for k, n in unwatched.items() if not k.startswith(f"{inner_name}.")}
                unit.register_forward_pre_hook(partial(self._watch, unwatched))

    def drop_unused_gradients(self, gather: Callable[[bytes], list[bytes]]) -> None:
        for weight, *on_ranks in zip(self._weights, *gather(bytes(self._used)), strict=True):
            if not any(on_ranks):
                weight.grad = None
        self._used = bytearray(len(self._weights))

    def _watch(self, unwatched: dict[str, int], unit: nn.Module, _: Any) -> None:
        """Gradients land on a unit's gathered parameters, which exist from its first forward pass on."""
        for name, gathered in unit.named_parameters() if unwatched else ():
            if name in unwatched and gathered.requires_grad:
                gathered.register_post_accumulate_grad_hook(partial(self._note, unwatched.pop(name)))

    def _note(self, number: int, _: Tensor) -> None:
        self._used[number] = True


def _holder_of(gradient: Tensor) -> Tensor:
    """A stand-in for a parameter, since a loss scaler finds gradients only on tensors."""
    holder = gradient.new_empty(()).expand_as(gradient)
    holder.grad = gradient
    return holder
