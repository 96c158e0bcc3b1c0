import pytest
import torch

from support.planning import configured
from support.smoke import ACTOR
from verl_ext.configs.settings import NO_SAVINGS, Savings
from verl_ext.integration.orders import OldPolicy
from verl_ext.integration.trainer.rewards import ScoredRow
from verl_ext.integration.trainer.windows import Windows

KEYS = list("abcdefgh")
REINFORCE = {f"{ACTOR}.policy_loss.loss_mode": "reinforce"}
HOOK = f"{ACTOR}.policy_loss.weight_hook"


def windows(values=(), savings=None, size=4):
    return Windows(configured(dict(values)), savings or Savings(), size)


def deal(windows, trained=(1,) * 8, ranks=1, first=True):
    rows = {key: windows.row(key, 1, 2 + n, bool(trained[n])) for n, key in enumerate(KEYS)}
    return windows.deal(rows, ranks, first)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, ["current", "computed"]),
        ({f"{ACTOR}.ppo_epochs": 2}, ["computed", "computed"]),
        ({f"{ACTOR}.shuffle": True}, ["computed", "computed"]),
        (REINFORCE, ["current", "unused"]),
        (REINFORCE | {HOOK: "sampler"}, ["current", "unused"]),
        (REINFORCE | {HOOK: "old"}, ["current", "computed"]),
    ],
)
def test_which_windows_need_the_old_policy(values, expected):
    dealt = deal(windows(values))
    assert list(dealt.old_policy.values()) == [OldPolicy(source) for source in expected for _ in range(4)]
    assert dealt.to_score == [key for key in KEYS if dealt.old_policy[key] is OldPolicy.COMPUTED]
    assert dealt.scores_all == (expected[0] == "computed")


def test_a_lone_window_may_be_shuffled_but_a_later_one_has_met_updates():
    assert deal(windows({f"{ACTOR}.shuffle": True}, size=8)).to_score == []
    assert deal(windows(size=8), first=False).to_score == KEYS


@pytest.mark.parametrize("values", [{}, REINFORCE, {f"{ACTOR}.policy_loss.loss_mode": "vanilla"}])
def test_without_the_saving_every_row_is_scored(values):
    unsaving = windows(values, Savings(old_policy_pass=False))
    dealt = deal(unsaving, trained=(0,) * 8)
    assert (dealt.to_score, dealt.scores_all, unsaving.ratios_known(dealt, 2)) == (KEYS, True, True)


def test_untrained_rows_are_scored_only_to_fill_the_ranks_micro_batches():
    trained = (1, 1, 0, 0, 0, 1, 0, 0)
    dealt = deal(windows(), trained)
    assert dealt.to_score == ["f"]
    assert dealt.metrics == {"savings/zero_advantage_frac": 5 / 8, "savings/old_policy_frac": 7 / 8}
    assert deal(windows(), trained, ranks=2).to_score == ["f", "a"]
    fixed = {"log_prob_use_dynamic_bsz": False, "log_prob_micro_batch_size_per_gpu": 2}
    assert deal(windows({"actor_rollout_ref.rollout": fixed}), trained, 2).to_score == ["f", "a", "b", "c"]


def test_each_rank_gets_its_share_of_each_window():
    assert deal(windows(), ranks=2).rows_of_rank == [[0, 3, 4, 7], [1, 2, 5, 6]]


@pytest.mark.parametrize(("shared", "hands"), [(True, [[2, 3], [0, 1]]), (False, [[0, 3], [1, 2]])])
def test_a_group_stays_on_one_rank_where_its_prompt_is_shared(shared, hands):
    made = windows(savings=Savings(shared_prompt=shared))
    keys = ["a_b_0_0", "a_b_1_0", "a_c_0_0", "a_c_1_0"]
    dealt = made.deal({key: made.row(key, 100, 101 + n, True) for n, key in enumerate(keys)}, 2, False)
    assert dealt.rows_of_rank == hands
    assert dealt.to_score == [keys[row] for hand in hands for row in hand]


@pytest.mark.parametrize(
    ("values", "size", "deals", "known"),
    [({}, 4, 2, True), (REINFORCE, 4, 1, False), (REINFORCE, 8, 1, True), (REINFORCE, 8, 2, False)],
)
def test_ratios_are_logged_unless_a_later_window_lacks_them(values, size, deals, known):
    made = windows(values, size=size)
    assert made.ratios_known(deal(made), deals) == known


def test_rows_are_trained_unless_their_advantage_is_0():
    rewards = {"equal": [1.0, 1.0], "mixed": [0.0, 1.0, 0.5]}
    rows = [
        ScoredRow(f"{group}{n}", group, torch.tensor([0.0] * n + [reward]), torch.ones(n + 1))
        for group in rewards
        for n, reward in enumerate(rewards[group])
    ]
    keys = [*(row.key for row in rows), "padding"]
    assert windows().trained(keys, rows) == [False, False, True, True, False, False]
    assert windows(savings=NO_SAVINGS).trained(keys, rows) == [True] * 6
