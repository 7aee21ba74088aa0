"""The output head and its loss, without ever holding the logits of a whole large batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stoker.kernels.int8 import Int8Weight
from stoker.kernels.matmul import compute_dtype, multiplier, product, stock_linear
from stoker.kernels.native import kernels_for
from stoker.runtime.labels import IGNORED

# Logits per matrix product: enough rows to use the processor well, and at most 512 MB.
_CHUNK = 1 << 27
# Logits per softmax on a CPU, so that its fp32 temporaries stay in cache.
_SLAB = 1 << 17
# A GPU's matrix units need aligned rows, which GPT-2's 50,257 tokens don't give.
_ALIGNMENT = 64
# Gradients are taken before a loss scaler has had its say. The weight's is a sum over rows, which must fit in fp16.
_FP16_HEADROOM = 64


def head_logits(hidden: Tensor, weight: Tensor, cap: float | None = None) -> Tensor:
    """The score of every token at every position."""
    logits = stock_linear(hidden, weight)
    return logits if cap is None else cap * torch.tanh(logits / cap)


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, cap: float | None = None, int8: Int8Weight | None = None
) -> Tensor:
    """Mean cross-entropy of `head_logits` over the targets that are not `IGNORED`, in fp32. With none, it is 0."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    real = targets != IGNORED
    count = real.sum().clamp(min=1)
    if torch.compiler.is_compiling() or cap is not None:
        logits = head_logits(hidden, _aligned(weight, weight.dtype), cap)[:, : len(weight)]
        return F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum") / count
    if hidden.is_cpu and count < len(targets):  # On a GPU, picking rows would make the host wait.
        hidden, targets = hidden[real], targets[real]
    return _ChunkedLoss.apply(hidden, weight, targets, torch.is_grad_enabled(), False, int8) / count


def head_losses(hidden: Tensor, weight: Tensor, targets: Tensor, int8: Int8Weight | None = None) -> Tensor:
    """The cross-entropy of each row of `hidden`, in fp32, for a loss that weights its targets unequally."""
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return _ChunkedLoss.apply(hidden, weight, targets, torch.is_grad_enabled(), True, int8)
    # The weight's gradient must wait for the rows' own, by when a sharded weight is no longer whole.
    head, rows = weight.to(compute_dtype(hidden), copy=True), max(1, _CHUNK // len(weight))

    def losses(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, head).float(), y, reduction="none")

    if len(hidden) <= rows:
        return losses(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(losses, x, y, use_reentrant=False) for x, y in chunks])


def _aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in `dtype`, with rows of zeros added where they make the products faster."""
    missing = -len(weight) % _ALIGNMENT
    if missing == 0 or (weight.is_cpu and dtype == weight.dtype):
        return weight.to(dtype)
    padded = weight.new_empty(len(weight) + missing, weight.shape[1], dtype=dtype)
    padded[: len(weight)], padded[len(weight) :] = weight, 0
    return padded


def _losses(logits: Tensor, targets: Tensor, vocabulary: int, with_gradient: bool) -> list[Tensor]:
    """The loss of each row, in parts. With `with_gradient`, the logits are overwritten by their gradient."""
    # A target that is no token is left for torch to refuse.
    if (kernels := kernels_for(logits.dtype, logits)) and 0 <= targets.min() <= targets.max() < vocabulary:
        rows, stride = logits.shape
        each = logits.new_empty(rows, dtype=torch.float32)
        tensors = (logits, targets.long().contiguous(), each, kernels.scratch("cross_entropy", vocabulary))
        kernels.call("cross_entropy", *tensors, rows, vocabulary, stride, with_gradient)
        return [each]
    slab = max(torch.get_num_threads(), _SLAB // vocabulary) if logits.is_cpu else len(logits)
    parts = zip(logits[:, :vocabulary].split(slab), targets.split(slab), strict=True)
    return [_loss_and_gradient(part, wanted, with_gradient) for part, wanted in parts]


def _loss_and_gradient(logits: Tensor, targets: Tensor, with_gradient: bool) -> Tensor:
    """The loss of each row. With `with_gradient`, the logits are overwritten by their gradient."""
    log_probs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    loss = F.nll_loss(log_probs, targets, ignore_index=IGNORED, reduction="none")
    if with_gradient:
        gradient = log_probs.exp_()
        index = targets.clamp(min=0)[:, None]
        gradient.scatter_(1, index, gradient.gather(1, index) - 1)
        if logits.is_cpu:
            logits.copy_(gradient)
        else:
            torch.mul(gradient, (targets != IGNORED)[:, None], out=logits)
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Finishes with each chunk of logits, gradients included, before it computes the next.

    It gives the sum of the losses, or for a frozen weight `each` of them.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, training: bool, each: bool, int8: Int8Weight | None
    ) -> Tensor:
        for_hidden, for_weight = (training and needed for needed in ctx.needs_input_grad[:2])
        dtype, vocabulary = compute_dtype(hidden), len(weight)
        kernels = multiplier(hidden, weight)
        head, multiply = (weight, kernels.product) if kernels else (_aligned(weight, dtype), product)
        rows = max(1, _CHUNK // vocabulary)
        losses, grad_hidden, grad_weight = [], [], None
        for x, y in zip(hidden.to(dtype).split(rows), targets.split(rows), strict=True):
            logits = int8.forward.linear(x) if int8 and int8.both_ways else multiply(x, head.T).contiguous()
            losses += _losses(logits, y, vocabulary, for_hidden or for_weight)
            if for_hidden:
                grad_hidden.append(int8.backward.linear(logits[:, :vocabulary]) if int8 else multiply(logits, head))
            if for_weight and kernels:
                grad_weight = kernels.product(logits.T, x, weight.dtype, other=grad_weight)
            elif for_weight:
                if dtype == torch.float16:
                    share = product(logits.T, x / _FP16_HEADROOM)[:vocabulary].float().mul_(_FP16_HEADROOM)
                else:
                    share = product(logits.T, x)[:vocabulary]
                grad_weight = share.to(weight.dtype) if grad_weight is None else grad_weight.add_(share)
        ctx.save_for_backward(torch.cat(grad_hidden).to(hidden.dtype) if for_hidden else None, grad_weight)
        return torch.cat(losses) if each else torch.cat(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad[:, None] if grad.ndim else grad
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None, None, None, None
