"""Sequences as a prefix tree, laid out in one row so that a token's descendants follow it without a gap."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor


def tree_order(sequences: Sequence[Tensor], share: bool) -> list[tuple[int, int]]:
    """Each sequence's number, and how many tokens it begins with that the one before it here has too."""
    if not share:
        return [(number, 0) for number in range(len(sequences))]
    order = sorted(range(len(sequences)), key=lambda number: sequences[number].tolist())
    shared = [_common_start(sequences[before], sequences[after]) for before, after in pairwise(order)]
    return list(zip(order, [0, *shared], strict=False))


def _common_start(first: Tensor, second: Tensor) -> int:
    return int((first[: len(second)] == second[: len(first)]).cumprod(0).sum())


class PrefixTree:
    """Without `share`, each sequence is a tree of its own. All tensors are on the host."""

    def __init__(self, sequences: Sequence[Tensor], share: bool) -> None:
        order = tree_order(sequences, share)
        self.tokens = torch.cat([sequences[number][shared:] for number, shared in order])
        self.positions = torch.cat([torch.arange(shared, len(sequences[number])) for number, shared in order])
        self.parents = torch.empty_like(self.positions)
        """The place of the token before it in its sequences, or -1."""
        self.ends = torch.empty_like(self.positions)
        """The place after its last descendant. So a token sees each token k with k ≤ its place < ends[k]."""
        places: dict[int, Tensor] = {}
        path, size = torch.tensor([-1]), 0
        for number, shared in order:
            own = torch.arange(size, size := size + len(sequences[number]) - shared)
            path = torch.cat([path[: shared + 1], own])
            places[number], self.parents[own], self.ends[path[1:]] = path[1:], path[shared:-1], size
        self.places = [places[number] for number in range(len(sequences))]
        """For each sequence, where its tokens stand."""

    def chains(self) -> list[slice]:
        """The stretches in which each token continues the one before."""
        breaks = (self.parents[1:] != torch.arange(len(self.parents) - 1)).nonzero()[:, 0] + 1
        return [slice(*bounds) for bounds in pairwise([0, *breaks.tolist(), len(self.parents)])]

    def nodes(self, within: slice) -> Iterator[tuple[slice, int]]:
        """The stretches without a fork, each with the place after its last descendant."""
        ends, sizes = self.ends[within].unique_consecutive(return_counts=True)
        starts = accumulate(sizes.tolist(), initial=within.start)
        return zip((slice(*bounds) for bounds in pairwise(starts)), ends.tolist(), strict=True)
