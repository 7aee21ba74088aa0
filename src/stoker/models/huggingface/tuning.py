"""Fast paths for tuning a Hugging Face model: LoRA layers and norms that read their activations far fewer times.

The modules and their weights stay those of PEFT and transformers. Only their `forward` is replaced.
"""

import copy
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.attention import attend_natively
from stoker.kernels.int8 import Int8Matrix, Int8Weight, LowRank, int8_of
from stoker.kernels.lora import lora_linear
from stoker.kernels.native import LANES, kernels_for
from stoker.kernels.pointwise import rms_norm_natively
from stoker.models.huggingface.loading import is_llama_like
from stoker.models.huggingface.packing import PackedAttention
from stoker.models.huggingface.scoring import score_targets_only
from stoker.runtime.randomness import forked_random
from stoker.runtime.weights import count_parameters

# Copies in 8 bits of so many weights take about the memory that the kernels save. A larger model keeps none.
_MOST_WEIGHTS_COPIED = 2e8
_PLAIN_LAYERS = ("Linear", "Conv1D")


def ready_for_rows(model: Any) -> Any:
    """The model with every fast path for training that is exact for it, in evaluation mode."""
    if hasattr(model, "peft_config"):
        _fuse_adapters(model)
    _fuse_norms(model)
    _fuse_attention(model)
    score_targets_only(model.eval())
    return model


def _fuse_adapters(model: Any) -> None:
    """Replace the forward pass of each plain LoRA layer. Its variants, and those on quantised weights, keep PEFT's."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is not Linear or layer.lora_variant or len(layer.lora_A) != 1:
            continue
        (name,) = layer.lora_A
        is_plain = isinstance(layer.lora_dropout[name], nn.Identity) and layer.lora_B[name].bias is None
        is_frozen = not any(weight.requires_grad for weight in layer.base_layer.parameters())
        if is_plain and is_frozen and type(layer.base_layer).__name__ in _PLAIN_LAYERS:
            layer.forward = partial(_adapted, layer, name)
    _fuse_gates(model)


def _adapted(layer: Any, name: str, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """The layer's output for `x`, or with a gate for `silu(gate) * x`."""
    base = layer.base_layer
    if torch.compiler.is_compiling() or layer.disable_adapters or layer.merged or not base.weight.numel():
        # ZeRO-3 fills a weight only while its own module runs.
        return type(layer).forward(layer, x if gate is None else F.silu(gate) * x)
    up, scale = layer.lora_B[name].weight.T, layer.scaling[name]
    adapter = LowRank(layer.lora_A[name].weight, up if scale == 1 else up * scale)
    return lora_linear(x, _weight_of(base), base.bias, adapter, gate=gate, int8=int8_of(base))


def _weight_of(layer: Any) -> Tensor:
    """As (outputs, inputs)."""
    return layer.weight.T if type(layer).__name__ == "Conv1D" else layer.weight


def multiply_in_8_bits(model: Any, dtype: torch.dtype, *, both_ways: bool) -> None:
    """While the model is in training mode, its frozen linear layers multiply in 8 bits. Evaluation is as it was."""
    head = model.get_output_embeddings()
    is_kept = count_parameters(model.parameters()) <= _MOST_WEIGHTS_COPIED
    for layer in filter(_is_plain_and_frozen, model.modules()):
        if layer is not head:
            layer.int8 = Int8Weight(_weight_of(layer), dtype, both_ways, is_kept=is_kept)
            layer.forward = partial(_frozen, layer, layer.forward)
        elif is_kept:  # The loss takes its product, on too few rows to repay a new copy each time.
            layer.int8 = Int8Weight(layer.weight, dtype, both_ways, is_head=True)


def generate_in_8_bits(model: Any, dtype: torch.dtype) -> None:
    """From now on the frozen linear layers multiply in 8 bits, outside autograd. Greedy text can then differ."""
    for layer in filter(_is_plain_and_frozen, model.modules()):
        layer.rounded = Int8Matrix(_weight_of(layer), dtype)
        layer.forward = partial(_rounded, layer)


