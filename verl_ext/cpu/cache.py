"""A KV cache for decoding that copies only what changes. transformers' copies all of it for each token."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

# It grows by at least this many tokens, or by a quarter.
_SPARE_TOKENS = 16


class RoomyLayer(DynamicLayer):
    """Its keys and values are views of buffers with room for more tokens, and for as many as `lanes` rows."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer, lanes: int) -> None:
        self.__dict__.update(vars(filled))
        self._lanes = lanes
        self._grow()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if (length := self.keys.shape[2]) == self._rooms[0].shape[2]:
            self._grow()
        self._show(len(key_states), length + 1)
        self.keys[:, :, length:], self.values[:, :, length:] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        moved = (beam_idx != torch.arange(len(beam_idx))).nonzero()[:, 0]
        for room, held in zip(self._rooms, (self.keys, self.values), strict=True):
            room[:, :, : held.shape[2]].index_copy_(0, moved, held.index_select(0, beam_idx[moved]))
        self._show(len(beam_idx), self.keys.shape[2])

    def _grow(self) -> None:
        rows, _, length, _ = self.keys.shape
        size, self._rooms = length + max(_SPARE_TOKENS, length // 4), []
        for held in (self.keys, self.values):
            self._rooms.append(held.new_empty(self._lanes, held.shape[1], size, held.shape[3]))
            self._rooms[-1][:rows, :, :length] = held
        self._show(rows, length)

    def _show(self, rows: int, length: int) -> None:
        self.keys, self.values = (room[:rows, :, :length] for room in self._rooms)


def make_room(cache: Any, lanes: int) -> None:
    """In a filled cache. Layers with a window or a state stay as they are."""
    for place, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.is_initialized:
            cache.layers[place] = RoomyLayer(layer, lanes)
