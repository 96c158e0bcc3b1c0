"""Choose and order the problems that a run's page lists."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, chain, groupby, takewhile, zip_longest
from operator import itemgetter
from typing import Any

from verl_ext.runs.problems import STATUSES, ranked

Problem = dict[str, Any]
# A browser reads this much JSON in a few seconds.
_MOST_BYTES = 80e6


def counts(problems: Sequence[Problem]) -> list[tuple[str, int]]:
    found = Counter(problem["status"] for problem in problems)
    return [(status, found[status]) for status in STATUSES if found[status]]


def listed(problems: Sequence[Problem]) -> list[Problem]:
    """Return the problems that fit, by status. The statuses take turns, so that none is crowded out."""
    queues = [list(some) for _, some in groupby(ranked(problems), key=itemgetter("status"))]
    in_turns = list(filter(None, chain.from_iterable(zip_longest(*queues))))
    sizes = accumulate(len(json.dumps(problem)) for problem in in_turns)
    fitting = sum(1 for _ in takewhile(lambda size: size <= _MOST_BYTES, sizes))
    return ranked(in_turns[:fitting])
