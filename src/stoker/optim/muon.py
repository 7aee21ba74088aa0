"""Muon: momentum, made nearly orthogonal, for the hidden matrices; AdamW for everything else."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from stoker.kernels import matmul, native
from stoker.optim.shards import local, placed_like, whole
from stoker.runtime.device import has_native_bf16

# Newton-Schulz coefficients: each row is the polynomial ax + bx^3 + cx^5 that lies nearest to 1 on the range of
# singular values left by the row before.
# Three rows lift those above 0.03 of the largest, and five those above 0.002; a small matrix gains nothing from five.
_THREE_STEPS = ((7.3625, -20.7434, 15.1606), (2.9175, -2.1824, 0.4755), (2.0463, -1.4295, 0.3934))
_FIVE_STEPS = (
    (8.4268, -24.9361, 18.4925),
    (4.1116, -3.0591, 0.5750),
    (3.7146, -2.7781, 0.5429),
    (2.7820, -2.0749, 0.4635),
    (1.9931, -1.3758, 0.3878),
)
_MOST_ROWS_FOR_THREE_STEPS = 256
_FEWEST_ROWS_FOR_BF16 = 128
_MOST_NATIVE_ROWS_IN_FP32 = 192
# The polynomials soar just past their range, where rounding could otherwise push a singular value.
_HEADROOM = 1.02
# AdamW's updates have about this root mean square. Matching it lets one learning rate serve both rules.
_UPDATE_RMS = 0.2
_ELEMENTS_PER_BATCH = 1 << 25
_TINY = 1e-30


def _newton_schulz_coefficients(rows: int) -> list[tuple[float, float, float]]:
    steps = _THREE_STEPS if rows <= _MOST_ROWS_FOR_THREE_STEPS else _FIVE_STEPS
    return [(a / _HEADROOM, b / _HEADROOM**3, c / _HEADROOM**5) for a, b, c in steps]


def _dtype_for(rows: int, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if rows >= _FEWEST_ROWS_FOR_BF16 and has_native_bf16(device) else torch.float32


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of a batch of wide matrices near 1, keeping their singular vectors."""
    rows = matrices.shape[1]
    x = matrices.to(_dtype_for(rows, matrices.device))
    for index, (a, b, c) in enumerate(_newton_schulz_coefficients(rows)):
        gram = x @ x.mT
        if index == 0:
            # This bounds the largest singular value more tightly than the matrix's own norm, which saves a step.
            bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=_TINY)
            x, gram = x * bound.rsqrt(), gram / bound
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a)
    return x


class Muon(Optimizer):
    """Muon for the groups marked `"muon": True`, whose `betas[0]` is its Nesterov momentum, and AdamW for the rest.

    Unlike `torch.optim.Muon` it takes convolutions and sharded weights, and updates matrices of one shape together.
    """

    state_key = "Muon"

    def __init__(self, params: ParamsT, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        # With "fused", loading a state dict puts AdamW's step counts on the device, where its kernel reads them.
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                    (self._muon if group.get("muon") else self._adamw)(parameters, group)
        return loss

    def _moment(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        adamw(
            params=[local(parameter) for parameter in parameters],
            grads=[local(parameter.grad) for parameter in parameters],
            exp_avgs=[local(self._moment(parameter, "exp_avg")) for parameter in parameters],
            exp_avg_sqs=[local(self._moment(parameter, "exp_avg_sq")) for parameter in parameters],
            max_exp_avg_sqs=[],
            state_steps=[self.state[parameter]["step"] for parameter in parameters],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for parameter in parameters:
            alike[parameter.numel(), min(_sides(parameter)), parameter.device].append(parameter)
        for (size, shorter, device), same in alike.items():
            if kernels := self._kernels_for(same, shorter, device):
                self._update_natively(same, group, kernels)
                continue
            count = max(1, _ELEMENTS_PER_BATCH // size)
            for start in range(0, len(same), count):
                self._update_alike(same[start : start + count], group)

    def _operands_of(self, parameter: Any) -> tuple[Tensor, Tensor, Tensor]:
        return parameter, parameter.grad, self._moment(parameter, "momentum_buffer")

    def _kernels_for(self, parameters: list[Any], shorter: int, device: torch.device) -> native.Kernels | None:
        tensors = [x for parameter in parameters for x in self._operands_of(parameter)]
        is_plain = all(x.dtype == torch.float32 and x.is_contiguous() for x in tensors)
        dtype = _dtype_for(shorter, device)
        is_faster = not matmul.HAS_MATRIX_UNITS if dtype == torch.bfloat16 else shorter <= _MOST_NATIVE_ROWS_IN_FP32
        fills_threads = len(parameters) >= torch.get_num_threads()  # Each takes whole matrices.
        return native.kernels_for(dtype, *tensors) if is_plain and is_faster and fills_threads else None

    def _update_natively(self, parameters: list[Any], group: dict[str, Any], kernels: native.Kernels) -> None:
        shorter, longer = sorted(_sides(parameters[0]))
        table = native.table([(*self._operands_of(parameter), *_sides(parameter)) for parameter in parameters])
        coefficients = torch.tensor(_newton_schulz_coefficients(shorter), dtype=torch.float32, device="cpu")
        lr = float(group["lr"])
        factors = float(group["betas"][0]), 1 - lr * group["weight_decay"], lr * _UPDATE_RMS * math.sqrt(longer)
        scratch = kernels.scratch("muon", shorter, longer)
        kernels.call("muon", table, coefficients, scratch, len(parameters), len(coefficients), *factors)
        torch.autograd.graph.increment_version(parameters)

    def _update_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        beta = group["betas"][0]
        grads = [parameter.grad for parameter in parameters]
        momenta = [self._moment(parameter, "momentum_buffer") for parameter in parameters]
        torch._foreach_lerp_(momenta, grads, 1 - beta)
        # An orthogonal matrix cannot be made from its shards, so each rank gathers the whole and repeats the work.
        directions = torch.stack([_wide(whole(x)) for x in torch._foreach_lerp(grads, momenta, beta)]).float()
        # Evening out the neurons first keeps those with large gradients from taking most of the update.
        directions.mul_(directions.square().sum(1, keepdim=True).add_(_TINY).rsqrt_())
        updates = [
            local(placed_like(parameter, (update if _is_wide(parameter) else update.T).reshape(parameter.shape)))
            for parameter, update in zip(parameters, orthogonalize(directions), strict=True)
        ]
        weights = [local(parameter) for parameter in parameters]
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-group["lr"] * _UPDATE_RMS * math.sqrt(directions.shape[2]))


def _sides(weight: Tensor) -> tuple[int, int]:
    """Rows and columns of a weight as a matrix: a convolution has one row per filter."""
    return weight.shape[0], weight.numel() // weight.shape[0]


def _is_wide(weight: Tensor) -> bool:
    rows, columns = _sides(weight)
    return rows < columns


def _wide(weight: Tensor) -> Tensor:
    return weight.flatten(1) if _is_wide(weight) else weight.flatten(1).T
