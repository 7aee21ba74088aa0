"""Runs an encoder of BERT's kind without padding, with stoker's kernels on the stock model's weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.kernels.attention import attend_natively
from stoker.kernels.int8 import Int8Matrix
from stoker.kernels.matmul import linear
from stoker.kernels.native import kernels_for
from stoker.models.encoder.tokens import PADDING, SECOND_TEXT
from stoker.runtime.device import to_device


class Block(NamedTuple):
    """The modules of one layer, or where to find them."""

    query: Any
    key: Any
    value: Any
    attention_output: Any
    attention_norm: Any
    up: Any
    down: Any
    norm: Any


_BERT = Block(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT = Block(
    *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_ARCHITECTURES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), ("encoder.layer", _BERT)),
    "distilbert": ("transformer.layer", _DISTILBERT),
}


@dataclass
class UnpaddedBert:
    backbone: Any
    layers: nn.ModuleList
    paths: Block
    rounded: list[list[Callable[..., Tensor]]] = field(default_factory=list)
    """The linear layers of the lowest blocks, in 8 bits."""

    @classmethod
    def of(cls, backbone: Any) -> "UnpaddedBert | None":
        """None for another architecture. Variants of these show when the result is compared with the stock model's."""
        if backbone.config.model_type not in _ARCHITECTURES or hasattr(backbone, "embeddings_project"):
            return None
        layers, paths = _ARCHITECTURES[backbone.config.model_type]
        is_gelu = (getattr(backbone.config, "hidden_act", None) or backbone.config.activation) == "gelu"
        return cls(backbone, backbone.get_submodule(layers), paths) if is_gelu else None

    @property
    def is_usable(self) -> bool:
        """Sharding and activation checkpointing work by hooks or wrappers on the layers, which this would pass by."""
        layer = self.layers[0]
        return not ("forward" in vars(layer) or layer._forward_pre_hooks)

    def multiply_in_8_bits(self, dtype: torch.dtype) -> None:
        """Round the weights of the blocks below the lowest that is trained. Evaluating a tuned model uses none."""
        frozen = takewhile(lambda layer: not any(weight.requires_grad for weight in layer.parameters()), self.layers)
        self.rounded = [
            [partial(Int8Matrix(weight, dtype).linear, bias=bias) for weight, bias in _linears(self._block(layer))]
            for layer in frozen
        ]

    def __call__(self, windows: Tensor) -> Tensor:
        """The last hidden states, (tokens, width), of the tokens in some rows that are on the host."""
        embeddings = self.backbone.embeddings
        device = embeddings.word_embeddings.weight.device
        is_token = windows != PADDING
        lengths = is_token.sum(1)
        ids = to_device(windows[is_token][None], device)
        positions = is_token.cumsum(1) - 1
        if (padding := embeddings.position_embeddings.padding_idx) is not None:  # RoBERTa counts from there.
            counts = windows != padding
            positions = counts.cumsum(1) * counts + padding
        inputs = {"input_ids": ids % SECOND_TEXT, "position_ids": to_device(positions[is_token][None], device)}
        if hasattr(embeddings, "token_type_embeddings"):
            inputs["token_type_ids"] = ids // SECOND_TEXT
        x = embeddings(**inputs).squeeze(0).float()
        is_evaluation = len(self.rounded) < len(self.layers) and not torch.is_grad_enabled()
        for index, block in enumerate(map(self._block, self.layers)):
            if index < len(self.rounded) and not is_evaluation:
                project_in, project_out, up, down = self.rounded[index]
            else:
                project_in, project_out, up, down = (partial(linear, weight=w, bias=b) for w, b in _linears(block))
            parts = project_in(x).unflatten(1, (3, self.backbone.config.num_attention_heads, -1))
            x = block.attention_norm(project_out(attend_within(parts, lengths).flatten(1), residual=x))
            x = block.norm(down(F.gelu(up(x)), residual=x))
        return x

    def _block(self, layer: nn.Module) -> Block:
        return Block(*attrgetter(*self.paths)(layer))


def _linears(block: Block) -> list[tuple[Tensor, Tensor]]:
    """The weights and biases of a block's four products. The first makes queries, keys and values at once."""
    weight, bias = (torch.cat([getattr(part, name) for part in block[:3]]) for name in ("weight", "bias"))
    return [(weight, bias), *((part.weight, part.bias) for part in (block.attention_output, block.up, block.down))]


def attend_within(parts: Tensor, lengths: Tensor) -> Tensor:
    """Each text attends to itself alone: (tokens, 3, heads, features) to (tokens, heads, features)."""
    if kernels := kernels_for(parts.dtype, parts):
        ends = lengths.cumsum(0)
        spans = torch.stack([ends - lengths, ends], 1).repeat_interleave(lengths, 0)
        return attend_natively(kernels, parts[None], spans=spans.int()).squeeze(0)
    if parts.is_cpu:
        with torch.autocast("cpu", enabled=False):  # In bf16, torch's backward pass is several times slower.
            texts = (each.permute(1, 2, 0, 3)[:, None] for each in parts.float().split(lengths.tolist()))
            return torch.cat([F.scaled_dot_product_attention(*text)[0].transpose(0, 1) for text in texts])
    return attend_padded(parts, lengths)


def attend_padded(parts: Tensor, lengths: Tensor) -> Tensor:
    """The same in one call, as suits a GPU. Only attention sees the padding."""
    is_token = torch.arange(int(lengths.max())) < lengths[:, None]
    places = to_device(is_token.flatten().nonzero()[:, 0], parts.device)
    padded = parts.new_zeros(is_token.numel(), *parts.shape[1:]).index_copy_(0, places, parts)
    query, key, value = padded.unflatten(0, is_token.shape).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(query, key, value, to_device(is_token[:, None, None], parts.device))
    return mixed.transpose(1, 2).flatten(0, 1).index_select(0, places)
