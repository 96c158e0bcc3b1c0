"""The faults that a run's log shows, each with a remedy to try.

Every rule reads the log in order, so a live run and a later report find the same.
docs/health.md has the rules, and benchmarks/health.py measures their error rates.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import ACTOR, ROLLOUT
from verl_ext.runs.collapse import RewardHistory, clearly_above
from verl_ext.runs.curves import GENERATION_KL, REWARD, Curve, curve, entropy_curve, first_curve
from verl_ext.runs.log import Metrics
from verl_ext.runs.settings import (
    CENTERING,
    PARENT,
    RATE,
    ROLLBACKS,
    Rollback,
    Settings,
    current_rates,
    parent_step,
    truncates,
)

COLLAPSES = ("entropy collapse", "entropy explosion", "reward collapse")
# Training stalls once this share of the groups has equal rewards. Half is usual on real data.
_NO_SIGNAL = 0.9


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    detail: str
    end: int | None = None
    """The last step at which it held, or None if it still holds where the log ends."""

    def __str__(self) -> str:
        until = "" if self.end is None else f" to {self.end}"
        return f"{self.kind}, from step {self.step}{until}: {self.detail}"


@dataclass(frozen=True)
class _Limit:
    """A rule that compares the mean of a metric over its last `length` values with a limit."""

    kind: str
    values: Curve
    limit: float
    length: int
    describe: Callable[[float, list[int]], str]
    """This makes the finding's text from that mean and its steps."""
    is_lower: bool = False
    is_harmless: Callable[[list[int]], bool] = lambda steps: False
    """This tells whether a healthy run can be past the limit as this one is at those steps."""


def findings(metrics: Metrics, settings: Settings) -> list[Finding]:
    """Return the findings in the order of their first steps. `settings` is empty if the config is unknown."""
    metrics = judged_steps(metrics, settings)
    # With prompt selection the reward is a weighted estimate, which can vary more than a mean of the batch.
    prompts = None if settings.get("algorithm.prompt_selection") else settings.get("data.train_batch_size")
    rewards = RewardHistory(metrics, prompts)
    found = []
    for fall in rewards.falls():
        detail = f"it fell from {fall.before:.3g} to {fall.after:.3g}. {_lower_rate(settings)}"
        found.append(Finding("reward collapse", fall.step, detail, fall.end))
    for rule in _entropy(metrics, settings, rewards):
        found += _breaches(rule)
    collapses = [(finding.step, finding.end or math.inf) for finding in found]
    # A collapse explains the wasted rollouts that come with it, whose usual remedies would mislead.
    for rule in (_no_signal(metrics, settings), _truncation(metrics, settings, rewards)):
        for finding in _breaches(rule):
            if not any(first <= finding.step + rule.length <= last for first, last in collapses):
                found.append(finding)
    for rule in (*_mismatch(metrics, settings), *_masking(metrics)):
        found += _breaches(rule)
    found += [rollback_finding(rollback, settings) for rollback in settings.get(ROLLBACKS, ())]
    return sorted(found, key=lambda finding: finding.step)


def judged_steps(metrics: Metrics, settings: Settings) -> Metrics:
    """Leave out a branch's common past if it has changed the data, the sampling or the reward."""
    if any(meaning(key).start for key in settings.get(f"{PARENT}.changed", ())):
        return {step: data for step, data in metrics.items() if step > parent_step(settings)}
    return metrics


def rollback_finding(rollback: Rollback, settings: Settings) -> Finding:
    """Its steps are those that were abandoned."""
    detail = (
        f"after the {rollback['cause']}, the run went back from step {rollback['from_step']} to step "
        f"{rollback['to_step']}, with a learning rate of {settings[RATE] * rollback['lr_scale']:.6g}."
    )
    return Finding("rollback", rollback["to_step"] + 1, detail, rollback["from_step"])


def _breaches(rule: _Limit) -> Iterator[Finding]:
    """A finding begins once the mean is clearly past the limit, and ends once the mean is back."""
    steps, sign = list(rule.values), -1 if rule.is_lower else 1
    excess = [sign * (value - rule.limit) for value in rule.values.values()]
    first, last, detail = None, -1, ""
    for stop in range(rule.length, len(steps) + 1):
        recent = slice(stop - rule.length, stop)
        beyond = [step for step, x in zip(steps[recent], excess[recent], strict=True) if x > 0]
        if first is not None:
            last = max(beyond, default=last)
            if fmean(excess[recent]) <= 0:
                yield Finding(rule.kind, first, detail, last)
                first = None
        elif steps[recent.start] > last and clearly_above(excess[recent], 0):
            if rule.is_harmless(steps[recent]):
                continue
            mean = fmean(rule.values[step] for step in steps[recent])
            first, last, detail = beyond[0], beyond[-1], rule.describe(mean, steps[recent])
    if first is not None:
        yield Finding(rule.kind, first, detail)