def _rounded(layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return layer.rounded.linear(x, layer.bias, residual)


def _is_plain_and_frozen(layer: Any) -> bool:
    is_plain = type(layer).__name__ in _PLAIN_LAYERS and not hasattr(layer, "base_layer")
    return is_plain and not any(weight.requires_grad for weight in layer.parameters())


def _frozen(layer: Any, stock: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not (int8 := int8_of(layer)):
        return stock(x)
    return lora_linear(x, _weight_of(layer), layer.bias, None, int8=int8)


def _fuse_gates(model: nn.Module) -> None:
    """Hand the gate of each feed-forward layer that is found to be a SwiGLU to its adapted last layer."""
    for module in model.modules():
        parts = dict(module.named_children())
        is_adapted = getattr(getattr(parts.get("down_proj"), "forward", None), "func", None) is _adapted
        if is_adapted and parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"} and _is_swiglu(module):
            module.forward = partial(_gated, module)


@torch.no_grad()
def _is_swiglu(module: Any) -> bool:
    """Tried with large values in place of its layers' outputs, on which any cap or scale shows."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    x, gate, up = 30 * torch.randn(3, 1, 4, 64, generator=torch.Generator().manual_seed(0))
    trial = copy.copy(module)
    trial.training = True
    trial._modules = {"act_fn": module.act_fn}
    vars(trial).update(gate_proj=lambda x: x + gate, up_proj=lambda x: x * up, down_proj=torch.neg)
    try:
        with forked_random():
            return torch.allclose(type(module).forward(trial, x), -F.silu(x + gate) * (x * up), rtol=1e-5, atol=1e-6)
    except Exception:  # It asks more of its layers than their outputs.
        return False


def _gated(module: Any, x: Tensor) -> Tensor:
    return module.down_proj(module.up_proj(x), module.gate_proj(x))


def _fuse_attention(model: nn.Module) -> None:
    """Leave the rotary positions of packed rows to the attention in C. The trial of packing checks the result."""
    for module in model.modules():
        if is_llama_like(module, "Attention"):
            module.forward = partial(_attended, module)


def _attended(module: Any, *args: Any, **inputs: Any) -> Any:
    x, packed = inputs.get("hidden_states"), inputs.get("attention_mask")
    has_dropout = module.training and module.attention_dropout
    if x is None or not isinstance(packed, PackedAttention) or has_dropout or not (kernels := packed.kernels(x)):
        return type(module).forward(module, *args, **inputs)
    layers = (module.q_proj, module.k_proj, module.v_proj)
    query, key, value = (layer(x).unflatten(-1, (-1, module.head_dim)) for layer in layers)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    parts = torch.cat((query, key, value), dim=2).unflatten(2, (-1, key.shape[2]))
    rotation = torch.stack([each[..., : module.head_dim // 2].float() for each in inputs["position_embeddings"]], -1)
    return module.o_proj(attend_natively(kernels, parts, rotation, spans=packed.spans).flatten(2)), None


def _fuse_norms(model: nn.Module) -> None:
    """Replace the forward pass of each module that is found to compute an RMS norm."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and (form := _form_of(module)):
            module.forward = partial(_normed, module, *form)


@torch.no_grad()
def _form_of(norm: Any) -> tuple[float, int] | None:
    """The norm's epsilon, and what it adds to its weight: 0, or 1 in Gemma's manner. None if it does more."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    weights = dict(norm.named_parameters())
    if not isinstance(eps, float) or list(weights) != ["weight"] or norm.weight.ndim != 1:
        return None
    if len(inspect.signature(norm.forward).parameters) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    weight, *rows = torch.randn(3, len(norm.weight), generator=generator)
    x = torch.stack([rows[0], rows[1] * eps**0.5])[None]
    found = torch.func.functional_call(norm, {"weight": weight}, x)
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    fits = (offset for offset in (0, 1) if torch.allclose(found, normed * (weight + offset), rtol=1e-4, atol=1e-5))
    return next(((eps, offset) for offset in fits), None)


def _normed(norm: Any, eps: float, offset: int, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not x.numel():
        return type(norm).forward(norm, x)
    weight = norm.weight + offset if offset else norm.weight
    if not x.shape[-1] % LANES and (kernels := kernels_for(x.dtype, x, weight)):
        return rms_norm_natively(kernels, x, eps, weight)
    if x.is_cpu:
        return _RmsNorm.apply(x.reshape(-1, x.shape[-1]).contiguous(), eps).view(x.shape) * weight
    with torch.autocast("cuda", enabled=False):  # It would widen the input, though the kernel sums in fp32 anyway.
        if weight.dtype == x.dtype:
            return F.rms_norm(x, weight.shape, weight, eps)
        return F.rms_norm(x, weight.shape, None, eps) * weight


class _RmsNorm(torch.autograd.Function):
    """Stays in the type of its input, and keeps nothing else of that size for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        lengths.square_().add_(eps * x.shape[1]).sqrt_()
        ctx.save_for_backward(x, lengths)
        return x * (math.sqrt(x.shape[1]) / lengths).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, lengths = ctx.saved_tensors
        # Weight normalisation also scales each row to a set length, and torch has one fused kernel for its gradient.
        wanted = x.new_full(lengths.shape, math.sqrt(x.shape[1]))
        return torch.ops.aten._weight_norm_interface_backward(grad.contiguous(), x, wanted, lengths, 0)[0], None
