"""A loss that is not ours is judged by what it computes."""

import pytest
import torch
from verl.trainer.ppo.core_algos import agg_loss, register_policy_loss

from support.planning import configured
from support.smoke import ACTOR
from verl_ext.integration.loss.traits import Traits, traits_of


def traits(name, **actor):
    config = configured({ACTOR: {"policy_loss": {"loss_mode": name}, "loss_agg_mode": "token-mean", **actor}})
    return traits_of(config.actor_rollout_ref.actor)


@pytest.mark.parametrize(
    "name", ["vanilla", "gpg", "dppo_tv", "dppo_kl", "verl_cispo", "verl_gspo", "verl_sapo"]
)
def test_these_of_verls_are_sums_over_rows_with_an_advantage(name):
    assert traits(name) == Traits(any_split=True, zero_without_advantage=True)


@pytest.mark.parametrize("name", ["kl_cov", "clip_cov", "verl_geo_mean"])
def test_these_choose_tokens_or_take_a_mean_within_the_micro_batch(name):
    assert not traits(name).any_split


def test_dro_pulls_towards_the_old_policy_without_an_advantage():
    assert traits("dro", policy_loss={"loss_mode": "dro", "dro_beta": 0.05}) == Traits(
        any_split=True, zero_without_advantage=False
    )


def test_a_sum_over_the_padded_width_depends_on_the_split_unless_the_constant_is_given():
    mode = {"loss_agg_mode": "seq-mean-token-sum-norm"}
    assert [traits("vanilla", **mode, loss_scale_factor=scale).any_split for scale in (None, 64)] == [
        False,
        True,
    ]


def test_a_penalty_that_sets_in_far_from_the_old_policy_is_found(restored_registries):
    @register_policy_loss("far")
    def far(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, **_):
        losses = -advantages * log_prob + ((log_prob - old_log_prob).abs() - 4).relu()
        return agg_loss(losses, response_mask, loss_agg_mode, **config.global_batch_info), {}

    assert traits("far") == Traits(any_split=True, zero_without_advantage=False)


def test_a_loss_that_cannot_be_tried_allows_nothing_and_the_trial_leaves_the_random_state(
    restored_registries,
):
    register_policy_loss("gathering")(lambda log_prob, **_: torch.distributed.all_reduce(log_prob))
    before = torch.get_rng_state()
    assert traits("gathering") == traits("only in the workers") == Traits(False, False)
    assert torch.equal(torch.get_rng_state(), before)
