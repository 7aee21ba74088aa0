"""The protocol of a back end, written as the one for a single device. The others override what differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker.backends.blocks import recompute_blocks
from stoker.backends.shard_files import is_sharded, read_optimizer_shards, read_weight_shards
from stoker.backends.wrappers import plain_name, unwrap
from stoker.optim.shards import local
from stoker.runtime.adapter_folder import weights_file
from stoker.runtime.device import Precision, autocast, choose_precision
from stoker.runtime.errors import InputError
from stoker.runtime.state_files import read_state, write_state
from stoker.runtime.weights import WEIGHTS_FILE, read_weights, write_weights
from stoker.runtime.world import World

OPTIMIZER_FILE = "optimizer.pt"
SMALLEST_LOSS_SCALE = 2.0**-14


class Backend:
    """Wraps the model, runs backward and prepares the update. It never owns the data or the step count."""

    is_sharded = False
    """Whether a rank holds only its share of the weights, gradients or optimizer state."""

    def __init__(self, world: World | None = None) -> None:
        self.world = world or World()
        self.precision: Precision = "fp32"
        self.scaler: torch.amp.GradScaler | None = None
        self.loss_factor = 1.0
        """What a loss is multiplied by to undo the engine's own averaging of gradients."""
        self.monitor_config: Mapping[str, Any] | None = None
        """Where the engine's own config file asks monitors to write."""

    def complete(self, module: nn.Module, optimizer: Any, scheduler: Any) -> tuple[Any, Any]:
        """The optimizer and scheduler to train with: those given, or else those that the engine's config names."""
        return optimizer, scheduler

    def build_model(
        self, build: Callable[[], nn.Module], device: torch.device, *, recompute: bool = False
    ) -> nn.Module:
        """Build a task's model on its device. With `recompute`, its blocks checkpoint their activations."""
        model = build().to(device)
        if recompute:
            recompute_blocks(model)
        return model

    def attach(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        *,
        precision: str = "fp32",
        max_grad_norm: float | None = None,
        accumulation: int = 1,
    ) -> None:
        """Take the settings of `compile`."""
        self.module = unwrap(module)
        self.runner = module
        """What a forward pass calls: the module with its wrappers."""
        self.optimizers, self.max_grad_norm, self.accumulation = list(optimizers), max_grad_norm, accumulation
        self._wanted_precision = precision
        self.begin()

    def begin(self) -> None:
        """Get ready to fit, evaluate or predict. The model may have moved since it was attached."""
        self.device = device_of(self.module)
        self.precision = choose_precision(self._wanted_precision, self.device)
        if self.precision != "fp16":
            self.scaler = None
        elif self.scaler is None or self.scaler._device != self.device.type:
            self.scaler = torch.amp.GradScaler(self.device.type)

    def check_batch_size(self, batch_size: int | None) -> None:
        """Refuse a loader whose batches contradict the engine's own config."""

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.precision)

    def inference_module(self) -> nn.Module:
        """What evaluation and prediction call."""
        return self.runner

    def micro_batch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Encloses one forward and backward pass. Ranks exchange gradients only in an update's last."""
        return nullcontext()

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        (loss if self.scaler is None else self.scaler.scale(loss)).backward(retain_graph=retain_graph or None)

    def parameter_groups(self) -> list[list[Any]]:
        """The parameters of each group of each optimizer, whatever the engine has put in their place."""
        return [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]

    def gradients(self) -> list[Tensor]:
        """The gradients that the optimizers would apply."""
        return [grad for group in self.parameter_groups() for weight in group if (grad := weight.grad) is not None]

    def gradient_pieces(self) -> dict[str, Tensor]:
        """This rank's flat share of each finished gradient, so that squares and products add up over the ranks."""
        named = ((name, weight.grad) for name, weight in self._named_parameters())
        return {name: self._piece(grad) for name, grad in named if grad is not None}

    def weight_pieces(self) -> dict[str, Tensor]:
        """The same shares of the weights."""
        return {name: self._piece(weight) for name, weight in self._named_parameters()}

    def finish_gradients(self) -> Sequence[Tensor]:
        """Unscale the update's gradients. Returns norms, unread and alike on all ranks, whose own norm is theirs."""
        if self.scaler is not None:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        gradients = [grad.coalesce().values() if grad.is_sparse else grad for grad in self.gradients()]
        if not gradients:
            raise no_gradient_error()
        return torch._foreach_norm(gradients)

    @contextmanager
    def updating(self, norm: float) -> Iterator[Sequence[Any]]:
        """Clip the finite gradients, whose norm is `norm`, yield the optimizers to step, and clear the gradients."""
        self.clip(norm)
        yield self.optimizers
        self.clear_gradients()

    def clip(self, norm: float) -> None:
        if self.max_grad_norm and norm > self.max_grad_norm:
            torch._foreach_mul_([local(grad) for grad in self.gradients()], self.max_grad_norm / (norm + 1e-6))

    def clear_gradients(self) -> None:
        for group in self.parameter_groups():
            for weight in group:
                weight.grad = None

    def update_loss_scale(self, overflowed: bool) -> bool:
        """End an attempt, applied or not. True if the loss scale explains an overflow and has been lowered."""
        if self.scaler is None:
            return False
        self.scaler.update()
        return overflowed and self.scaler.get_scale() >= SMALLEST_LOSS_SCALE

    def shapes(self) -> dict[str, Tensor]:
        """The whole model's state dict under plain names, as tensors without data."""
        return {
            name: torch.empty(shape_of(tensor), dtype=tensor.dtype, device="meta")
            for name, tensor in self._named_state().items()
            if isinstance(tensor, Tensor)
        }

    def full_state_dict(self) -> dict[str, Tensor]:
        """The whole model under plain names. Every rank calls this; rank 0 at least gets the result."""
        return {plain_name(self.module, key): value for key, value in self.module.state_dict().items()}

    def load_full_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> Any:
        """Load weights under plain names; returns the missing and unexpected keys, as torch does."""
        actual = {plain_name(self.module, key): key for key in self.module.state_dict()}
        return self.module.load_state_dict({actual.get(key, key): value for key, value in state.items()}, strict)

    def frozen_names(self) -> list[str]:
        named = self._named_state().items()
        return [name for name, value in named if isinstance(value, nn.Parameter) and not value.requires_grad]

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each optimizer's whole state dict. Every rank calls this; rank 0 at least gets the result."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Load whole state dicts, which every rank passes."""
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def save(self, folder: Path, write_model: Callable[[dict[str, Tensor], Path], None] = write_weights) -> None:
        """Write weights and optimizer state into a checkpoint. Every rank calls this."""
        weights, states = self.full_state_dict(), self.optimizer_states()

        def write() -> None:
            if self.device.type not in ("cpu", "cuda"):  # MPS crashes if two threads copy from it.
                write_model(weights, folder / WEIGHTS_FILE)
                write_state(states, folder / OPTIMIZER_FILE)
                return
            with ThreadPoolExecutor(1) as pool:
                written = pool.submit(write_model, weights, folder / WEIGHTS_FILE)
                write_state(states, folder / OPTIMIZER_FILE)
                written.result()

        self.world.on_main(write)

    def load(self, folder: Path, *, with_optimizers: bool = True) -> None:
        """Read back what any back end's `save` wrote. Every rank calls this."""
        self.load_full_state_dict(checkpoint_weights(folder))
        if with_optimizers:
            self.load_optimizer_states(checkpoint_optimizers(folder))

    def state_dict(self) -> dict[str, Any]:
        """The back end's own small state, the same on every rank."""
        return {} if self.scaler is None else {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.scaler is not None and "scaler" in state:
            self.scaler.load_state_dict(state["scaler"])

    def _named_parameters(self) -> list[tuple[str, Any]]:
        return [(plain_name(self.module, name), weight) for name, weight in self.module.named_parameters()]

    def _named_state(self) -> dict[str, Any]:
        """The parameters and buffers themselves, under every plain name that the state dict has for them."""
        return {plain_name(self.module, key): value for key, value in self.module.state_dict(keep_vars=True).items()}

    def _piece(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_dense().flatten().tensor_split(self.world.size)[self.world.rank]


def checkpoint_weights(folder: Path) -> dict[str, Tensor]:
    """The whole model in a checkpoint, read by one process."""
    return read_weight_shards(folder) if is_sharded(folder) else read_weights(weights_file(folder))


def checkpoint_optimizers(folder: Path, parameters: Sequence[Sequence[Tensor]] = ()) -> list[dict[str, Any]]:
    """The optimizers' states in a checkpoint: whole, unless it is in shards and their `parameters` are given."""
    return read_optimizer_shards(folder, parameters) if is_sharded(folder) else read_state(folder / OPTIMIZER_FILE)


def no_gradient_error() -> InputError:
    return InputError(
        "No parameter of the optimizer received a gradient. Build the optimizer from this model's "
        "parameters, and check that they are not all frozen."
    )


def device_of(module: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), torch.device("cpu"))


def shape_of(weight: Any) -> torch.Size:
    """ZeRO stage 3 leaves an empty tensor in a parameter's place."""
    return getattr(weight, "ds_shape", weight.shape)


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, also for a model that is spread over devices."""
    try:
        return torch.stack(list(scalars))
    except RuntimeError:
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
