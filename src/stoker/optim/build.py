"""One optimizer for a model, with its parameters sorted into groups."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from stoker.optim.muon import Muon
from stoker.runtime.errors import InputError

_EMBEDDING_NAME = re.compile(r"embed|token|position|\bwte\b|\bwpe\b")


def build_optimizer(
    model: nn.Module,
    name: Literal["adamw", "muon", "sgd"],
    *,
    learning_rate: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    lr_scale: Callable[[str], float] | None = None,
    momentum: float | None = None,
) -> Optimizer:
    """The named optimizer over the trainable parameters, with no weight decay on biases and norms.

    `momentum` is Muon's or SGD's, and `betas[0]` if unset. `lr_scale` maps a parameter's name to a factor on its
    learning rate. The first group has `learning_rate` itself, unless `lr_scale` leaves that to no parameter.
    """
    momentum = betas[0] if momentum is None else momentum
    hidden = hidden_matrices(model) if name == "muon" else set()
    groups: dict[tuple[float, bool, bool], dict[str, Any]] = {}
    for path, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        scale, decays, muon = lr_scale(path) if lr_scale else 1.0, parameter.dim() > 1, path in hidden
        settings = {"lr": learning_rate * scale, "weight_decay": weight_decay * decays, "muon": muon, "params": []}
        if muon:
            settings["betas"] = (momentum, betas[1])
        groups.setdefault((scale, decays, muon), settings)["params"].append(parameter)
    if not groups:
        raise InputError("The model has no trainable parameters. Unfreeze at least one.")
    ordered = sorted(groups.values(), key=lambda group: abs(group["lr"] - learning_rate))
    if name == "sgd":
        optimizer: Optimizer = SGD(ordered, learning_rate, momentum, weight_decay=weight_decay, foreach=True)
    else:
        kind = Muon if name == "muon" else partial(AdamW, fused=True)
        optimizer = kind(ordered, learning_rate, (float(betas[0]), float(betas[1])), eps, weight_decay)
    optimizer.register_step_pre_hook(_match_gradients_to_weights)
    optimizer.register_load_state_dict_post_hook(_match_state_to_weights)
    return optimizer


def _match_gradients_to_weights(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = _with_strides_of(weight, weight.grad)


def _match_state_to_weights(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        group |= optimizer.defaults | group  # A checkpoint may lack some of torch's settings, such as `dampening`.
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = _with_strides_of(weight, value)


def _with_strides_of(weight: Tensor, tensor: Tensor) -> Tensor:
    """Fused AdamW walks raw memory, so it would pair a channels-last weight with the wrong elements of another."""
    return torch.empty_like(weight).copy_(tensor)


def hidden_matrices(model: nn.Module) -> set[str]:
    """Names of the matrices and convolution kernels between the embeddings and the head.

    The head is the model's output embedding if it names one, and otherwise its last matrix.
    """
    matrices = {name: weight for name, weight in model.named_parameters() if weight.dim() > 1}
    outer = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    excluded = {id(weight) for module in [*outer, head] if module is not None for weight in module.parameters()}
    if head is None and matrices:
        matrices.popitem()
    return {
        name
        for name, weight in matrices.items()
        if id(weight) not in excluded and 1 < len(weight) < weight.numel() and not _EMBEDDING_NAME.search(name)
    }
