"""A small convolutional network that learns in few epochs.

The ideas are those of the fast CIFAR-10 recipes (David Page's, and Keller Jordan's airbench): whitened patches as
input, convolutions that start as the identity, normalisation without a learned scale, and mirrored evaluation.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.models.vision.batch_norm import takes_channels_last

_PATCH_COMPONENTS = 12
_WHITENING_FLOOR = 5e-4  # Keeps directions in which patches hardly vary from being blown up to noise.
_LOGIT_SCALE = 0.25


@dataclass(frozen=True)
class ConvNetConfig:
    """The shape of a `ConvNet`."""

    widths: tuple[int, ...]
    stride: int = 1
    mirror: bool = True
    """Whether evaluation averages the scores of an image and of its mirror image."""
    dropout: float = 0.0

    @classmethod
    def for_input(cls, size: int, width: int, mirror: bool, dropout: float) -> "ConvNetConfig":
        """As many stages as bring an image of this size down to a few cells, the last of them `width` wide."""
        stride = max(1, size // 48)
        stages = max(2, (size // stride // 4).bit_length() - 1)
        shares = (0.25, 0.75, 1.0) if stages == 3 else (0.25, 0.5, 0.75, 1.0)[-stages:]
        return cls(tuple(max(1, round(width * share)) for share in shares), stride, mirror, dropout)


class Stage(nn.Sequential):
    """Two convolutions, with the resolution halved between them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(
            _convolution(inputs, outputs),
            nn.MaxPool2d(2),
            _normalisation(outputs),
            nn.GELU(),
            _convolution(outputs, outputs),
            _normalisation(outputs),
            nn.GELU(),
        )


class ConvNet(nn.Module):
    """From normalised pixels to class scores. Call `fit_stem` before training a new one."""

    def __init__(self, config: ConvNetConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        self.stem: Tensor
        self.register_buffer("stem", torch.zeros(2 * _PATCH_COMPONENTS, 3, 2 * config.stride, 2 * config.stride))
        self.blocks = nn.ModuleList(Stage(*widths) for widths in pairwise((len(self.stem), *config.widths)))
        self.dropout = nn.Dropout(config.dropout)
        self.head = nn.Linear(config.widths[-1], classes, bias=False)
        nn.init.normal_(self.head.weight, std=0.005)

    @torch.no_grad()
    def fit_stem(self, images: Tensor) -> None:
        """Make the fixed first layer whiten the patches of these images."""
        patches = F.unfold(images, self.stem.shape[-1], stride=self.config.stride).mT.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + _WHITENING_FLOOR).sqrt()).T[-_PATCH_COMPONENTS:].flip(0)
        # Where patches hardly vary, as in colour for grey images, a filter is large weights that cancel. Once rounded
        # they cancel no more and give another feature, so they are stored as every precision will see them.
        filters = filters.bfloat16()
        self.stem.copy_(torch.cat([filters, -filters]).view_as(self.stem))  # Both signs, since GELU passes only one.

    def forward(self, pixel_values: Tensor) -> Tensor:
        if self.training or not self.config.mirror:
            return self._scores(pixel_values)
        return (self._scores(pixel_values) + self._scores(pixel_values.flip(-1))) / 2

    def _scores(self, pixels: Tensor) -> Tensor:
        layout = torch.channels_last if takes_channels_last(pixels) else torch.contiguous_format
        x = F.gelu(self._whiten(pixels.contiguous(memory_format=layout)))
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(F.max_pool2d(x, x.shape[-2:]).flatten(1))) * _LOGIT_SCALE

    def _whiten(self, pixels: Tensor) -> Tensor:
        """Autocast may round the filters and the result, but not the pixels, whose errors the filters would magnify."""
        stem, device = self.stem, pixels.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            # What rounding loses goes in as three more channels, which is six times faster than a layer in fp32.
            rounded = pixels.to(torch.get_autocast_dtype(device))
            pixels, stem = torch.cat([rounded, (pixels - rounded).to(rounded.dtype)], 1), stem.repeat(1, 2, 1, 1)
        return F.conv2d(pixels, stem, stride=self.config.stride)


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs].detach())
    return layer


def _normalisation(width: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(width, momentum=0.3)  # The statistics must keep up with a run of a few hundred updates.
    layer.weight.requires_grad_(False)
    return layer
