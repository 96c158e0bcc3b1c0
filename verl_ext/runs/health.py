"""Signs that a run went wrong, each with the step where it began. docs/studies.md has the thresholds."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from verl_ext.runs.curves import ENTROPY, GENERATION_KL, REWARD, curve, first_curve
from verl_ext.runs.log import Metrics

# A state counts once it has lasted this many steps.
_LASTING = 3
_ENTROPY_LEFT = 0.1
_RATIO = 20
_PROBABILITY_ERROR = 2
_SAMPLER_KL = 0.1
# Of any other loss, a share of 0 may only mean that it has no clip, or does not report it.
_CLIPPED_LOSSES = ("cispo", "dual_clip", "geo_mean", "gspo", "luspo", "ppo_clip", "vanilla")
_LOSS = "actor_rollout_ref.actor.policy_loss"
_ROLLOUT = "actor_rollout_ref.rollout"


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}, from step {self.step}: {self.detail}"


def findings(metrics: Metrics, settings: Mapping[str, Any], ended: bool = True) -> list[Finding]:
    """`settings` is the flat config, and may be empty."""
    found = [*_entropy(metrics), *_reward(metrics), *_outliers(metrics, settings), *_masked(metrics)]
    found += _wasted_rollouts(metrics, settings)
    return sorted([*found, *(_idle_clips(metrics, settings) if ended else ())], key=lambda f: f.step)


def _windows(values: dict[int, float]) -> Iterator[tuple[int, list[float]]]:
    steps, series = list(values), list(values.values())
    for start in range(len(steps) - _LASTING + 1):
        yield steps[start], series[start : start + _LASTING]


def _first_lasting(values: dict[int, float], holds: Callable[[float], bool]) -> tuple[int, float] | None:
    return next(((step, fmean(window)) for step, window in _windows(values) if all(map(holds, window))), None)


def _entropy(metrics: Metrics) -> Iterator[Finding]:
    entropy = first_curve(metrics, ENTROPY)
    start = next(iter(entropy.values()), 0)
    if start > 0 and (low := _first_lasting(entropy, lambda value: value < _ENTROPY_LEFT * start)):
        yield Finding("entropy collapse", low[0], f"it fell from {start:.3g} to {low[1]:.3g}.")


def _reward(metrics: Metrics) -> Iterator[Finding]:
    rewards = curve(metrics, REWARD)
    if not rewards:
        return
    floor = min([0, *rewards.values(), *curve(metrics, "critic/score/min").values()])
    span = max([*rewards.values(), *curve(metrics, "critic/score/max").values()]) - floor
    peak = floor
    for step, window in _windows(rewards):
        # Half of the best is gone, and too much of the reward's range to be a small batch's noise.
        if max(window) < (peak + floor) / 2 and peak - fmean(window) > span / 5:
            yield Finding("reward collapse", step, f"it fell from {peak:.3g} to {fmean(window):.3g}.")
            return
        peak = max(peak, fmean(window))


def _outliers(metrics: Metrics, settings: Mapping[str, Any]) -> Iterator[Finding]:
    error, divergence = curve(metrics, "actor/token_mult_prob_error"), first_curve(metrics, GENERATION_KL)
    checks = (
        ("ratio outliers", "the largest ratio", curve(metrics, "actor/probs_ratio_max"), _RATIO),
        ("sampler mismatch", "token_mult_prob_error", error, _PROBABILITY_ERROR)
        if error
        else ("sampler mismatch", "the generation KL", divergence, _SAMPLER_KL),
    )
    # A sampler that truncates differs from the actor by design.
    truncates = settings.get(f"{_ROLLOUT}.top_p", 1) < 1 or settings.get(f"{_ROLLOUT}.top_k", 0) > 0
    for kind, what, values, limit in checks[:1] if truncates else checks:
        if steps := [step for step, value in values.items() if value > limit]:
            share, top = f"{len(steps)} of {len(values)} steps", max(values.values())
            yield Finding(kind, steps[0], f"{what} passed {limit:g} in {share}, up to {top:.3g}.")


def _masked(metrics: Metrics) -> Iterator[Finding]:
    causes = {
        "rollout_corr/rollout_rs_masked_fraction": "Start a run with a wider rollout_rs_threshold",
        "actor/nonfinite_frac": "They held NaN or infinity: check the model and the rewards",
    }
    for name, cause in causes.items():
        if steps := [step for step, share in curve(metrics, name).items() if share >= 1]:
            yield Finding("nothing is learned", steps[0], f"every token was masked. {cause}.")


def _wasted_rollouts(metrics: Metrics, settings: Mapping[str, Any]) -> Iterator[Finding]:
    silent = first_curve(metrics, ("reward/no_signal_frac", "savings/zero_advantage_frac"))
    # verl's own log tells only when no group at all has a signal.
    silent = silent or {n: float(top == 0) for n, top in curve(metrics, "critic/advantages/max").items()}
    truncated = curve(metrics, "response_length/truncated_frac")
    if not truncated:
        longest = curve(metrics, "response_length/max")
        limit = settings.get("data.max_response_length") or max(longest.values(), default=0)
        shares = curve(metrics, "response_length/clip_ratio").items()
        truncated = {step: share * (longest.get(step, limit) >= limit) for step, share in shares}
    for kind, values, meaning in (
        ("most groups without signal", silent, "of the groups had equal rewards, and taught nothing."),
        ("most responses truncated", truncated, "of the responses reached data.max_response_length."),
    ):
        if most := _first_lasting(values, lambda share: share > 0.5):
            yield Finding(kind, most[0], f"{most[1]:.0%} {meaning}")


def _idle_clips(metrics: Metrics, settings: Mapping[str, Any]) -> Iterator[Finding]:
    loss = str(settings.get(f"{_LOSS}.loss_mode", "vanilla")).removeprefix("verl_")
    if loss not in _CLIPPED_LOSSES and settings.get(f"{_LOSS}.weight_hook") not in ("old", "sampler"):
        return
    clips = {"actor/pg_clipfrac": "the clip"}
    clips |= {"actor/pg_clipfrac_lower": "the dual clip"} if loss == "dual_clip" else {}
    for name, clip in clips.items():
        if (shares := curve(metrics, name)) and not any(shares.values()):
            yield Finding("a clip that never fired", min(shares), f"{clip} had no effect on this run.")
            return
