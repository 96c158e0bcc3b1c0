"""Decide whether a run's reward has fallen or risen by more than the noise in its log explains."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product
from statistics import fmean

from verl_ext.runs.curves import BEST_REWARD, REWARD, curve
from verl_ext.runs.log import Metrics

# A fall is sought between means over this many steps: short ones for a crash, long ones for a decline.
_LENGTHS = (1, 2, 4, 8, 16, 32)
# A collapse loses at least this share of the reward, counted from the lowest score.
_LOSS = 0.25
RECENT = 5
_NOISE_STEPS = 30
_ROUNDING = 1e-9


def clearly_above(values: Sequence[float], limit: float) -> bool:
    """Return whether the mean of the values is above the limit by more than two standard errors."""
    mean = fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1)
    return mean - limit > 2 * math.sqrt(variance / len(values))


@dataclass(frozen=True)
class Fall:
    step: int
    before: float
    after: float
    limit: float
    """The fall ends once the reward is above this again."""
    end: int | None = None


class RewardHistory:
    """A run's mean rewards. Positions count logged values, and a range excludes its `stop`."""

    def __init__(self, metrics: Metrics, prompts: object) -> None:
        rewards = curve(metrics, REWARD)
        self._steps, self._values = list(rewards), list(rewards.values())
        self._sums = [0, *accumulate(self._values)]
        self._jumps = [0, *accumulate((b - a) ** 2 for a, b in pairwise(self._values))]
        lowest, highest = curve(metrics, "critic/score/min"), curve(metrics, "critic/score/max")
        self._floors = list(accumulate((min(0, lowest.get(step, x)) for step, x in rewards.items()), min))
        self._tops = list(accumulate((highest.get(step, x) for step, x in rewards.items()), max))
        best = curve(metrics, BEST_REWARD)
        self._with_signal = [step for step, x in rewards.items() if best.get(step, x) > x + _ROUNDING]
        self._halfway_sums = [0, *accumulate((rewards[step] + best[step]) / 2 for step in self._with_signal)]
        self._prompts = prompts if highest and isinstance(prompts, int) else None
        # For each length and position, this has the highest mean up to there, and where that mean starts.
        self._peaks = {
            length: list(accumulate(self._means(length), max, initial=(-math.inf, 0))) for length in _LENGTHS
        }

    def has_risen(self, steps: Sequence[int]) -> bool:
        """Return whether the rewards up to these steps have risen from the first ones by a standard error."""
        stop = bisect_right(self._steps, steps[-1])
        length = min(max(RECENT, stop // 4), stop // 2)
        if not length:
            return False
        gain = self._mean(stop - length, stop) - self._mean(0, length)
        return gain > max(math.sqrt(self._variance(0, stop) * 2 / length), _ROUNDING)

    def has_kept_its_best(self, steps: Sequence[int]) -> bool:
        """Return whether the reward at these steps may be halfway from the earlier mean to the earlier best.

        A policy that has settled on the best responses that it found has no entropy left, and is healthy.
        """
        earlier = bisect_left(self._with_signal, steps[0])
        values = self._values[bisect_left(self._steps, steps[0]) : bisect_right(self._steps, steps[-1])]
        if earlier < RECENT or not values:
            return False
        halfway = self._halfway_sums[earlier] / earlier
        return not clearly_above([halfway - value for value in values], 0)

    def level_after(self, step: int) -> float | None:
        """Return how far the next few rewards are above the lowest score, or None until all are logged."""
        start = bisect_right(self._steps, step)
        if start + RECENT > len(self._values):
            return None
        return self._mean(start, start + RECENT) - self._floors[-1]

    def falls(self) -> Iterator[Fall]:
        fall, since = None, 0
        for stop in range(2, len(self._values) + 1):
            if fall is None:
                fall = self._fall_before(stop, since)
                since = stop if fall else since
            elif stop - since >= RECENT and clearly_above(self._values[stop - RECENT : stop], fall.limit):
                since = stop - RECENT
                yield replace(fall, end=self._steps[since - 1])
                fall = None
        if fall:
            yield fall

    def _fall_before(self, stop: int, since: int) -> Fall | None:
        """Return the clearest collapse from an earlier peak to the values just before `stop`, if any."""
        floor, clearest, fall = self._floors[stop - 1], 0.0, None
        for earlier, later in product(_LENGTHS, _LENGTHS):
            start = stop - later
            if start < max(earlier, since):
                continue
            before, peak_start = self._peaks[earlier][start - earlier + 1]
            after, limit = self._mean(start, stop), before - _LOSS * (before - floor)
            if not after < limit < before:
                continue
            clarity = (limit - after) ** 2 / (1 / earlier + 1 / later)
            if clarity > max(clearest, self._noise(peak_start, stop, before, after)):
                first = next(place for place in range(start, stop) if self._values[place] < limit)
                clearest, fall = clarity, Fall(self._steps[first], before, after, limit)
        return fall

    def _noise(self, start: int, stop: int, before: float, after: float) -> float:
        """Return the largest squared fall of a single step that noise explains."""
        # The peak and the fall are picked from all pairs of steps, so a long run must pass a higher bar.
        z_squared = 3 * math.log(max(stop, 6))
        start = max(0, min(start, stop - _NOISE_STEPS))
        # This is close to Student's t², which allows for a variance that comes from few steps.
        freedom = 2 / 3 * (stop - start - 1)
        estimated = freedom * math.expm1(z_squared / freedom) * self._variance(start, stop)
        # A rare reward varies in proportion to its size, so a peak of over twice the usual is less sure.
        floor = self._floors[stop - 1]
        estimated *= max(1, (before - floor) / (self._mean(start, stop) - floor) / 2)
        if not self._prompts:
            return estimated
        # The draw of prompts varies most if each prompt always gets the lowest or the highest score.
        level = (before + after) / 2
        largest = (level - floor) * (self._tops[stop - 1] - level) / self._prompts
        return min(estimated, z_squared * largest)

    def _variance(self, start: int, stop: int) -> float:
        """Estimate a step's variance from the differences between neighbours, which a trend hardly moves."""
        return (self._jumps[stop - 1] - self._jumps[start]) / (stop - start - 1) / 2

    def _mean(self, start: int, stop: int) -> float:
        return (self._sums[stop] - self._sums[start]) / (stop - start)

    def _means(self, length: int) -> Iterator[tuple[float, int]]:
        return ((self._mean(start, start + length), start) for start in range(len(self._values) - length + 1))
