"""The curves that a run is judged by, and their plot."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from verl_ext.common.overrides import ACTOR
from verl_ext.runs.log import Metrics

Curve = dict[int, float]

REWARD = "critic/score/mean"
# A run that chooses or filters its prompts logs this estimate of the reward on all of them.
UNIFORM_REWARD = "rollout/uniform_reward"
# This is the mean over the groups of each one's highest reward.
BEST_REWARD = "rollout/best_reward"
GENERATED_TOKENS, SIGNAL_SHARE = "rollout/generated_tokens", "rollout/signal_frac"
STEP_SECONDS = "timing_s/step"
ACCURACY = r"val-core/.+/(acc|reward)/mean@\d+"
ANSWER_FOUND = r"val-aux/.+/answer_found/mean@\d+"
# Each pair has our name for a metric, and then the name that stock verl logs.
ENTROPY = ("actor/approx_entropy", "actor/entropy")
GENERATION_KL = ("actor/gen_kl_error", "rollout_corr/k3_kl")

_PANELS = {
    "Reward and validation": {"training reward": REWARD, "accuracy": ACCURACY, "answer found": ANSWER_FOUND},
    "Entropy": {"entropy": "actor/entropy"},
    "Ratio to the old policy": {"largest": "actor/probs_ratio_max", "smallest": "actor/probs_ratio_min"},
    "Response length (tokens)": {"mean": "response_length/mean"},
}
_EVICTED = "training/filter_groups/evicted_samples"


def logged(metrics: Metrics, pattern: str) -> dict[int, dict[str, float]]:
    """Return, by step, the metrics whose names match. A null in the log becomes NaN."""
    if pattern == REWARD:
        # The mean over chosen prompts stays in the middle, however much the policy gains or loses.
        estimates = logged(metrics, UNIFORM_REWARD)
        if estimates:
            # Before such a run was upgraded, it logged only the mean of the groups that the filter kept.
            metrics = {step: data for step, data in metrics.items() if not data.get(_EVICTED)}
        metrics = metrics | {step: {REWARD: found[UNIFORM_REWARD]} for step, found in estimates.items()}
    names = set(filter(re.compile(pattern).fullmatch, set().union(*metrics.values())))
    found = {
        step: {name: math.nan if data[name] is None else data[name] for name in names if name in data}
        for step, data in metrics.items()
    }
    return {step: values for step, values in found.items() if values}


def finite_mean(values: Collection[float]) -> float:
    """Return the mean, or NaN unless there are values and all are finite."""
    return fmean(values) if values and all(map(math.isfinite, values)) else math.nan


def curve(metrics: Metrics, pattern: str) -> Curve:
    """Return, by step, the mean of the metrics whose names match. Validation has one for each data source.

    A step is left out if one of them is not finite, because the mean of the rest would be of easier data.
    """
    means = {step: finite_mean(values.values()) for step, values in logged(metrics, pattern).items()}
    return {step: mean for step, mean in means.items() if not math.isnan(mean)}


def first_curve(metrics: Metrics, patterns: Iterable[str]) -> Curve:
    return next(filter(None, (curve(metrics, pattern) for pattern in patterns)), {})


def entropy_curve(metrics: Metrics, settings: Mapping[str, Any]) -> Curve:
    """Return the entropy per token. verl aggregates the exact one like the loss, so a sum will not do."""
    summed = "sum" in str(settings.get(f"{ACTOR}.loss_agg_mode"))
    return first_curve(metrics, ENTROPY if summed else reversed(ENTROPY))


def plot_curves(metrics: Metrics, path: Path, marks: Mapping[int, str], abandoned: Sequence[Metrics]) -> None:
    """`marks` names the steps at which the run branched or was rolled back."""
    # pyplot is avoided because it would look for a screen.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for label, pattern in lines.items():
            if points := curve(metrics, pattern):
                (line,) = axes.plot(list(points), list(points.values()), marker=".", label=label)
                for lost in (curve(steps, pattern) for steps in abandoned):
                    axes.plot(list(lost), list(lost.values()), ":", color=line.get_color(), alpha=0.6)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend()
        for step, text in marks.items():
            axes.axvline(step, color="grey", linestyle="--", linewidth=1)
            axes.text(step, 0.02, text, transform=axes.get_xaxis_transform(), rotation=90, ha="right", size=8)
        axes.set(title=title, xlabel="step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)
