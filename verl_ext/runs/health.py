"""The cause that a failing run's numbers show, and a setting to try. docs/inspect.md has the rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from verl_ext.common.overrides import ACTOR, ROLLOUT
from verl_ext.runs.curves import GENERATION_KL, curve, first_curve
from verl_ext.runs.log import Metrics
from verl_ext.runs.vitals import HIGH, LASTING, PROGRESS, Settings, Vitals, mean_over, spells

COLLAPSES = ("entropy collapse", "entropy explosion", "reward collapse")
# It tells of a comparison, and is no fault of the run.
IDLE_CLIP = "a clip that never fired"

_ENTROPY_LEFT, _ENTROPY_RISE = 0.1, 2.5
# Shares of the reward's range.
_LOW, _LEARNED, _SOLVED = 0.2, 0.6, 0.95
# Of the groups. Half of them without a signal is usual on real data.
_MOST_SILENT = 0.75
_RATIO = 20
_PROBABILITY_ERROR = 2
_SAMPLER_KL = 0.1
# Of any other loss, a share of 0 may only mean that it has no clip, or does not report it.
_CLIPPED_LOSSES = ("cispo", "dual_clip", "geo_mean", "gspo", "luspo", "ppo_clip", "vanilla")


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}, from step {self.step}: {self.detail}"


def findings(metrics: Metrics, settings: Settings, ended: bool = True) -> list[Finding]:
    """`settings` is the flat config, and may be empty."""
    run = Vitals(metrics, settings, ended)
    faults, wasted = [*_entropy(run), *_reward(run)], [*_without_signal(run), *_truncated(run)]
    faults = faults or [one for one in wasted if one.kind in COLLAPSES]
    # A policy that has broken explains its wasted rollouts.
    until = min((fault.step for fault in faults), default=math.inf)
    kinds = {fault.kind for fault in faults}
    found = [*faults, *(one for one in wasted if one.kind not in kinds and one.step < until - LASTING)]
    found += [*_solved(run), *_outliers(run), *_masked(run), *(_idle_clips(run) if ended else ())]
    return sorted(found, key=lambda finding: finding.step)


def _entropy(run: Vitals) -> Iterator[Finding]:
    start = next(iter(run.entropy.values()), 0)
    checks = (
        (COLLAPSES[0], lambda x: x < _ENTROPY_LEFT * start, "fell", "has stopped exploring"),
        (COLLAPSES[1], lambda x: x > max(_ENTROPY_RISE * start, start + 1), "rose", "is turning to noise"),
    )
    for kind, holds, moved, meaning in checks if start > 0 else ():
        # A model that has learned its task is rightly sure of its answers.
        lasting = (
            steps
            for steps in spells(run.entropy, holds)
            if (run.level(steps) or 0) < HIGH and run.gain(steps) < _LEARNED
        )
        if steps := next(lasting, None):
            reward = mean_over(run.rewards, steps)
            at = "" if reward is None else f" at a reward of only {reward:.2f}"
            change = f"it {moved} from {start:.3g} to {mean_over(run.entropy, steps):.3g}{at}"
            yield Finding(kind, steps[0], f"{change}, so the policy {meaning}. {_slower(run)}")


def _reward(run: Vitals) -> Iterator[Finding]:
    rewards, peak, fallen, total = list(run.rewards.values()), run.floor, 0, 0.0
    for seen, reward in enumerate(rewards, start=1):
        fallen, total = (fallen + 1, total + reward) if reward < (peak + run.floor) / 2 else (0, 0.0)
        # A fall in the last steps has no time to last, and the run ends on its weights.
        if fallen >= (1 if run.ended and seen == len(rewards) else LASTING):
            now = total / fallen
            if peak - now > run.span / 5 and not _by_chance(run, peak, now, fallen, seen):
                fall = f"it fell from {peak:.3g} to {now:.3g}, so updates undid what was learned."
                yield Finding(COLLAPSES[2], list(run.rewards)[seen - fallen], f"{fall} {_slower(run)}")
                return
        if seen >= LASTING:
            peak = max(peak, fmean(rewards[seen - LASTING : seen]))


def _by_chance(run: Vitals, peak: float, now: float, fallen: int, seen: int) -> bool:
    """Whether the draw of prompts explains a fall, if each prompt is always or never solved."""
    if not isinstance(prompts := run.settings.get("data.train_batch_size"), int):
        return fallen < LASTING
    pooled = (LASTING * peak + fallen * now) / (LASTING + fallen) - run.floor
    variance = pooled * (run.span - pooled) * (1 / LASTING + 1 / fallen) / prompts
    # The peak and the fall were picked from all pairs of steps.
    return (peak - now) ** 2 < 2 * math.log(seen**2) * variance


def _slower(run: Vitals) -> str:
    return run.scaled(f"{ACTOR}.optim.lr", 0.1)


def _solved(run: Vitals) -> Iterator[Finding]:
    lasting = spells(run.silent, lambda share: share >= _SOLVED)
    if steps := next((steps for steps in lasting if (run.level(steps) or 0) >= _SOLVED), None):
        reward, silent = mean_over(run.rewards, steps), mean_over(run.silent, steps)
        detail = f"the reward is {reward:.2f}, and {silent:.0%} of the groups have nothing left to teach."
        yield Finding("task solved", steps[0], f"{detail} Try harder problems in TRAIN_FILE.")


def _without_signal(run: Vitals) -> Iterator[Finding]:
    """The first cause that fits, which may be a collapse too slight for the rules above."""
    if not (steps := run.stuck(run.silent, lambda share: share >= _MOST_SILENT)):
        return
    at_first, silent = next(iter(run.silent.values())), fmean(run.silent[step] for step in steps)
    equal = f"{silent:.0%} of the groups had equal rewards"
    entropy, level = mean_over(run.entropy, steps), run.level(steps)
    # The sampler's own entropy, from its log-probabilities. The actor's is over the whole vocabulary.
    drawn = mean_over(curve(run.metrics, "rollout_corr/rollout_log_ppl"), steps)
    temperature = run.settings.get(f"{ROLLOUT}.temperature", 1)
    narrowing, start = run.narrowing(), next(iter(run.entropy.values()), 0)
    if drawn is None or entropy is None:
        narrowing = [one for one in narrowing if one[1] < (3 if one[0] == "top_k" else 0.5)]
    elif drawn >= entropy / 2:
        narrowing = []
    earns_little = level is not None and level < _LOW
    # A task that is too hard gives hardly any gradient, and so leaves the entropy where it was.
    if entropy is not None and entropy < start / (2 if earns_little else 3) and run.gain(steps) < _LEARNED:
        detail = f"{equal}, as the entropy fell from {start:.3g} to {entropy:.3g}. {_slower(run)}"
        yield Finding(COLLAPSES[0], steps[0], detail)
    elif narrowing:
        key, value, neutral = narrowing[0]
        detail = f"{equal}, as {key}={value} leaves it little choice."
        if drawn is not None and entropy is not None:
            detail += f" Its entropy is {abs(drawn):.2g}, and the policy's {entropy:.2g}."
        detail += f" Try {ROLLOUT}.{key}={neutral}."
        yield Finding("the sampler truncates", steps[0], detail)
    elif temperature < 0.5:
        detail = f"{equal} at a temperature of {temperature:g}. Try {ROLLOUT}.temperature=1."
        yield Finding("the sampler is too cold", steps[0], detail)
    elif earns_little and at_first < _MOST_SILENT and silent >= _SOLVED:
        lost = f"{equal}, and only {at_first:.0%} at the start, so updates undid what the model could do."
        yield Finding(COLLAPSES[2], steps[0], f"{lost} {_slower(run)}")
    elif earns_little:
        reward = f"{equal}, and the reward stays at {mean_over(run.rewards, steps):.2f}"
        reward += "" if entropy is None else f" with an entropy of {entropy:.2g}"
        yield Finding("task too hard", steps[0], f"{reward}. Try easier problems in TRAIN_FILE.")
    else:
        detail = f"{equal}, and taught nothing. {run.scaled(f'{ROLLOUT}.n', 2)}"
        yield Finding("most groups without signal", steps[0], detail)


def _truncated(run: Vitals) -> Iterator[Finding]:
    key = "data.max_response_length"
    if not (truncated := curve(run.metrics, "response_length/truncated_frac")):
        longest = curve(run.metrics, "response_length/max")
        limit = run.settings.get(key) or max(longest.values(), default=0)
        shares = curve(run.metrics, "response_length/clip_ratio").items()
        truncated = {step: share * (longest.get(step, limit) >= limit) for step, share in shares}
    # Where the reward has risen since the start, the model is learning within the limit.
    unhelped = {step: share * (run.gain([step]) < 2 * PROGRESS) for step, share in truncated.items()}
    if steps := run.stuck(unhelped, lambda share: share > 0.5):
        detail = f"{mean_over(truncated, steps):.0%} of them were cut off. {run.scaled(key, 2)}"
        yield Finding("most responses truncated", steps[0], detail)


def _outliers(run: Vitals) -> Iterator[Finding]:
    error, divergence = (
        curve(run.metrics, "actor/token_mult_prob_error"),
        first_curve(run.metrics, GENERATION_KL),
    )
    moved = f"the policy moves far within a rollout. {run.scaled(f'{ACTOR}.optim.lr', 0.5)}"
    checks = [
        ("ratio outliers", "the largest ratio", curve(run.metrics, "actor/probs_ratio_max"), _RATIO, moved)
    ]
    # A sampler that truncates differs from the actor by design.
    if not run.narrowing():
        measure = ("token_mult_prob_error", error, _PROBABILITY_ERROR)
        measure = measure if error else ("the generation KL", divergence, _SAMPLER_KL)  # type: ignore[assignment]
        checks.append(("sampler mismatch", *measure, _behind(run)))
    for kind, what, values, limit, cause in checks:
        if steps := [step for step, value in values.items() if value > limit]:
            share, top = f"{len(steps)} of {len(values)} steps", max(values.values())
            yield Finding(kind, steps[0], f"{what} passed {limit:g} in {share}, up to {top:.3g}: {cause}")


def _behind(run: Vitals) -> str:
    if lag := run.settings.get("verl_ext.max_lag"):
        return f"the sampler lags behind the policy. {'Try MAX_LAG=1.' if lag > 1 else 'Try MODE=sync.'}"
    key = "algorithm.rollout_correction.rollout_is"
    advice = f"Try {ROLLOUT}.enforce_eager=true." if run.settings.get(key) else f"Try {key}=token."
    return f"the sampler and the actor disagree on the same tokens. {advice}"


def _masked(run: Vitals) -> Iterator[Finding]:
    causes = {
        "rollout_corr/rollout_rs_masked_fraction": "Start a run with a wider rollout_rs_threshold",
        "actor/nonfinite_frac": "They held NaN or infinity: check the model and the rewards",
    }
    for name, cause in causes.items():
        if steps := [step for step, share in curve(run.metrics, name).items() if share >= 1]:
            yield Finding("nothing is learned", steps[0], f"every token was masked. {cause}.")


def _idle_clips(run: Vitals) -> Iterator[Finding]:
    loss = str(run.settings.get(f"{ACTOR}.policy_loss.loss_mode", "vanilla")).removeprefix("verl_")
    hooked = run.settings.get(f"{ACTOR}.policy_loss.weight_hook") in ("old", "sampler")
    clips = {"actor/pg_clipfrac": "the clip"} if loss in _CLIPPED_LOSSES or hooked else {}
    clips |= {"actor/pg_clipfrac_lower": "the dual clip"} if loss == "dual_clip" else {}
    for name, clip in clips.items():
        if (shares := curve(run.metrics, name)) and not any(shares.values()):
            yield Finding(IDLE_CLIP, min(shares), f"{clip} had no effect on this run.")
            return
