from dataclasses import replace

import pytest

from support.planning import configured
from support.smoke import ACTOR
from verl_ext.configs.settings import Savings
from verl_ext.integration.orders import OldPolicy
from verl_ext.integration.trainer.windows import Windows

KEYS = list("abcdefgh")
LOSS = f"{ACTOR}.policy_loss.loss_mode"
# Only then does an objective that never reads the old policy go without it.
REINFORCE = {LOSS: "reinforce", "verl_ext.log_every_row": False}
HOOK = f"{ACTOR}.policy_loss.weight_hook"
CORRECTED = {"algorithm.rollout_correction.rollout_is": "token"}


def windows(values=(), savings=None, size=4):
    sizes = {f"{ACTOR}.ppo_mini_batch_size": size, "actor_rollout_ref.rollout.n": 1}
    return Windows(configured(sizes | dict(values)), savings or Savings())


def rows_of(windows, trained=(1,) * 8):
    return {key: replace(windows.row(key, 1, 2 + n), trained=bool(trained[n])) for n, key in enumerate(KEYS)}


def scoring(windows, trained=(1,) * 8, ranks=1, first=True, every_row=False):
    return windows.scoring(rows_of(windows, trained), ranks, first, every_row)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, ["current", "computed"]),
        ({LOSS: "vanilla"} | CORRECTED, ["current", "computed"]),
        ({f"{ACTOR}.ppo_epochs": 2}, ["computed", "computed"]),
        ({f"{ACTOR}.shuffle": True}, ["computed", "computed"]),
        (REINFORCE, ["current", "unused"]),
        (REINFORCE | {HOOK: "sampler"}, ["current", "unused"]),
        (REINFORCE | {HOOK: "old"}, ["current", "computed"]),
        (REINFORCE | CORRECTED, ["current", "computed"]),
        (REINFORCE | {"verl_ext.log_every_row": True}, ["current", "computed"]),
    ],
)
def test_which_windows_need_the_old_policy(values, expected):
    found = scoring(windows(values))
    assert list(found.old_policy.values()) == [OldPolicy(source) for source in expected for _ in range(4)]
    assert (
        found.to_score == found.needed == [key for key in KEYS if found.old_policy[key] is OldPolicy.COMPUTED]
    )


def test_a_lone_window_may_be_shuffled_but_a_later_one_has_met_updates():
    assert scoring(windows({f"{ACTOR}.shuffle": True}, size=8)).to_score == []
    assert scoring(windows(size=8), first=False).to_score == KEYS


def test_the_loss_makes_the_weights_only_where_the_trainer_cannot():
    assert windows(CORRECTED).orders.weighting == ("token", 2.0)
    assert (
        windows(CORRECTED, Savings(old_policy_pass=False)).orders.weighting
        is windows().orders.weighting
        is None
    )


def test_untrained_rows_are_scored_only_for_the_log_or_to_fill_the_ranks_micro_batches():
    trained = (1, 1, 0, 0, 0, 1, 0, 0)
    found, rows = scoring(windows(), trained), rows_of(windows(), trained)
    assert (found.to_score, found.in_the_update(rows, False)) == (["f"], ["a", "b"])
    logged = scoring(windows(), trained, every_row=True)
    assert logged.in_the_update(rows, True) + logged.to_score == KEYS
    assert scoring(windows(), trained, ranks=2).to_score == ["f", "a"]
    fixed = {"log_prob_use_dynamic_bsz": False, "log_prob_micro_batch_size_per_gpu": 2}
    assert scoring(windows({"actor_rollout_ref.rollout": fixed}), trained, 2).to_score == ["f", "a", "b", "c"]


def test_each_rank_gets_its_share_of_each_window():
    assert windows().deal(rows_of(windows()), 2) == [*"adeh", *"bcfg"]


def test_verl_makes_each_update_of_every_ranks_next_rows():
    assert windows().as_verl_cuts([*"adeh", *"bcfg"], 2) == [*"adbc", *"ehfg"]


@pytest.mark.parametrize(
    ("values", "hands"),
    [
        ({}, [2, 3, 0, 1]),
        ({"verl_ext.savings.shared_prompt": False}, [0, 3, 1, 2]),
        ({LOSS: "kl_cov"}, [0, 3, 1, 2]),
        ({f"{ACTOR}.shuffle": True}, [0, 3, 1, 2]),
        ({"critic": {"enable": True, "ppo_mini_batch_size": 2}}, [0, 3, 1, 2]),
        ({"critic": {"enable": True, "ppo_mini_batch_size": 8}}, [2, 3, 0, 1]),
    ],
)
def test_a_group_stays_on_one_rank_where_that_shares_its_prompt_and_changes_no_gradient(values, hands):
    made = windows(values, Savings(shared_prompt=values.get("verl_ext.savings.shared_prompt", True)))
    keys = ["a_b_0_0", "a_b_1_0", "a_c_0_0", "a_c_1_0"]
    rows = {key: made.row(key, 100, 101 + n) for n, key in enumerate(keys)}
    assert made.deal(rows, 2) == made.scoring(rows, 2, False, False).to_score == [keys[row] for row in hands]


@pytest.mark.parametrize(
    ("values", "size", "deals", "known"),
    [({}, 4, 2, True), (REINFORCE, 4, 1, False), (REINFORCE, 8, 1, True), (REINFORCE, 8, 2, False)],
)
def test_ratios_are_logged_unless_a_later_window_lacks_them(values, size, deals, known):
    made = windows(values, size=size)
    assert made.ratios_known(scoring(made), deals) == known


@pytest.mark.parametrize(
    ("values", "first", "for_the_log", "for_a_record"),
    [
        ({}, True, False, False),
        # Only the first window has an old policy, and in a later part of a step none has.
        (REINFORCE, True, False, True),
        (REINFORCE, False, True, True),
    ],
)
def test_the_updates_store_entropies_only_where_some_are_missing(values, first, for_the_log, for_a_record):
    cut = windows(values)
    entropies = cut.entropies(rows_of(cut), scoring(cut, first=first), every_row=False)
    assert [entropies.are_missing(recorded) for recorded in (False, True)] == [for_the_log, for_a_record]


@pytest.mark.parametrize("bypassed", [False, True])
def test_verls_own_pass_gives_every_entropy_unless_it_is_bypassed(bypassed):
    cut = windows({"algorithm.rollout_correction.bypass_mode": bypassed})
    assert cut.entropies(rows_of(cut), None, every_row=False).are_missing(recorded=False) is bypassed
