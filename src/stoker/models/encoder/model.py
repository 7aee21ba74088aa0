"""A transformer, its pooling, and the layers after that, as one module."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.models.encoder.tokens import PADDING, SECOND_TEXT, TextReader, Tokens
from stoker.models.encoder.unpadded import UnpaddedBert
from stoker.runtime.device import to_device, varying_shapes
from stoker.runtime.errors import InputError

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 65536}  # On a CPU, more would leave its cache.
_LEAST_FILLED = {"cpu": 0.75}  # A GPU prefers fewer and larger batches.
_ROUNDING = 1e-4


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = True, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.activation = activation or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.linear(x))


class Head(Dense):
    """Outside training, its logits are divided by a temperature, which calibrates them."""

    temperature: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("temperature", torch.ones(()))
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.linear(x) if self.training else self.linear(x) / self.temperature


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


class Encoder(nn.Module):
    """Maps `Tokens.batch` to a vector for each text, or with a head to logits, in fp32.

    It has no dropout, so a text's result does not depend on the rest of its batch. The backbone's weights have their
    own names, and those of a later layer begin with its subfolder's, as in `2_Dense.linear.weight`.
    """

    backbone: Any
    """The model of transformers."""

    def __init__(self, backbone: Any, reader: TextReader, pooling: Sequence[str]) -> None:
        super().__init__()
        # Its parts are registered in its place, which leaves their names without a prefix.
        vars(self).update(backbone=backbone, _parameters=backbone._parameters, _buffers=backbone._buffers)
        self._non_persistent_buffers_set = backbone._non_persistent_buffers_set
        self._modules.update(backbone._modules)
        self.reader = reader
        self.pooling = tuple(pooling)
        self.after_pooling: list[str] = []
        """The names of the layers that follow, which are those of their subfolders."""
        self.unpadded: UnpaddedBert | None = None
        self.config = backbone.config
        """What is set on it, such as `id2label`, is saved in config.json."""

    @property
    def head(self) -> Head | None:
        return next((layer for layer in map(self.get_submodule, self.after_pooling) if isinstance(layer, Head)), None)

    @property
    def width(self) -> int:
        """The size of the features."""
        dense = [layer for layer in self._feature_layers() if isinstance(layer, Dense)]
        return dense[-1].linear.out_features if dense else self.config.hidden_size * len(self.pooling)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def append(self, layer: nn.Module) -> None:
        self.after_pooling.append(f"{len(self.after_pooling) + 2}_{type(layer).__name__}")
        self.add_module(self.after_pooling[-1], layer)

    def remove_head(self) -> None:
        if self.head:
            delattr(self, self.after_pooling.pop())

    def normalize(self) -> None:
        """Drop any head, and end with vectors of length 1."""
        self.remove_head()
        if not any(isinstance(layer, Normalize) for layer in self._feature_layers()[-1:]):
            self.append(Normalize())

    def add_head(self, outputs: int) -> Head:
        """Put a new linear head of zeros on the normalized features, in place of any other."""
        self.normalize()
        head = Head(self.width, outputs).to(self.device).train(self.training)
        self.append(head)
        if self.reader.prompt("document"):  # A model that always had a prefix, as E5, classifies with that of queries.
            self.reader.default_prompt_name = self.reader.default_prompt_name or "query"
        return head

    def freeze_word_embeddings(self) -> None:
        """They are most of a small encoder's weights, and a batch has gradients for few of them."""
        self.backbone.get_input_embeddings().requires_grad_(False)

    def freeze_layers(self, count: int) -> None:
        """Freeze the embeddings and the lowest blocks, where the backward pass then ends."""
        for name, weight in self.backbone.named_parameters():
            if count and layer_of(name) < count:
                weight.requires_grad_(False)

    def multiply_in_8_bits(self, dtype: torch.dtype) -> None:
        """From here on, frozen blocks multiply in 8 bits, on a CPU."""
        if not self.unpadded:
            raise InputError(f"A {self.config.model_type} encoder does not run in int8. Leave out --precision.")
        self.unpadded.multiply_in_8_bits(dtype)

    def choose_path(self) -> None:
        """Run without padding from here on, if that gives what the stock model gives for some texts."""
        tokens = self.reader.tokenize(["Does it agree with the stock model?", "Yes"])
        expected = self.encode(tokens, head=False)
        self.unpadded = UnpaddedBert.of(self.backbone)
        if self.unpadded and (self.encode(tokens, head=False) - expected).norm() > _ROUNDING * expected.norm():
            self.unpadded = None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, ids: Tensor, *, head: bool = True) -> Tensor:
        features = self.features(ids)
        return self._through_head(features) if head else features

    forward.takes_host_batches = True  # type: ignore[attr-defined]

    def features(self, ids: Tensor) -> Tensor:
        """What the head reads: (..., longest) to (..., width)."""
        rows = ids.cpu().flatten(0, -2)
        size = min(rows.shape[1], self.reader.max_length)
        windows = F.pad(rows, (0, -rows.shape[1] % size), value=PADDING).view(-1, size)
        lengths = (windows != PADDING).sum(1)
        order = lengths.argsort(descending=True, stable=True)[: int(lengths.count_nonzero())]
        pooled = torch.zeros(len(windows), self.config.hidden_size * len(self.pooling), device=self.device)
        if len(order):
            pooled = pooled.index_copy(0, to_device(order, self.device), self._pool_windows(windows[order]))
        lengths = lengths.view(len(rows), -1, 1)
        shares = to_device(lengths / lengths.sum(1, keepdim=True).clamp(min=1), self.device)
        pooled = (pooled.unflatten(0, (len(rows), -1)) * shares).sum(1)
        return self._after_pooling(pooled).unflatten(0, ids.shape[:-1])

    def padded_forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        """`forward` for a tokenizer's own batch of one window for each text. It can be traced."""
        return self._through_head(self._after_pooling(self._pool_padded(input_ids, attention_mask, token_type_ids)))

    @torch.no_grad()
    def encode(self, tokens: Tokens, *, head: bool = True, on_batch: Callable[[float], Any] | None = None) -> Tensor:
        """The outputs for many texts, in their order and on the CPU. `on_batch` is told of the progress, in texts."""
        outputs = torch.empty(len(tokens), self.head.linear.out_features if head and self.head else self.width)
        with varying_shapes():
            for indices in tokens.by_length(_TOKENS_AT_ONCE.get(self.device.type, 16384)):
                outputs[indices] = self(tokens.batch(indices), head=head).cpu()
                if on_batch:
                    on_batch(tokens.lengths[indices].sum() / tokens.lengths.mean())  # The longest come first.
        return outputs

    def _pool_windows(self, windows: Tensor) -> Tensor:
        """The windows come longest first. For the stock model, those of like length are padded and run together."""
        if self.unpadded and self.unpadded.is_usable:
            states = self.unpadded(windows)
            is_token = (windows != PADDING).flatten()
            places = to_device(is_token.nonzero()[:, 0], self.device)
            states = states.new_zeros(len(is_token), states.shape[1]).index_copy_(0, places, states)
            return self._pool(states.unflatten(0, windows.shape), to_device(windows != PADDING, self.device))
        lengths = (windows != PADDING).sum(1)
        # Shards are gathered at each call, so all ranks must make the same number of calls.
        is_sharded = any(type(weight) is not nn.Parameter or hasattr(weight, "ds_id") for weight in self.parameters())
        least_filled = 0 if is_sharded else _LEAST_FILLED.get(self.device.type, 0.4)
        pooled: list[Tensor] = []
        while len(windows):
            count = int((lengths >= lengths[0] * least_filled).sum())
            ids = to_device(windows[:count, : lengths[0]], self.device)
            filled = ids.masked_fill(ids == PADDING, self.reader.tokenizer.pad_token_id or 0)
            types = filled // SECOND_TEXT if windows.max() >= SECOND_TEXT else None
            pooled.append(self._pool_padded(filled % SECOND_TEXT, (ids != PADDING).long(), types))
            windows, lengths = windows[count:], lengths[count:]
        return torch.cat(pooled)

    def _pool_padded(self, ids: Tensor, mask: Tensor, types: Tensor | None) -> Tensor:
        more = {} if types is None else {"token_type_ids": types}
        return self._pool(self.backbone(input_ids=ids, attention_mask=mask, **more)[0], mask)

    def _pool(self, states: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return torch.cat([_pooled(states.float(), mask[..., None].float(), mode) for mode in self.pooling], -1)

    def _feature_layers(self) -> list[nn.Module]:
        return [layer for layer in map(self.get_submodule, self.after_pooling) if not isinstance(layer, Head)]

    def _after_pooling(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            for layer in self._feature_layers():
                x = layer(x)
        return x

    def _through_head(self, x: Tensor) -> Tensor:
        return self.head(x) if self.head else x


def layer_of(parameter_name: str) -> int:
    """The index of the block that a backbone's weight belongs to, or -1 outside the blocks."""
    return next((int(part) for part in parameter_name.split(".") if part.isdecimal()), -1)


def _pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """(texts, positions, width) to (texts, width). The padding is on the right."""
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    weights = mask
    if mode == "weightedmean":
        weights = mask * mask.cumsum(1)
    elif mode == "lasttoken":
        weights = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    total = weights.sum(1)
    return (weights.mT @ states).squeeze(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
