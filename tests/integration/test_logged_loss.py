"""Three hand-built rows: the returned loss and the logged policy loss, in training and in evaluation.

A rollout is 4 micro-batches, in 2 windows of 2 accumulation steps: rows 0 and 1, then row 2 and an empty row.
"""

from math import exp, log

import pytest

from support.fixed_batch import on_ranks
from support.hand_built import (
    ADVANTAGES,
    ENTROPY,
    ENTROPY_COEFF,
    FAULTS,
    OLD,
    RATIOS,
    WINDOWS,
    run_hand_built,
)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def phi(k, rate, z):
    return exp(rate + k * z - rate * exp(z))


# Row 0: A = 1, r = (2, 0.5). Row 1: A = -2, r = (4,). Row 2: A = 0.5, r = (1, 1, 1). ℓ = OLD + log r.
assert (RATIOS[:3], ADVANTAGES[:3]) == (((2, 0.5), (4,), (1, 1, 1)), (1, -2, 0.5))
L2, L_HALF, L4, L1 = (OLD + log(r) for r in (2, 0.5, 4, 1))
# Each window has 3 tokens and 2 sequences. verl's default clip is 0.2 / 0.2, with c = 3.
BY_HAND = {
    "ppo_clip": ((-1.2 - 0.5 + 8) / 3, -0.5),
    "dual_clip": ((-1.2 - 0.5 + 6) / 3, -0.5),
    "geo_mean": ((-exp((0.2 + log(0.5)) / 2) + 8) / 2, -0.5 / 2),
    "cispo": ((-1.2 * L2 - 0.8 * L_HALF + 2 * 1.2 * L4) / 3, -0.5 * L1),
    "reinforce": ((-L2 - L_HALF + 2 * L4) / 3, -0.5 * L1),
    "gspo": ((-1 - 1 + 8) / 3, -0.5),
    "gspo_token": ((-1 - 1 + 8) / 3, -0.5),
    "luspo": ((-1 * 2 + 8) / 2, -0.5 * 3 / 2),
    "sapo": ((-2 * (sigmoid(1) + sigmoid(-0.5)) + 8 / 1.05 * sigmoid(1.05 * 3)) / 2, -0.5 * 2 / 2),
    "vespo": ((-(L2 + L_HALF) + 2 * phi(3, 2, log(4)) * L4) / 3, -0.5 * L1),
}


@pytest.fixture(scope="module")
def measured(tiny, tmp_path_factory):
    return on_ranks(1, tmp_path_factory.mktemp("ranks"), run_hand_built, tiny.model, list(BY_HAND))


def check(result, name):
    policy_loss = sum(BY_HAND[name]) / len(WINDOWS)
    assert result["logged"] == pytest.approx(policy_loss, abs=1e-5), "logged"
    assert result["returned"] == pytest.approx(policy_loss - ENTROPY_COEFF * ENTROPY, abs=1e-5), "returned"


@pytest.mark.parametrize("name", BY_HAND)
@pytest.mark.parametrize("phase", ["training", "evaluation"])
def test_returned_and_logged_losses_match_the_hand_computed_ones(measured, name, phase):
    check(measured[name, phase, None], name)


@pytest.mark.parametrize("name", BY_HAND)
@pytest.mark.parametrize("phase", ["training", "evaluation"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_fails_under_each_fault(measured, name, phase, fault):
    with pytest.raises(AssertionError, match="returned" if fault == "rescaled loss" else "logged"):
        check(measured[name, phase, fault], name)
