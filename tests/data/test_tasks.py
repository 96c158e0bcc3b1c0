import json
import re

import pytest

from verl_ext.data.grading import numeric_reward
from verl_ext.data.tasks import task_rows
from verl_ext.errors import UsageError


def numbers(row):
    return [int(number) for number in re.findall(r"\d+", row["prompt"][-1]["content"])]


def test_largest_has_right_answers_and_disjoint_splits():
    train, val = task_rows("task:largest/train"), task_rows("task:largest/val")
    assert len(val) == 200
    assert len({frozenset(numbers(row)) for row in train + val}) == len(train) + len(val)
    assert all(row["reward_model"]["ground_truth"] == str(sorted(numbers(row))[-1]) for row in train + val)


def test_no_position_gives_the_answer_away():
    places = [numbers(row).index(max(numbers(row))) for row in task_rows("task:largest/val")]
    assert max(map(places.count, range(4))) / len(places) < 0.33


def test_gsm8k_is_read_in_its_published_form(tmp_path):
    for split, answer in (("train", "1,200"), ("test", "-3")):
        problem = {"question": f"A {split} question?", "answer": f"2 + 2 = <<2+2=4>>4\n#### {answer}"}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(problem) + "\n")
    (train,), (val,) = (task_rows(f"task:gsm8k/{split}", str(tmp_path)) for split in ("train", "val"))
    assert val["prompt"][0]["content"].startswith("A test question?")
    assert numeric_reward("#### 1200", train["reward_model"]["ground_truth"])["acc"] == 1


@pytest.mark.parametrize(
    ("response", "truth", "correct", "found"),
    [
        ("The largest number is 63.", "63", 1, 1),
        ("63, or rather 59", "63", 0, 1),
        ("To find the largest number, we", "63", 0, 0),
        ("#### $1,200.00 for 3 days", "1200", 1, 1),
        ("so \\boxed{-4} of 9", "-4", 1, 1),
        ("it is -47", "-4", 0, 1),
        ("10-4", "4", 1, 1),
        ("15,43", "43", 1, 1),
        ("about .5", 0.5, 1, 1),
    ],
)
def test_numeric_reward(response, truth, correct, found):
    assert numeric_reward(response, truth) == {"score": correct, "acc": correct, "answer_found": found}


def test_an_answer_without_a_number_is_an_error_not_a_zero():
    with pytest.raises(UsageError, match="custom_reward_function"):
        numeric_reward("Paris", "Paris")