def _entropy(metrics: Metrics, settings: Settings, rewards: RewardHistory) -> list[_Limit]:
    entropy, no_signal = entropy_curve(metrics, settings), _shares_without_signal(metrics)
    start = next(iter(entropy.values()), 0)
    if start <= 0:
        return []

    def has_stalled(steps: list[int]) -> bool:
        # A policy that always gives one answer earns more than an untrained one, and learns no more.
        return fmean(no_signal.get(step, 0) for step in steps) > _NO_SIGNAL and not _is_solved(metrics, steps)

    def is_harmless(steps: list[int]) -> bool:
        return (rewards.has_risen(steps) and not has_stalled(steps)) or rewards.has_kept_its_best(steps)

    def describe(mean: float, steps: list[int]) -> str:
        change = f"it went from {start:.3g} to {fmean(entropy[step] for step in steps):.3g}"
        effect = "a prompt's samples no longer differ" if has_stalled(steps) else "the reward has not risen"
        return f"{change}, and {effect}. {_lower_rate(settings)}"

    # Half of the entropy is already too little if the samples of a prompt no longer differ in reward.
    relative_to_limit = {
        step: value / (start / 2 if no_signal.get(step, 0) > _NO_SIGNAL else start / 10)
        for step, value in entropy.items()
    }
    highest = max(2.5 * start, start + 1)
    return [
        _Limit("entropy collapse", relative_to_limit, 1, 5, describe, is_lower=True, is_harmless=is_harmless),
        _Limit("entropy explosion", entropy, highest, 5, describe, is_harmless=rewards.has_risen),
    ]


def _shares_without_signal(metrics: Metrics) -> Curve:
    shares = first_curve(metrics, ("reward/no_signal_frac", "savings/zero_advantage_frac"))
    # verl's own log shows only whether no group at all had a signal.
    return shares or {step: float(top == 0) for step, top in curve(metrics, "critic/advantages/max").items()}


def _no_signal(metrics: Metrics, settings: Settings) -> _Limit:
    def describe(mean: float, steps: list[int]) -> str:
        remedy = _remedy_for_no_signal(metrics, settings, steps)
        return f"{mean:.0%} of the groups had equal rewards. {remedy}"

    return _Limit("most groups without signal", _shares_without_signal(metrics), _NO_SIGNAL, 15, describe)


def _is_solved(metrics: Metrics, steps: Sequence[int]) -> bool:
    accuracy = first_curve({step: metrics[step] for step in steps}, ("reward/acc/mean", REWARD))
    return fmean(accuracy.get(step, 0) for step in steps) >= 0.9


def _remedy_for_no_signal(metrics: Metrics, settings: Settings, steps: Sequence[int]) -> str:
    if _is_solved(metrics, steps):
        return "The task looks solved. Try harder problems."
    if settings.get(f"{ROLLOUT}.top_k") in (1, 2):
        return f"The sampler has little choice. Try {ROLLOUT}.top_k=-1."
    for key in ("top_p", "temperature"):
        value = settings.get(f"{ROLLOUT}.{key}")
        if value is not None and value < 0.5:
            return f"The sampler has little choice. Try {ROLLOUT}.{key}=1."
    return "Try easier problems, or more samples of each."


def _truncation(metrics: Metrics, settings: Settings, rewards: RewardHistory) -> _Limit:
    key = "data.max_response_length"
    shares = curve(metrics, "response_length/truncated_frac")
    if not shares:
        # verl's clip ratio counts the batch's longest responses, even if they are below the limit.
        longest = curve(metrics, "response_length/max")
        limit = settings.get(key) or max(longest.values(), default=0)
        clipped = curve(metrics, "response_length/clip_ratio")
        shares = {step: share if longest.get(step, limit) >= limit else 0 for step, share in clipped.items()}

    def describe(mean: float, steps: list[int]) -> str:
        remedy = _scaled(settings, key, 2, "a higher limit on their length")
        return f"{mean:.0%} of them were cut off, and the reward has not risen. {remedy}"

    return _Limit("most responses truncated", shares, 0.5, 15, describe, is_harmless=rewards.has_risen)


def _mismatch(metrics: Metrics, settings: Settings) -> list[_Limit]:
    # Unless top-k or top-p is replayed, it makes the sampler differ from the actor by design.
    if truncates(settings) and not curve(metrics, "actor/replay_kept_mass"):
        return []
    remedy = _remedy_for_mismatch(settings)

    def describe(mean: float, steps: list[int]) -> str:
        return f"the KL divergence between the sampler and the actor was {mean:.3g}. Try {remedy}."

    return [_Limit("sampler mismatch", first_curve(metrics, GENERATION_KL), 0.1, 5, describe)]


def _remedy_for_mismatch(settings: Settings) -> str:
    """In recipe/score_centering the weights did best, and a second correction added nothing to the first."""
    weights = "algorithm.rollout_correction.rollout_is"
    corrections = (
        weights,
        CENTERING,
        f"{ACTOR}.policy_loss.weight_hook",
        "algorithm.rollout_correction.bypass_mode",
    )
    if not any(map(settings.get, corrections)):
        return f"{weights}=token"
    if settings.get(f"{ROLLOUT}.quantization"):
        return f"{ROLLOUT}.quantization=null"
    if lag := settings.get("verl_ext.max_lag"):
        return "MAX_LAG=1" if lag > 1 else "MODE=sync"
    return f"{ROLLOUT}.enforce_eager=true"


def _masking(metrics: Metrics) -> list[_Limit]:
    rejected = curve(metrics, "rollout_corr/rollout_rs_masked_fraction")
    nonfinite = curve(metrics, "actor/nonfinite_frac")

    def describe(mean: float, steps: list[int]) -> str:
        if rejected.get(steps[0]) == mean:
            return "every token was masked. Start a run with a wider rollout_rs_threshold."
        return "every token was masked. They held NaN or infinity: check the model and the rewards."

    return [_Limit("nothing is learned", shares, 0.999, 1, describe) for shares in (rejected, nonfinite)]


def _lower_rate(settings: Settings) -> str:
    return _scaled(current_rates(settings), RATE, 0.1, "a lower learning rate")


def _scaled(settings: Settings, key: str, factor: float, in_words: str) -> str:
    """Advice names a key only if the run has it, because the log may be another trainer's."""
    value = settings.get(key)
    return f"Try {key}={value * factor:.6g}." if isinstance(value, int | float) else f"Try {in_words}."
