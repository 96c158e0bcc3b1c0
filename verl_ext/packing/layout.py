"""A micro-batch as one row of tokens, without padding, with a prompt once for all its responses."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# The places of the queries and of the keys, each (rows, length), and the mask. Without one it is causal.
_Block = tuple[Tensor, Tensor, Tensor | None]
# Up to this length, padding costs less than another call.
_SHORT = 128


def jagged(rows: Sequence[Tensor]) -> Tensor:
    """Rows of unequal length as one tensor, as verl passes them."""
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


class Packing:
    """Each prompt, then each of its responses less its last token, from which nothing is predicted.

    Not a dataclass: FSDP would take one apart and rebuild it in every layer.
    """

    def __init__(
        self, prompts: Sequence[Tensor], responses: Sequence[Tensor], share: bool, device: int | str
    ) -> None:
        groups: dict[Hashable, list[int]] = {}
        for row, prompt in enumerate(prompts):
            groups.setdefault(tuple(prompt.tolist()) if share else row, []).append(row)
        tokens, positions = [], []
        self._prompt_spans: list[Tensor] = []
        spans: dict[int, tuple[Tensor, Tensor]] = {}
        size = 0

        def append(piece: Tensor, first_position: int) -> Tensor:
            nonlocal size
            tokens.append(piece)
            positions.append(torch.arange(len(piece)) + first_position)
            size += len(piece)
            return torch.arange(size - len(piece), size)

        for rows in groups.values():
            self._prompt_spans.append(shared := append(prompts[rows[0]], 0))
            spans |= {row: (shared, append(responses[row][:-1], len(shared))) for row in rows}
        self._response_spans = [spans[row] for row in range(len(prompts))]

        self.input_ids = torch.cat(tokens)[None].to(device)
        self.position_ids = torch.cat(positions)[None].to(device)
        self.labels = torch.cat(list(responses)).to(device)
        predicting = [
            torch.cat([prompt[-1:], own])[: len(response)]
            for (prompt, own), response in zip(self._response_spans, responses, strict=True)
        ]
        self.predicting = torch.cat(predicting).to(device)
        """For each label, the place whose output predicts it."""

    @cached_property
    def _blocks(self) -> tuple[list[_Block], Tensor]:
        """The padded blocks that attention runs on, and where each token stands among their outputs."""
        blocks: list[_Block] = []
        device = self.input_ids.device
        for alike in _by_length(self._prompt_spans):
            places = _padded([self._prompt_spans[n] for n in alike]).to(device)
            blocks.append((places, places, None))
        for alike in _by_length([response for _, response in self._response_spans]):
            prompts, responses = map(_padded, zip(*(self._response_spans[n] for n in alike), strict=True))
            seen = torch.cat([prompts, responses], dim=1)
            causal = torch.ones(responses.shape[1], seen.shape[1], dtype=torch.bool).tril(prompts.shape[1])
            mask = causal & (seen >= 0)[:, None, None]
            blocks.append((responses.to(device), seen.to(device), mask.to(device)))
        unpad = torch.cat([asking.flatten() for asking, _, _ in blocks]).argsort()[-self.input_ids.numel() :]
        return [(asking.clamp(min=0), asked.clamp(min=0), mask) for asking, asked, mask in blocks], unpad

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float = 0) -> Tensor:
        """Attention in which a response sees its prompt and itself.

        Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as `transformers` does.
        """
        # On a CPU, the bfloat16 kernel is the slower one.
        result_type = value.dtype
        dtype = result_type if value.is_cuda else torch.promote_types(result_type, torch.float32)
        query, key, value = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))

        def block(asking: Tensor, asked: Tensor, mask: Tensor | None) -> Tensor:
            q, k, v = (
                x.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
                for x, places in ((query, asking), (key, asked), (value, asked))
            )
            grouped = k.shape[1] != q.shape[1]
            if grouped and q.is_cuda:
                # With grouped heads and a mask, CUDA falls back to the kernel that holds every score.
                k, v, grouped = *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), False
            with torch.autocast(q.device.type, enabled=False):
                output = F.scaled_dot_product_attention(
                    q, k, v, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=grouped
                )
            return output.transpose(1, 2).flatten(0, 1)

        blocks, unpad = self._blocks
        return torch.cat([block(*parts) for parts in blocks]).index_select(0, unpad)[None].to(result_type)


def _by_length(spans: Sequence[Tensor]) -> list[list[int]]:
    """The spans that are not empty, in buckets within which padding at most doubles a length."""
    buckets: list[list[int]] = []
    for n in sorted((n for n, span in enumerate(spans) if len(span)), key=lambda n: -len(spans[n])):
        if not buckets or len(spans[buckets[-1][0]]) > max(2 * len(spans[n]), _SHORT):
            buckets.append([])
        buckets[-1].append(n)
    return buckets


def _padded(spans: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(spans), batch_first=True, padding_value=-1)
