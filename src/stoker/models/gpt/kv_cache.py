"""The keys and values of earlier positions, kept so that decoding computes each position once."""

from torch import Tensor

_GROWTH = 128


class LayerCache:
    """One layer's keys and values, in buffers with room to spare so that a new position copies nothing old."""

    def __init__(self) -> None:
        self.length = 0
        self._buffer: Tensor | None = None  # (key or value, batch, heads, capacity, features)

    def extend(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Add new positions, and return the keys and values of all."""
        batch, heads, added, features = key.shape
        start, stop = self.length, self.length + added
        if self._buffer is None or stop > self._buffer.shape[3]:
            larger = key.new_empty(2, batch, heads, stop + _GROWTH, features)
            if self._buffer is not None:
                larger[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = larger
        self._buffer[0, :, :, start:stop], self._buffer[1, :, :, start:stop] = key, value
        self.length = stop
        return self._buffer[0, :, :, :stop], self._buffer[1, :, :, :stop]

    def select(self, indices: Tensor) -> None:
        """Keep these rows of the batch, in this order."""
        if self._buffer is not None:
            self._buffer = self._buffer.index_select(1, indices.to(self._buffer.device))


class KVCache:
    """A `LayerCache` per block. Its methods have transformers' names, so that one decoder serves both."""

    def __init__(self, layers: int) -> None:
        self.layers = [LayerCache() for _ in range(layers)]

    def get_seq_length(self) -> int:
        """How many positions it holds."""
        return self.layers[0].length

    def reorder_cache(self, indices: Tensor) -> None:
        """Keep these rows of the batch, in this order. A row may be repeated or left out."""
        for layer in self.layers:
            layer.select(indices)
