"""A micro-batch as one row of tokens, without padding, that has what its rows share only once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from verl_ext.packing.attention import Block, attend, plan_blocks
from verl_ext.packing.tree import PrefixTree


def jagged(rows: Sequence[Tensor]) -> Tensor:
    """Rows of unequal length as one tensor, as verl passes them."""
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def passed_tokens(prompts: Sequence[Tensor], responses: Sequence[Tensor]) -> list[Tensor]:
    """Each row less its response's last token, from which nothing is predicted."""
    rows = zip(prompts, responses, strict=True)
    return [torch.cat([prompt, response[:-1]]).cpu() for prompt, response in rows]


class Packing:
    """Not a dataclass: FSDP would take one apart and rebuild it in every layer."""

    def __init__(
        self, prompts: Sequence[Tensor], responses: Sequence[Tensor], share: bool, device: int | str
    ) -> None:
        self.tree = tree = PrefixTree(passed_tokens(prompts, responses), share)
        self.input_ids, self.position_ids = tree.tokens[None].to(device), tree.positions[None].to(device)
        rows = zip(tree.places, responses, strict=True)
        predicting = torch.cat([places[len(places) - len(response) :] for places, response in rows])
        size = len(tree.tokens)
        distinct, spread = (torch.cat(list(responses)).cpu() * size + predicting).unique(return_inverse=True)
        self.predicting, self.labels = (distinct % size).to(device), (distinct // size).to(device)
        """Each distinct pair of a place and a token that its output predicts."""
        self.spread = spread.to(device)
        """For each token of each response, its pair."""
        self._blocks: dict[int | None, list[Block]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Attention in which a token sees its own row, or the last `window` tokens of that."""
        if window not in self._blocks:
            self._blocks[window] = plan_blocks(self.tree, window, value)
        return attend(query, key, value, self._blocks[window], scale)
