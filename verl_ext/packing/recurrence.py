"""A linear-attention layer over a prefix tree: each branch goes on from the state at its fork."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from verl_ext.packing.tree import PrefixTree


def convolve(
    tree: PrefixTree, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, **_: Any
) -> Tensor:
    """In place of `causal_conv1d_fn`. `x` is (1, channels, tokens), and `weight` (channels, taps)."""
    # Place -1 is a row of zeros, and its own parent.
    padded, parents = F.pad(x[0].T, (0, 0, 0, 1)), F.pad(tree.parents, (0, 1), value=-1).to(x.device)
    taps, places = weight.float().flip(1).unbind(1), parents[:-1]
    total = padded[:-1] * taps[0] + (0 if bias is None else bias)
    for tap in taps[1:]:
        total, places = total + padded[places] * tap, parents[places]
    return getattr(F, activation)(total).to(x.dtype).T[None]


def recur(
    tree: PrefixTree, rule: Callable[..., Any], *inputs: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """In place of `rule`, a `chunk_gated_delta_rule`. All tensors are (1, tokens, …)."""
    nodes = [node for node, _ in tree.nodes(slice(0, len(tree.tokens)))]
    pieces = (tensor.split([node.stop - node.start for node in nodes], 1) for tensor in (*inputs, g, beta))
    states: dict[int, Tensor | None] = {-1: None}
    outputs = []
    for node, *own, own_g, own_beta in zip(nodes, *pieces, strict=True):
        carried = {"initial_state": states[int(tree.parents[node.start])], "output_final_state": True}
        output, states[node.stop - 1] = rule(*own, g=own_g, beta=own_beta, **options | carried)
        outputs.append(output)
    return torch.cat(outputs, 1), None
