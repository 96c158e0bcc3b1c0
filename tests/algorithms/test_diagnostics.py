from math import exp, log

import pytest
import torch

from support.losses import call, row_inputs
from verl_ext.algorithms.diagnostics import Thresholds
from verl_ext.errors import UsageError


@pytest.mark.parametrize("value", [0, -1.0, float("nan"), "0.1", True])
def test_a_threshold_is_a_number_above_0(value):
    with pytest.raises(UsageError, match=r"policy_loss\.low_prob_threshold"):
        Thresholds(low_prob_threshold=value)


def test_without_a_token_an_extreme_ratio_is_1_and_all_else_0():
    metrics = call("ppo_clip", row_inputs([[0.3]], [1.0]) | {"response_mask": torch.tensor([[False]])})[2]
    assert metrics == {name: name.endswith(("_min", "_max")) for name in metrics}


def test_a_lone_token_is_every_extreme_and_may_be_all_that_is_not_finite():
    metrics = call("ppo_clip", row_inputs([[log(0.5)]], [1.0]))[2]
    assert [metrics[f"probs_ratio{end}"] for end in ("_min", "", "_max")] == pytest.approx([0.5] * 3)
    assert call("ppo_clip", row_inputs([[torch.nan]], [1.0]))[2]["nonfinite_frac"] == 1


@pytest.mark.parametrize("gap", [-500.0, 500.0])
def test_a_sampler_that_is_far_off_counts_as_20_nats_off(gap):
    metrics = call("ppo_clip", row_inputs([[0.0]], [1.0]) | {"rollout_log_prob": torch.tensor([[gap]])})[2]
    assert metrics["token_mult_prob_error"] == pytest.approx(exp(20), rel=1e-5)
    assert metrics["approx_entropy"] <= 2.001 * exp(20)
