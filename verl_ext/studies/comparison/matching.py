"""Whether a comparison is a fair one: what its arms' configs differ in, and whether they began alike."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from verl_ext.common.keys import meaning
from verl_ext.runs.curves import REWARD
from verl_ext.runs.settings import added_by_a_release, differing_keys
from verl_ext.studies.comparison.loading import Run


def describe_matching(arms: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """`unmatched` has a sentence for each reason to doubt that a difference is the objective's doing."""
    known = {arm: [run.settings for run in runs if run.settings] for arm, runs in arms.items()}
    every = [settings for runs in known.values() for settings in runs]
    keys = differing_keys(every)
    unmatched = []
    if blind := [arm for arm, runs in arms.items() if len(known[arm]) < len(runs)]:
        unmatched.append(f"There is no config to check for {', '.join(blind)}.")
    # A key that only follows the seed, as precision may follow the machine, is the same in every arm.
    starting = [
        key
        for key in keys
        if meaning(key).start
        and len({str(sorted(map(str, _values(key, runs)))) for runs in known.values() if runs}) > 1
        and not added_by_a_release(key, every)
    ]
    if starting:
        unmatched.append(f"The arms differ in model, data, sampling or grading: {', '.join(starting)}.")
    for arm, runs in known.items():
        if mixed := differing_keys(runs, training_only=True):
            unmatched.append(f"The runs of {arm} differ from each other in {', '.join(mixed)}.")
    starts: dict[int, set[tuple[float, ...]]] = {}
    for run in (run for runs in arms.values() for run in runs if run.seed is not None):
        first = run.metrics.get(1, {})
        if math.isfinite(first.get(REWARD, math.nan)):
            start = (round(first[REWARD], 5), round(first.get("response_length/mean", 0), 3))
            starts.setdefault(run.seed or 0, set()).add(start)
    return {
        "config_differences": {key: {arm: _values(key, runs) for arm, runs in known.items()} for key in keys},
        "unmatched": unmatched,
        "seeds_with_different_first_rollouts": sorted(seed for seed, seen in starts.items() if len(seen) > 1),
    }


def _values(key: str, runs: Sequence[Mapping[str, Any]]) -> list[Any]:
    """The distinct values in an arm's runs."""
    texts = dict.fromkeys(json.dumps(settings.get(key), default=str) for settings in runs)
    return [json.loads(text, parse_constant=str) for text in texts]
