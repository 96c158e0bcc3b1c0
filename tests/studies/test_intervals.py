import numpy as np
import pytest
from scipy import stats

from verl_ext.studies.comparison.intervals import Difference, difference, seeds_to_settle

STUDIES = 1000
A, B = [0.52, 0.61, 0.47, 0.58], [0.50, 0.55, 0.48, 0.51]


def test_intervals_are_scipys():
    paired = difference(dict(enumerate(A)), dict(enumerate(B)), comparisons=2)
    assert (paired.low, paired.high) == pytest.approx(stats.ttest_rel(A, B).confidence_interval(0.975))
    apart = difference(dict(enumerate(A)), dict(enumerate(B[:3], start=9)), comparisons=1)
    assert (apart.low, apart.high) == pytest.approx(
        stats.ttest_ind(A, B[:3], equal_var=False).confidence_interval()
    )
    assert (paired.paired, apart.paired) == (True, False)


def test_seeds_that_agree_exactly_need_as_many_as_a_sign_test():
    signs = [
        difference(dict.fromkeys(range(n), 0.55), dict.fromkeys(range(n), 0.5), 1).sign for n in (1, 2, 5, 6)
    ]
    assert signs == [0, 0, 0, 1]


@pytest.mark.parametrize(("effect", "seeds"), [(0.5, 34), (0.8, 15), (1.0, 10), (0.01, None)])
def test_seeds_to_settle_are_the_textbooks_for_a_paired_test_at_80_percent_power(effect, seeds):
    half = stats.t.ppf(0.975, 2) / 3**0.5
    assert seeds_to_settle(Difference(effect, 3, True, effect - half, effect + half), 1) == seeds


def share_with_a_winner(arms, seeds, gain=0.0, noise="normal"):
    """Accuracies on 200 prompts. A seed's arms share a level, and each run has noise of its own."""
    chance = np.random.default_rng(0)
    named = 0
    for _ in range(STUDIES):
        own = chance.normal(size=(arms, seeds)) if noise == "normal" else chance.standard_t(2, (arms, seeds))
        truth = 0.5 + chance.normal(0, 0.1, seeds) + 0.02 * own + gain * (np.arange(arms) == 1)[:, None]
        baseline, *others = (
            dict(enumerate(row.tolist())) for row in chance.binomial(200, truth.clip(0, 1)) / 200
        )
        signs = [difference(arm, baseline, arms - 1).sign for arm in others]
        named += signs[0] == 1 if gain else any(signs)
    return named / STUDIES


@pytest.mark.parametrize(
    ("arms", "seeds", "noise"),
    [(2, 2, "normal"), (2, 3, "normal"), (2, 6, "normal"), (4, 3, "normal"), (2, 6, "heavy")],
)
def test_without_a_true_difference_about_5_percent_name_a_winner(arms, seeds, noise):
    # Two standard errors of 1,000 draws are 1.4 points.
    assert 0.01 < share_with_a_winner(arms, seeds, noise=noise) < 0.064


def test_a_planted_difference_is_found():
    assert share_with_a_winner(2, 6, gain=0.1) > 0.9
