"""A run's log as its diagnosis reads it: a few curves, and how long a state of them lasts."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from statistics import fmean
from typing import Any

from verl_ext.common.overrides import ACTOR, ROLLOUT
from verl_ext.runs.curves import ENTROPY, REWARD, curve, first_curve
from verl_ext.runs.log import Metrics

Curve = dict[int, float]
Settings = Mapping[str, Any]

# A state counts once it has lasted this many steps. One that training may cure gets longer.
LASTING, _PATIENCE = 3, 6
# Shares of the reward's range.
HIGH, PROGRESS = 0.8, 0.1


def entropy_curve(metrics: Metrics, settings: Settings) -> Curve:
    """Of a token. verl aggregates the exact one as it does the loss, so that a sum follows the length."""
    summed = "sum" in str(settings.get(f"{ACTOR}.loss_agg_mode"))
    return first_curve(metrics, ENTROPY if summed else reversed(ENTROPY))


class Vitals:
    def __init__(self, metrics: Metrics, settings: Settings, ended: bool) -> None:
        self.metrics, self.settings, self.ended = metrics, settings, ended
        self.rewards, self.entropy = curve(metrics, REWARD), entropy_curve(metrics, settings)
        self.floor = min([0, *self.rewards.values(), *curve(metrics, "critic/score/min").values()])
        best = max([self.floor, *self.rewards.values(), *curve(metrics, "critic/score/max").values()])
        self.span = best - self.floor
        # A model that earns only a small part of a reward has not shown where that ends.
        scale = (best if best >= 0.5 else 1) - self.floor
        # With penalties or a reward for the format, only the accuracy tells what is solved.
        self.levels = curve(metrics, "reward/acc/mean") or {
            step: (reward - self.floor) / scale for step, reward in self.rewards.items()
        }
        self.patience = (
            max(LASTING, min(_PATIENCE, sum(step > 0 for step in metrics))) if ended else _PATIENCE
        )
        # verl's own log tells only when no group at all has a signal.
        self.silent = first_curve(metrics, ("reward/no_signal_frac", "savings/zero_advantage_frac")) or {
            step: float(top == 0) for step, top in curve(metrics, "critic/advantages/max").items()
        }

    def level(self, steps: list[int]) -> float | None:
        """The reward in those steps, as a share of its range."""
        return mean_over(self.levels, steps)

    def gain(self, steps: list[int]) -> float:
        """In that share, since the first two steps."""
        return (self.level(steps) or 0) - (self.level(list(islice(self.levels, 2))) or 0)

    def stuck(self, values: Curve, holds: Callable[[float], bool]) -> list[int] | None:
        """The first steps in which a state lasts, and the reward is neither high nor on its way up."""
        for steps in spells(values, holds, self.patience):
            early, late = self.level(steps[:2]) or 0, self.level(steps[-2:]) or 0
            if late - early < PROGRESS and late < HIGH:
                return steps
        return None

    def scaled(self, key: str, factor: float) -> str:
        """Advice on a setting, with a value where the run's own is known."""
        if not isinstance(value := self.settings.get(key), int | float):
            return f"Try a {'higher' if factor > 1 else 'lower'} {key}."
        return f"Try {key}={value * factor:.6g}."

    def narrowing(self) -> list[tuple[str, Any, int]]:
        """The sampler's settings that keep it from tokens, each with its value and the neutral one."""
        top_k, top_p = (self.settings.get(f"{ROLLOUT}.{key}") for key in ("top_k", "top_p"))
        return [("top_k", top_k, -1)] * ((top_k or 0) > 0) + [("top_p", top_p, 1)] * ((top_p or 1) < 1)


def spells(values: Curve, holds: Callable[[float], bool], length: int = LASTING) -> Iterator[list[int]]:
    steps, held = list(values), 0
    for end, value in enumerate(values.values(), start=1):
        if (held := held + 1 if holds(value) else 0) >= length:
            yield steps[end - length : end]


def mean_over(values: Curve, steps: list[int]) -> float | None:
    known = [values[step] for step in steps if step in values]
    return fmean(known) if known else None
