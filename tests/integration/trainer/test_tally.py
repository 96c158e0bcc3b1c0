import pytest

from support.planning import configured
from support.smoke import ACTOR
from verl_ext.integration.trainer.tally import TokenTally

LENGTHS = {"a": 10, "b": 20, "c": 30, "d": 40}


@pytest.mark.parametrize(
    ("values", "mean", "share"),
    [
        ({}, 5, 5 * 2 * 2 / 200),
        ({f"{ACTOR}.ppo_epochs": 3}, 5, 5 * 2 * 6 / 400),
        ({}, None, 130 / 200),
        ({"algorithm.rollout_correction.bypass_mode": True}, None, 1),
    ],
)
def test_the_share_of_two_updates_on_two_ranks(values, mean, share):
    tally = TokenTally(configured(values), window=2)
    tally.add(LENGTHS, ["c"], 2, mean)
    assert tally.end_step() == {"savings/token_frac": share}
    assert tally.end_step() == {}


def test_the_parts_of_a_step_count_by_their_tokens():
    tally = TokenTally(configured({}), window=1)
    tally.add({"a": 10}, [], 1, 10)
    tally.add({"b": 90}, [], 1, 0)
    assert tally.end_step() == {"savings/token_frac": 10 / 200}
