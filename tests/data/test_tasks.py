import json
import re

from verl_ext.data.tasks import task_rows
from verl_ext.rewards.graders import math_reward, numeric_reward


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


def test_deepscaler_holds_out_200_problems_that_are_not_trained_on(tmp_path):
    problems = [
        {"problem": f"Halve {n}.", "answer": rf"\frac{{{n}}}{{2}}", "solution": ""} for n in range(210)
    ]
    problems += [*problems[:50], {"problem": "Unsolved.", "answer": "", "solution": ""}]
    (tmp_path / "train.json").write_text(json.dumps(problems))
    train, val = (
        task_rows(f"task:deepscaler/{split}", deepscaler_source=str(tmp_path)) for split in ("train", "val")
    )
    answers = {
        row["prompt"][0]["content"].split("\n")[0]: row["reward_model"]["ground_truth"] for row in train + val
    }
    assert (len(train), len(val), len(answers)) == (10, 200, 210)
    assert math_reward(r"So \boxed{1.5}", answers["Halve 3."])["acc"] == 1
