"""Attention over a prefix tree: a kernel call for each block of scores, merged by their log-sum-exps.

A block's queries and keys are slices of the row, so nothing is gathered. Only a few short branches
together, or the edge of a sliding window, take a mask, and that for a few hundred queries at a time.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verl_ext.packing.kernels import kernel_for
from verl_ext.packing.tree import PrefixTree

# Up to this many tokens, one call with a mask costs less than a call for each branch.
_MASKED_TOKENS = {"cpu": 128, "other": 512}
# CUDA reads the rows of a bias in steps of this many numbers.
_BIAS_ALIGNED = 16


class Block(NamedTuple):
    queries: slice
    keys: slice
    bias: Tensor | None = None

    @property
    def own(self) -> bool:
        """Whether the queries meet their own keys here. Each does so in one block."""
        return self.keys.stop > self.queries.start


def plan_blocks(tree: PrefixTree, window: int | None, like: Tensor) -> list[Block]:
    """Those in which queries meet their own keys come first. Biases have the device and type of `like`."""
    size = _MASKED_TOKENS["cpu" if like.is_cpu else "other"]
    spans: list[tuple[slice, bool]] = []
    for chain in tree.chains():
        joins = bool(spans) and chain.stop - spans[-1][0].start <= size
        spans.append((slice(spans.pop()[0].start, chain.stop) if joins else chain, joins))
    areas = [(span, span, forked) for span, forked in spans]
    for span, _ in spans:
        areas += [(slice(span.stop, end), node, False) for node, end in tree.nodes(span) if end > span.stop]
    blocks: list[Block] = []
    for queries, keys, forked in areas:
        reach = int(tree.positions[queries].max() - tree.positions[keys].min())
        if forked or reach >= (window or torch.inf):
            blocks += _masked(tree, Block(queries, keys), window or reach + 1, size, like)
        else:
            blocks.append(Block(queries, keys))
    return blocks


def _masked(tree: PrefixTree, area: Block, window: int, size: int, like: Tensor) -> Iterator[Block]:
    for start in range(area.queries.start, area.queries.stop, size):
        asking = torch.arange(start, stop := min(start + size, area.queries.stop))[:, None]
        asked = torch.arange(area.keys.start, min(stop, area.keys.stop))
        near = tree.positions[asked] > tree.positions[asking].min() - window
        if not near.any():
            continue
        asked = asked[int(near.int().argmax()) :]
        gaps = tree.positions[asking] - tree.positions[asked]
        hidden = (asking < asked) | (asking >= tree.ends[asked]) | (gaps >= window)
        bias = like.new_zeros(len(asking), len(asked) + -len(asked) % _BIAS_ALIGNED)[:, : len(asked)]
        # Finite, so that a query which sees none of these keys gets a weight of 0 and not NaN.
        bias.masked_fill_(hidden.to(like.device), torch.finfo(like.dtype).min / 2)
        yield Block(slice(start, stop), slice(int(asked[0]), int(asked[-1]) + 1), bias)


def attend(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width), as `transformers` does."""
    with torch.autocast(query.device.type, enabled=False):
        return _Attention.apply(query.to(value.dtype), key.to(value.dtype), value, blocks, scale)


def _by_key_head(tensor: Tensor, key: Tensor) -> Tensor:
    """(1, heads, …) as (key heads, heads for each, …)."""
    return tensor[0].unflatten(0, (key.shape[1], -1))


def _inputs(block: Block, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The heads that share a key see it through a stride of 0, so that a kernel can run them in parallel."""
    asking = _by_key_head(query, key)[:, :, block.queries]
    keys, values = (x[0, :, None, block.keys].expand(-1, asking.shape[1], -1, -1) for x in (key, value))
    return asking, keys, values


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float
    ) -> Tensor:
        exact = torch.promote_types(value.dtype, torch.float32)
        result = value.new_empty(query.transpose(1, 2).shape, dtype=exact)
        output = _by_key_head(result.transpose(1, 2), key)
        log_sum = output.new_empty(output.shape[:-1])
        ctx.steps = []
        for block in blocks:
            inputs, places = _inputs(block, query, key, value), block.queries
            causal = block.own and block.bias is None
            part = kernel_for(*inputs, block.bias)(*inputs, block.bias, causal, scale)
            ctx.steps.append((block, part.backward))
            if block.own:
                output[:, :, places], log_sum[:, :, places] = part.output, part.log_sum
                continue
            weight = torch.sigmoid(part.log_sum - log_sum[:, :, places])
            output[:, :, places].lerp_(part.output.to(exact), weight[..., None])
            log_sum[:, :, places] = torch.logaddexp(log_sum[:, :, places], part.log_sum)
        ctx.save_for_backward(query, key, value, result := result.to(value.dtype), log_sum)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, result, log_sum = ctx.saved_tensors
        key = inputs[1]
        upstream, output = (_by_key_head(x.transpose(1, 2), key) for x in (upstream.contiguous(), result))
        by_query, by_key, by_value = (torch.zeros_like(x, dtype=log_sum.dtype) for x in inputs)
        for block, backward in ctx.steps:
            places = block.queries
            parts = backward(
                upstream[:, :, places], *_inputs(block, *inputs), output[:, :, places], log_sum[:, :, places]
            )
            _by_key_head(by_query, key)[:, :, places] += parts[0]
            by_key[0, :, block.keys] += parts[1].sum(1, dtype=log_sum.dtype)
            by_value[0, :, block.keys] += parts[2].sum(1, dtype=log_sum.dtype)
        return *(gradient.to(key.dtype) for gradient in (by_query, by_key, by_value)), None, None
