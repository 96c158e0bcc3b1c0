from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verl_ext.data.numbers import is_number
from verl_ext.errors import UsageError
from verl_ext.rewards.graders import exact_reward, math_reward, numeric_reward
from verl_ext.rewards.graders.numeric import final_number

FRAMES = (
    "#### {}",
    "So 3 + 4 = 7.\nA: {}",
    "The answer is {}. It took 2 tries.",
    "\\boxed{{{}}}, 9",
    "9, then {}.",
)


@pytest.mark.parametrize(
    ("response", "truth", "correct", "found"),
    [
        ("The largest number is 63.", "63", 1, 1),
        ("63, or rather 59", "63", 0, 1),
        ("To find the largest number, we", "63", 0, 0),
        ("#### $1,200.00 for 3 days", "1200", 1, 1),
        ("#### 1200", "1,200", 1, 1),
        ("so \\boxed{-4} of 9", "-4", 1, 1),
        ("it is -47", "-4", 0, 1),
        ("10-4", "4", 1, 1),
        ("15,43", "43", 1, 1),
        ("about .5", 0.5, 1, 1),
        ("A: 1/2", "0.5", 1, 1),
        ("A: 1/2", "2", 0, 1),
        ("\\boxed{\\dfrac{3}{4}} of 8", "3/4", 1, 1),
        ("\\boxed{-2\\frac12}", "-2.5", 1, 1),
        ("1½ cups", "1.5", 1, 1),
        ("a loss, so −€1\u202f200", "-1200", 1, 1),
        ("\\boxed{\\$10{,}000}", "1e4", 1, 1),
        ("**Answer:** 7", "007", 1, 1),
        ("The answer is 3 + 4 = 7 apples, for 2 days.", "7", 1, 1),
        ("The answer is 5. No, the answer is 6. Not 5.", "6", 1, 1),
        ("#### Step 1: add\n2 + 2 is 4", "4", 1, 1),
        ("#### 1. Add them\n2 + 2 is 4", "4", 1, 1),
        ("#### Part 1\n\\boxed{7}", "7", 1, 1),
        ("Answer: Janet sells 16 - 3 = 13 eggs. She makes 18.", "18", 1, 1),
        ("Answer:\n1. She has 3 apples\n2. total 7", "7", 1, 1),
        ("\\boxed{x = 90^\\circ \\text{ exactly}}", "90", 1, 1),
        ("\\boxed{- 5}", "-5", 1, 1),
        ("\\boxed{2^{10}}", "2", 0, 0),
        ("\\boxed{3, 4}", "3", 0, 0),
        ("Plan A: 3 eggs, so 12", "12", 1, 1),
        ("A: 0.333", "1/3", 0, 1),
        ("A: 5/0", "5", 0, 0),
        ("9" * 100_000, "9", 0, 0),
    ],
    ids=lambda value: str(value)[:40],
)
def test_numeric_reward(response, truth, correct, found):
    assert numeric_reward(response, truth) == {"score": correct, "acc": correct, "answer_found": found}


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(FRAMES), st.sampled_from(["", "$", "€"]), st.booleans()
)
def test_an_amount_matches_itself_however_it_is_written_and_not_a_cent_more(cents, frame, currency, grouped):
    amount = Decimal(cents) / 100
    response = frame.format(f"{'-' * (cents < 0)}{currency}{abs(amount):{',' * grouped}.2f}")
    assert numeric_reward(response, f"{amount:f}")["acc"] == 1
    assert numeric_reward(response, f"{amount + Decimal('0.01'):f}")["acc"] == 0


@given(
    st.integers(-999, 999),
    st.integers(1, 999),
    st.sampled_from(FRAMES),
    st.sampled_from(["{}/{}", "\\frac{{{}}}{{{}}}"]),
)
def test_a_fraction_is_read_exactly(top, bottom, frame, form):
    assert final_number(frame.format(form.format(top, bottom))) == Fraction(top, bottom)


@given(
    st.lists(
        st.sampled_from([*"0123456789-+.,/ {}e$\n½²٣", "####", "\\boxed{", "\\frac", "A:", "answer is"])
    ).map("".join)
)
def test_no_response_breaks_a_grader(response):
    assert numeric_reward(response, "1")["acc"] in (0, 1)
    assert exact_reward(response, "1")["acc"] in (0, 1)


def test_an_answer_without_a_number_is_an_error_not_a_zero():
    with pytest.raises(UsageError, match="Set REWARD"):
        numeric_reward("Paris", "Paris")


def test_which_answers_are_numbers():
    assert all(map(is_number, ["007", "1/2", "-$1,200.50", "50%", "18 dollars", "1.2E+3", "\\frac{1}{2}"]))
    assert not any(
        map(is_number, ["", "12,5", "(5)", "5-", "2x", "\\sqrt{2}", "Apollo 11", "NaN", "2 million", "1 200"])
    )


@pytest.mark.parametrize(
    ("response", "truth", "correct"),
    [
        (" paris.\n", "Paris", 1),
        ("It is in France. The answer is **New  York**.", "New York", 1),
        ("\\boxed{\\text{B}}", "b", 1),
        ("The answer is Paris. It is the capital.", "Paris", 1),
        ("not Paris", "Paris", 0),
        ("7", "007", 0),
        ("5", ".5", 0),
        ("", "", 0),
    ],
)
def test_exact_reward(response, truth, correct):
    assert exact_reward(response, truth)["acc"] == correct


def test_math_reward():
    assert math_reward("So \\boxed{\\frac{1}{\\sqrt{2}}}", "\\frac{\\sqrt{2}}{2}")["acc"] == 1
    assert math_reward("So \\boxed{x + 2}", "x + 1") == {"score": 0, "acc": 0, "answer_found": 1}
