import asyncio

import pytest

from verl_ext.errors import UsageError
from verl_ext.rewards.guard import guarded_reward
from verl_ext.rewards.parts import read_rewards
from verl_ext.rewards.result import ERROR_KEY
from verl_ext.rewards.shaping import LENGTH_KEY, format_reward

MINE = """
async def score(solution_str, **_):
    return {"score": 1 / solution_str.count("!"), "marks": solution_str.count("!")}
"""


def scored(text, response):
    (path, name), parts = read_rewards(text)
    guard = {"function": f"{path.removeprefix('pkg://')}:{name}", "timeout_seconds": 5, "processes": 1}
    row = {
        "data_source": "x",
        "solution_str": response,
        "ground_truth": "7",
        "extra_info": {LENGTH_KEY: 0.25},
    }
    return asyncio.run(guarded_reward(guard, verl_ext_parts=parts, **row))


def test_the_score_is_the_weighted_sum_and_the_accuracy_is_the_graders(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    text = f"0.5*format, numeric, 2 * length, -1e-1*{tmp_path}/mine.py:score"
    own = {"mine_score": 0.5, "mine_score/marks": 2}
    expected = {"acc": 1, "answer_found": 1, "numeric": 1, "format": 1, "length": -0.25, **own}
    assert scored(text, "Answer: 7!!") == pytest.approx(expected | {"score": 0.5 + 1 - 0.5 - 0.05})
    assert scored(text, "Answer: 7")[ERROR_KEY].startswith("mine_score: ZeroDivisionError")


def test_one_reward_has_no_parts_whatever_its_path_holds(tmp_path):
    (file := tmp_path / "a, 2*b.py").write_text(MINE)
    assert read_rewards(f"{file}:score") == ((str(file), "score"), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("numeric, format*0.1", "must be WEIGHT.NAME"),
        ("numeric, nan*format", "must be WEIGHT.NAME"),
        ("numeric, format:0.1", "a list such as"),
        ("numeric, fromat", "Did you mean format"),
        ("numeric, 2*numeric", "numeric twice"),
        ("exact, auto", "auto must come first"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        read_rewards(text)


@pytest.mark.parametrize(
    ("response", "score"),
    [
        ("<think>hm</think><answer>7</answer>", 1),
        ("So \\boxed{7}", 1),
        ("It is 7", 0),
        ("<think>so \\boxed{7}", 0),
        ("<answer>7", 0),
        ("<answer> </answer>", 0),
        ("<answer>7</answer><answer>8</answer>", 0),
        ("\\boxed{}", 0),
    ],
)
def test_the_format_reward(response, score):
    assert format_reward(response) == score
