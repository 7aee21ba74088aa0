"""DeepSpeed: ZeRO stages 0 to 3, with offload. Its checkpoints are the same files as one device's."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stoker.backends.blocks import recompute_blocks, separable_blocks
from stoker.backends.deepspeed.config import DeepSpeedConfig
from stoker.backends.deepspeed.shell import Inside, Outside, can_be_leaf, give_input_a_gradient
from stoker.backends.deepspeed.zero import Zero, partition_weights
from stoker.backends.sharded import ShardedBackend, build_once, widen_norms
from stoker.backends.wrappers import refuse_parallel_wrapper
from stoker.runtime import console
from stoker.runtime.device import HALF_DTYPES, choose_precision
from stoker.runtime.errors import InputError, require
from stoker.runtime.files import PathLike
from stoker.runtime.state_files import state_key
from stoker.runtime.world import join_world

_NEED_WHOLE_MATRICES = ("Muon", "Adafactor", "LBFGS")
_LOSS_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class DeepSpeedBackend(ShardedBackend):
    """At stage 0 gradients and optimizer are ordinary ones. From stage 1 on, `zero` holds them."""

    def __init__(self, config: PathLike | Mapping[str, Any] | None = None) -> None:
        self.config = DeepSpeedConfig(config)
        with redirect_stdout(sys.stderr):  # Its logger keeps the stream that it finds at import.
            self._deepspeed = require("deepspeed", "deepspeed")
        os.environ.setdefault("LOCAL_RANK", "0")
        # It calls collectives by names that torch has deprecated, which a user can do nothing about.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
        super().__init__(join_world(even_alone=True))
        self.monitor_config = self.config.monitor_config
        self.log_level = logging.ERROR
        self.trains = True
        """False for inference, which builds no optimizer whatever the config names."""
        self.engine: Any = None
        self.zero: Zero | None = None
        self._may_have_new_weights = False
        self._has_gradients = False
        self._own_device = torch.device(self._deepspeed.get_accelerator().current_device_name())
        self._norm_hooks: list[RemovableHandle] = []

    def complete(self, module: nn.Module, optimizer: Any, scheduler: Any) -> tuple[Any, Any]:
        if not self.trains:
            return None, None
        optimizer = self.config.optimizer_for(module, optimizer)
        return optimizer, self.config.scheduler_for(optimizer, scheduler)

    def build_model(
        self, build: Callable[[], nn.Module], device: torch.device, *, recompute: bool = False
    ) -> nn.Module:
        if self.config.stage != 3:
            return super().build_model(build, device, recompute=recompute)
        model = build_once(build, self.world)  # It stays on the host until the engine starts.
        if recompute:
            recompute_blocks(model)
        return model

    def attach(self, module: nn.Module, optimizers: Sequence[Optimizer], **settings: Any) -> None:
        refuse_parallel_wrapper(module, "DeepSpeed")
        if len(optimizers) > 1:
            raise InputError("DeepSpeed takes one optimizer. Use parameter groups, or another back end.")
        if self.engine is not None:
            self.engine.destroy()
        self.engine = self.zero = None
        for hook in self._norm_hooks:
            hook.remove()
        if self.config.stage != 3:
            module.to(self._own_device)
        if settings.get("precision") == "auto":
            wanted = self.config.compile_settings().get("mixed_precision", "auto")
            settings["precision"] = choose_precision(wanted, self._own_device)
        super().attach(module, optimizers, **settings)

    def distribute(self) -> None:
        self.config.check_update(self.accumulation, self.max_grad_norm, self.precision)
        stage, groups = self._choose_stage(), [list(group) for group in self.parameter_groups()]
        inside = Inside(self.runner, self.autocast)
        inside.half_dtype = HALF_DTYPES.get(self.precision) if stage else None
        if stage == 3:
            # A block is gathered as a whole, so it may read a layer's weight without calling the layer.
            for block in separable_blocks(self.module):
                if can_be_leaf(block):
                    self._deepspeed.utils.set_z3_leaf_module(block, True)
                    block.register_forward_pre_hook(give_input_a_gradient)
        self.engine = self._start_engine(inside, stage)
        self._norm_hooks = widen_norms(self.module) if inside.half_dtype else []
        if stage == 3:
            self._gather_outer_weights_with(inside, self.module)
        if stage and self.optimizers:
            self.zero = Zero(self.engine.optimizer, self.optimizers[0], groups, self.world)
            self.zero.wrapper.loss_scaler.raise_error_at_min_scale = False
        self.runner = Outside(self.engine)
        self.begin()

    def begin(self) -> None:
        super().begin()
        if self.zero is not None:
            self.scaler = None  # ZeRO scales the loss itself.
            self._may_have_new_weights = self.precision == "fp32"

    def check_batch_size(self, batch_size: int | None) -> None:
        if batch_size is not None:
            self.config.check_batch_size(batch_size, self.accumulation * self.world.size)

    def micro_batch(self, is_last: bool) -> AbstractContextManager[Any]:
        self.engine.set_gradient_accumulation_boundary(is_last)
        return self.world.detecting_lost_ranks()

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self._has_gradients = True
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        self.engine.backward(scaled, retain_graph=retain_graph, scale_wrt_gas=False)

    def parameter_groups(self) -> list[list[Any]]:
        return super().parameter_groups() if self.zero is None else self.zero.groups

    def finish_gradients(self) -> Sequence[Tensor]:
        if not self._has_gradients:
            raise InputError("train_step calls loss.backward() itself. With DeepSpeed, call self.loss_backward(loss).")
        if self.zero is not None:
            return [self.zero.gradient_norm(self.device)]
        self.average_by_hand(self._outside_the_model())
        return super().finish_gradients()

    def gradient_pieces(self) -> dict[str, Tensor]:
        if self.zero is None:
            return super().gradient_pieces()
        whole, scale = self._deepspeed.utils.safe_get_full_grad, self.zero.wrapper.loss_scale
        trained = ((name, weight) for name, weight in self._named_parameters() if weight in self.zero.stretches)
        return {name: self._piece(whole(weight)) / scale for name, weight in trained}

    def weight_pieces(self) -> dict[str, Tensor]:
        return {name: self._piece(self.gathered(weight)).clone() for name, weight in self._named_parameters()}

    @contextmanager
    def updating(self, norm: float) -> Iterator[Sequence[Any]]:
        if self.zero is None:
            self.clip(norm)
        elif self._may_have_new_weights:
            # ZeRO's own copy would undo what was loaded. Sooner, it could take an average that is only on trial.
            self.zero.wrapper.refresh_fp32_params()
            self._may_have_new_weights = False
        yield []  # The engine steps its optimizer itself.
        self._step(discard=False)
        self.clear_gradients()
        self.share_statistics()

    def clear_gradients(self) -> None:
        if self.zero is not None and self._has_gradients:
            self._step(discard=True)
        self._has_gradients = False
        super().clear_gradients()

    def update_loss_scale(self, overflowed: bool) -> bool:
        if self.zero is None:
            return super().update_loss_scale(overflowed)
        scaler = self.zero.wrapper.loss_scaler
        return overflowed and scaler.dynamic and scaler.cur_scale > scaler.min_scale

    def gathered(self, tensor: Any) -> Tensor:
        with self._whole(tensor):
            value = tensor.detach().clone()
        if value.dtype not in HALF_DTYPES.values():
            return value
        if self.zero is None or tensor not in self.zero.stretches:
            return value.float()
        # The fp32 copy has all the digits, unless a callback has put other weights into the model since.
        exact = self.zero.gather(tensor, self.zero.stretches[tensor].partition)
        return exact.where(exact.to(value.dtype) == value, value)

    def overwrite(self, tensor: Any, value: Tensor) -> None:
        with self._whole(tensor, modifier_rank=0):
            tensor.data.copy_(value)
        if self.zero is not None and tensor in self.zero.stretches:
            self.zero.put(tensor, self.zero.stretches[tensor].partition, value)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return super().optimizer_states() if self.zero is None else [self.zero.state_dict()]

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        if self.zero is None:
            super().load_optimizer_states(states)
        else:
            self.zero.load_state_dict(*states)

    def state_dict(self) -> dict[str, Any]:
        if self.zero is None or self.precision != "fp16":
            return super().state_dict()
        scaler = vars(self.zero.wrapper.loss_scaler)
        return {"zero_scaler": {name: scaler[name] for name in _LOSS_SCALER_STATE if name in scaler}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self.zero is not None and self.precision == "fp16":
            vars(self.zero.wrapper.loss_scaler).update(state.get("zero_scaler", {}))

    def _step(self, *, discard: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(True)
        with nullcontext() if self.zero is None else self.zero.stepping(discard=discard):
            self.engine.step()
        self._has_gradients = False

    def _choose_stage(self) -> int:
        stage = self.config.stage
        if not self.optimizers:
            return 3 if stage == 3 else 0  # The stages between shard only what training needs.
        optimizer = self.optimizers[0]
        if stage and (kind := state_key(optimizer)) in _NEED_WHOLE_MATRICES:
            if not self.config.is_given:
                console.say(f"{kind} needs whole matrices, so DeepSpeed runs without ZeRO.")
                return 0
            raise InputError(
                f"{kind} needs whole matrices, and ZeRO stage {stage} gives it flat slices. "
                "Use --optimizer adamw, or stage 0, or --backend fsdp, which gathers them."
            )
        if stage and not all(any(weight.requires_grad for weight in group) for group in self.parameter_groups()):
            raise InputError("ZeRO cannot take a parameter group that is all frozen. Leave it out of the optimizer.")
        if stage and self._outside_the_model():
            raise InputError("ZeRO trains only the model's own parameters. Make the optimizer's others part of it.")
        if stage and self.precision == "fp16" and self._own_device.type == "cpu":
            raise InputError("ZeRO does not run fp16 on a CPU. Use bf16 or fp32.")
        return stage

    def _start_engine(self, inside: Inside, stage: int) -> Any:
        self._deepspeed.utils.logger.setLevel(self.log_level)
        config = self.config.for_engine(stage, self.accumulation, self.max_grad_norm, self.precision)
        # On a CPU it would first spend a minute compiling an exchange that only its inference kernels use.
        with patch("deepspeed.comm.torch.build_shm_op", lambda: None), redirect_stdout(sys.stderr):
            try:
                if stage == 3:
                    partition_weights(inside, config, self._own_device, inside.half_dtype)
                optimizer = next(iter(self.optimizers), None)
                return self._deepspeed.initialize(model=inside, optimizer=optimizer, config=config)[0]
            except (AssertionError, ValueError, TypeError, self._deepspeed.DeepSpeedConfigError) as error:
                raise InputError(f"{self.config.name} is refused by DeepSpeed: {error}") from error

    def _gather_outer_weights_with(self, *modules: nn.Module) -> None:
        """Stage 3 gathers a weight when its layer is called, but a tied head reads the embedding's directly."""
        in_blocks = {weight for block in separable_blocks(self.module) for weight in block.parameters()}
        for weight in self.module.parameters():
            for module in modules if weight not in in_blocks else ():
                self._deepspeed.zero.register_external_parameter(module, weight)

    def _whole(self, tensor: Any, modifier_rank: int | None = None) -> Any:
        is_sharded = hasattr(tensor, "ds_id")
        return self._deepspeed.zero.GatheredParameters(tensor, modifier_rank=modifier_rank, enabled=is_sharded)
