"""BatchNorm that takes a batch of one, and any layout of memory."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def allow_single_images(model: nn.Module) -> None:
    """Where a layer gets one value per channel, which has no variance, have it use its running statistics.

    That happens when an epoch ends on one image and the network has reduced it to one cell.
    """
    resting: set[nn.Module] = set()

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            resting.add(layer)
            layer.training = False

    def after(layer: nn.Module, *_: object) -> None:
        if layer in resting:
            resting.remove(layer)
            layer.training = True

    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(before)
            layer.register_forward_hook(after, always_call=True)


def allow_any_layout(model: nn.Module) -> None:
    """Have the layers get contiguous input where they need it. Pixels arrive channels-last, and layers keep that."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(_contiguous_if_needed)


def takes_channels_last(x: Tensor) -> bool:
    """On MPS, BatchNorm's backward pass fails on that layout, or gives wrong gradients (pytorch#175189)."""
    return x.is_cpu or x.is_cuda


def _contiguous_if_needed(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs if takes_channels_last(inputs[0]) else (inputs[0].contiguous(), *inputs[1:])
