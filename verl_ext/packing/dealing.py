"""Which rows go to which rank and micro-batch."""

from collections.abc import Hashable, Sequence


def deal_windows(lengths: Sequence[int], trained: Sequence[bool], window: int, ranks: int) -> list[list[int]]:
    """Cut the rows into windows in their order, and deal each window evenly to the ranks.

    Rows that will be trained are dealt first and longest first, back and forth, so that the ranks get
    nearly the same number of them and of their tokens.
    """
    rows_of_rank: list[list[int]] = [[] for _ in range(ranks)]
    for start in range(0, len(lengths), window):
        rows = sorted(range(start, start + window), key=lambda row: (not trained[row], -lengths[row]))
        for place, row in enumerate(rows):
            lap, seat = divmod(place, ranks)
            rows_of_rank[ranks - 1 - seat if lap % 2 else seat].append(row)
    return [sorted(rows) for rows in rows_of_rank]


def split_by_tokens(
    prompts: Sequence[Hashable], prompt_lengths: Sequence[int], response_lengths: Sequence[int], budget: int
) -> list[list[int]]:
    """Micro-batches of at most `budget` tokens, where equal `prompts` stay together and count once."""
    groups: dict[Hashable, list[int]] = {}
    for row, prompt in enumerate(prompts):
        groups.setdefault(prompt, []).append(row)
    batches: list[list[int]] = []
    used = 0
    for rows in groups.values():
        for place, row in enumerate(rows):
            cost = response_lengths[row] + (0 if place else prompt_lengths[row])
            if not batches or used + cost > budget:
                batches.append([])
                used, cost = 0, response_lengths[row] + prompt_lengths[row]
            batches[-1].append(row)
            used += cost
    return batches
