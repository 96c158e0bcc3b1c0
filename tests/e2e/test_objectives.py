"""The other launchers of the four main objectives, held against each other."""

import pytest
import torch

from support.smoke import ACTOR
from support.weights import final_weights, initial_weights

STEPS = 3
OFF_POLICY = (f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.optim.lr=4e-3")
NO_SAVINGS = [
    f"verl_ext.savings.{name}=false"
    for name in ("old_policy_pass", "zero_advantage_rows", "shared_prompt", "response_logits")
]


def test_reinforce_with_the_hook_ends_on_cispos_weights_and_without_it_does_not(tiny, tmp_path):
    hook = [
        f"+{ACTOR}.policy_loss.{setting}"
        for setting in ("weight_hook=old", "weight_hook_low=0", "weight_hook_high=1.5")
    ]
    cispo = tiny.launch(
        "cispo", tmp_path / "cispo", *OFF_POLICY, f"{ACTOR}.clip_ratio_high=0.5", steps=STEPS
    ).ok()
    hooked = tiny.launch("reinforce", tmp_path / "hooked", *OFF_POLICY, *hook, steps=STEPS).ok()
    plain = tiny.launch("reinforce", tmp_path / "plain", *OFF_POLICY, steps=STEPS).ok()

    assert (
        max(cispo.series("actor/probs_ratio_max")) > max(cispo.series("actor/probs_ratio_clamped_max")) == 1.5
    )
    for name in ("actor/pg_loss", "actor/pg_clipfrac", "actor/grad_norm"):
        assert hooked.series(name) == cispo.series(name)
    assert torch.equal(final_weights(hooked), final_weights(cispo))

    assert plain.series("savings/old_policy_frac") == [1.0] * STEPS
    assert min(plain.series("actor/grad_norm")) > 0
    moved = (final_weights(cispo) - initial_weights(tiny)).norm()
    assert moved > 1
    assert (final_weights(plain) - initial_weights(tiny)).norm() > 1
    assert (final_weights(plain) - final_weights(cispo)).norm() > 0.01 * moved


def test_dual_clip_on_2_ranks_with_savings_is_the_same_run_as_on_1_rank_without(tiny, tmp_path):
    settings = (*OFF_POLICY, f"{ACTOR}.clip_ratio_c=1.3")
    one = tiny.launch("dual_clip", tmp_path / "one", *settings, *NO_SAVINGS, steps=STEPS).ok()
    micro_batches = f"{ACTOR}.ppo_micro_batch_size_per_gpu=2"
    two = tiny.launch(
        "dual_clip", tmp_path / "two", *settings, micro_batches, steps=STEPS, NGPUS_PER_NODE="2"
    ).ok()

    assert max(one.series("actor/pg_clipfrac_lower")) > 0
    assert max(two.series("savings/zero_advantage_frac")) > 0
    assert max(one.series("savings/old_policy_frac")) == 0 < min(two.series("savings/old_policy_frac"))
    for name in ("critic/score/mean", "actor/pg_loss", "actor/grad_norm"):
        assert two.series(name) == pytest.approx(one.series(name), rel=1e-3, abs=1e-5)
    moved = (final_weights(one) - initial_weights(tiny)).norm()
    assert moved > 1
    assert (final_weights(two) - final_weights(one)).norm() < 1e-3 * moved
