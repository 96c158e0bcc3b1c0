"""The rows of a comparison: each makes one number of a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from verl_ext.runs.curves import ACCURACY, ENTROPY, GENERATION_KL, REWARD

Reduction = Callable[[list[float]], float]


@dataclass(frozen=True)
class Measure:
    label: str
    patterns: Sequence[str]
    """Names of one metric, ours first and then stock verl's."""
    reduce: Reduction = fmean
    better: int = 0
    """1 if more is better, -1 if less is, and 0 if neither."""
    heavy_tailed: bool = False
    last_steps: float = math.inf
    """How many steps count, back from the last that has the metric. A log may have only some of them."""


def _of_the_actor(*names: str, reduce: Reduction = fmean, heavy: bool = False) -> dict[str, Measure]:
    return {name: Measure(name, [f"actor/{name}"], reduce, heavy_tailed=heavy) for name in names}


MEASURES = {
    "average_reward": Measure("average training reward", [REWARD], better=1),
    "last_10_reward": Measure("training reward, last 10 steps", [REWARD], last_steps=10, better=1),
    "final_accuracy": Measure("final validation accuracy", [ACCURACY], last_steps=1, better=1),
    "average_accuracy": Measure("average validation accuracy", [ACCURACY], better=1),
    "final_generation_kl": Measure("final generation KL", GENERATION_KL, last_steps=1, better=-1),
    "average_generation_kl": Measure("average generation KL", GENERATION_KL, better=-1, heavy_tailed=True),
    "average_step_time": Measure("average step time, s", ["timing_s/step"], better=-1, heavy_tailed=True),
    "last_10_step_time": Measure("step time, last 10 steps, s", ["timing_s/step"], last_steps=10, better=-1),
    "response_length": Measure("average response length", ["response_length/mean"]),
    "validation_response_length": Measure(
        "average validation response length", ["val-aux/response_length/mean"]
    ),
    "final_entropy": Measure("final entropy", ENTROPY, last_steps=1),
    **_of_the_actor("probs_ratio_max", "probs_ratio_clamped_max", reduce=max),
    **_of_the_actor("pg_clipfrac", "pg_clipfrac_lower"),
    **_of_the_actor("grpo_would_clip_frac", "would_clip_and_low_prob_frac"),
    **_of_the_actor("policy_kl_error", "token_mult_prob_error", "grad_norm", heavy=True),
}
