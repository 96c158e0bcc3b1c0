"""A micro-batch as one row of tokens, without padding, with a prompt once for all its responses."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Packing:
    """Each prompt, then each of its responses less its last token, from which nothing is predicted.

    Not a dataclass: FSDP would take one apart and rebuild it in every layer.
    """

    def __init__(
        self, prompts: Sequence[Tensor], responses: Sequence[Tensor], share: bool, device: Any
    ) -> None:
        groups: dict[Any, list[int]] = {}
        for row, prompt in enumerate(prompts):
            groups.setdefault(tuple(prompt.tolist()) if share else row, []).append(row)
        tokens, positions, prompt_spans = [], [], []
        response_spans: dict[int, Tensor] = {}
        group_of: dict[int, int] = {}
        size = 0

        def append(piece: Tensor, first_position: int) -> Tensor:
            nonlocal size
            tokens.append(piece)
            positions.append(torch.arange(len(piece)) + first_position)
            size += len(piece)
            return torch.arange(size - len(piece), size)

        for group, rows in enumerate(groups.values()):
            prompt_spans.append(append(prompts[rows[0]], 0))
            for row in rows:
                response_spans[row], group_of[row] = append(responses[row][:-1], len(prompts[row])), group

        rows = list(range(len(prompts)))
        self.input_ids = torch.cat(tokens)[None].to(device)
        self.position_ids = torch.cat(positions)[None].to(device)
        self.labels = torch.cat(list(responses)).to(device)
        predicting = [torch.cat([prompt_spans[group_of[row]][-1:], response_spans[row]]) for row in rows]
        self.predicting = torch.cat(
            [places[: len(responses[row])] for row, places in enumerate(predicting)]
        ).to(device)
        """For each label, the place whose output predicts it."""

        prompt_places = pad_sequence(prompt_spans, batch_first=True, padding_value=-1)
        response_places = pad_sequence(
            [response_spans[row] for row in rows], batch_first=True, padding_value=-1
        )
        seen = torch.cat([prompt_places[[group_of[row] for row in rows]], response_places], dim=1)
        causal = torch.ones(response_places.shape[1], seen.shape[1], dtype=torch.bool).tril(
            prompt_places.shape[1]
        )
        padded = torch.cat([prompt_places.flatten(), response_places.flatten()])
        self._prompts = prompt_places.clamp(min=0).to(device)
        self._responses = response_places.clamp(min=0).to(device)
        self._seen = seen.clamp(min=0).to(device)
        self._visible = (causal & (seen >= 0)[:, None, None]).to(device)
        self._unpad = padded.argsort()[-size:].to(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attention in which a response sees its prompt and itself.

        Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as `transformers` does.
        """
        # On a CPU, the bfloat16 kernel is the slower one.
        result_type = value.dtype
        dtype = result_type if value.is_cuda else torch.promote_types(result_type, torch.float32)
        query, key, value = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))

        def block(asking: Tensor, asked: Tensor, **masking: Any) -> Tensor:
            q, k, v = (
                x.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
                for x, places in ((query, asking), (key, asked), (value, asked))
            )
            grouped = k.shape[1] != q.shape[1]
            if grouped and q.is_cuda:
                # With grouped heads and a mask, CUDA falls back to the kernel that holds every score.
                k, v, grouped = *(x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v)), False
            with torch.autocast(q.device.type, enabled=False):
                output = F.scaled_dot_product_attention(q, k, v, enable_gqa=grouped, **masking, **options)
            return output.transpose(1, 2).flatten(0, 1)

        blocks = [block(self._prompts, self._prompts, is_causal=True)]
        if self._responses.shape[1]:
            blocks.append(block(self._responses, self._seen, attn_mask=self._visible))
        return torch.cat(blocks).index_select(0, self._unpad)[None].to(result_type)
