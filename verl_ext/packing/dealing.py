"""Which rows go to which rank and micro-batch."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

# At this length attention costs as much as all else, by verl's own estimate.
_ATTENTION_EQUALS_THE_REST = 24576
# The most that a piece of a group may cost in each trial, as a share of a rank's mean load.
_PIECE_LIMITS = (math.inf, 1, 1 / 2, 1 / 4, 1 / 8, 0)


@dataclass(frozen=True, eq=False)
class Row:
    group: Hashable
    """Rows of one group on one rank pass their prompt once."""
    trajectory: Hashable
    """Rows of one trajectory are turns, each of which repeats the one before."""
    prompt: int
    length: int
    trained: bool = True


def work(length: int) -> float:
    """What a sequence costs, in tokens without attention."""
    return length + length**2 / _ATTENTION_EQUALS_THE_REST


def load(rows: Iterable[Row], cost: Callable[[int], float] = work) -> float:
    """Of a rank that has these rows."""
    total = 0.0
    for group in _grouped((row for row in rows if row.trained), lambda row: row.group):
        prompt = cost(min(row.prompt for row in group))
        longest = (max(row.length for row in turns) for turns in _grouped(group, lambda row: row.trajectory))
        total += prompt + sum(cost(length) - prompt for length in longest)
    return total


def deal_windows(rows: Sequence[Row], window: int, ranks: int) -> list[list[int]]:
    """Cut the rows into windows in their order, and give each rank equally many of each window.

    Groups are split only so far as the slowest rank gains a larger share than all ranks together lose.
    """
    if ranks == 1:
        return [list(range(len(rows)))]
    numbers = {row: number for number, row in enumerate(rows)}
    dealt: list[list[int]] = [[] for _ in range(ranks)]
    for start in range(0, len(rows), window):
        own = rows[start : start + window]
        groups = _grouped((row for row in own if row.trained), lambda row: row.group)
        mean, seats = load(own) / ranks, window // ranks
        trials = (_deal(groups, limit * max(mean, 1), ranks, seats) for limit in _PIECE_LIMITS)
        idle = (row for row in own if not row.trained)
        for hand, trained in zip(dealt, min(trials, key=_slowest_times_all), strict=True):
            hand += sorted(
                numbers[row] for row in [*trained, *(next(idle) for _ in range(seats - len(trained)))]
            )
    return dealt


def _slowest_times_all(hands: list[list[Row]]) -> float:
    loads = list(map(load, hands))
    return max(loads) * sum(loads)


def _deal(groups: list[list[Row]], limit: float, ranks: int, seats: int) -> list[list[Row]]:
    """The dearest piece goes to the rank with the least load, as far as that has seats left."""
    cut = (piece for group in groups for piece in _cut(group, limit))
    pieces = sorted((-load(piece), number, piece) for number, piece in enumerate(cut))
    hands: list[list[Row]] = [[] for _ in range(ranks)]
    open_ranks = [(0.0, rank) for rank in range(ranks)]
    while pieces:
        (_, number, piece), (taken, rank) = heapq.heappop(pieces), heapq.heappop(open_ranks)
        room = seats - len(hands[rank])
        hands[rank] += piece[:room]
        if len(piece) < room:
            heapq.heappush(open_ranks, (taken + load(piece), rank))
        elif rest := piece[room:]:
            heapq.heappush(pieces, (-load(rest), number, rest))
    return hands


def _cut(group: list[Row], limit: float) -> list[list[Row]]:
    """Into as few pieces of whole trajectories as keep to the limit, dealt back and forth by length."""
    trajectories = _grouped(sorted(group, key=lambda row: -row.length), lambda row: row.trajectory)
    prompt = work(min(row.prompt for row in group))
    wanted = (load(group) - prompt) / (limit - prompt) if limit > prompt else math.inf
    pieces: list[list[Row]] = [[] for _ in range(max(1, math.ceil(min(wanted, len(trajectories)))))]
    for place, turns in enumerate(trajectories):
        lap, seat = divmod(place, len(pieces))
        pieces[-1 - seat if lap % 2 else seat] += turns
    return pieces


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def split_by_tokens(order: Sequence[tuple[int, int]], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Micro-batches of at most `budget` tokens, where what rows share counts once. `order` is a tree's."""
    batches: list[list[int]] = []
    used = 0
    for row, shared in order:
        used += lengths[row] - shared
        if not batches or used > budget:
            batches.append([])
            used = lengths[row]
        batches[-1].append(row)
    return batches
