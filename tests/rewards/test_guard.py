import asyncio
import math
import time
from contextlib import closing, suppress

import psutil
import pytest

from support.live import is_alive
from verl_ext.rewards.guard import ERROR_KEY, Guard
from verl_ext.rewards.result import with_metric

REWARDS = """
import asyncio, numpy, os, re, subprocess, sys, time

def run(solution_str, **_):
    return eval(solution_str)

async def wait(solution_str, **_):
    await asyncio.sleep(float(solution_str))
    return 1

async def throw(solution_str, **_):
    raise eval(solution_str)

def spawn(solution_str, **_):
    with open(solution_str, "w") as file:
        file.write(str(subprocess.Popen(["sleep", "100"]).pid))
    time.sleep(100)
"""


@pytest.fixture
def guard(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: closing(Guard(f"{tmp_path / 'rewards.py'}:{name}", timeout_seconds=1, processes=1))


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("float('nan')", "returned nan"),
        ("1e39", "returned 1e+39"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("{'acc': 1}", "returned {'acc': 1}"),
        ("sys.exit(3)", "SystemExit"),
        ("os._exit(3)", "exit code 3"),
        # Holds the interpreter's lock, so no thread could time it out.
        ("re.match('(a+)+b', 'a' * 64)", "took more than 1 s"),
    ],
)
def test_a_failure_is_marked_and_the_next_call_works(guard, expression, cause):
    with guard("run") as running:
        failed = asyncio.run(running.score(solution_str=expression))
        assert failed["score"] == 0
        assert cause in failed[ERROR_KEY]
        assert asyncio.run(running.score(solution_str="{'score': True, 'pred': 'x'}")) == {
            "score": 1,
            "pred": "x",
        }


@pytest.mark.parametrize(
    ("extra", "kept"),
    [
        ("'parts': {'a': 1, 'b': {'c': 0.5}}", {"parts/a": 1, "parts/b/c": 0.5}),
        ("'reward': 3, 'output': 'x'", {"own_reward": 3, "own_output": "x"}),
        ("'n': numpy.float32(2), 7: numpy.ones(2)", {"n": 2, "7": [1, 1]}),
        ("'kind': int, 'text': chr(0xD800)", {"kind": "<class 'int'>", "text": "?"}),
    ],
)
def test_whatever_comes_beside_the_score_is_flat_and_plain(guard, extra, kept):
    with guard("run") as running:
        assert asyncio.run(running.score(solution_str=f"{{'score': 1, {extra}}}")) == {"score": 1} | kept


@pytest.mark.parametrize("result", [0.5, {"score": 0.5}, {"score": 0.5, "length": None}])
def test_every_row_has_the_metric_that_groups_are_filtered_by(result):
    filled = with_metric(result, "length")
    assert (filled["score"], math.isnan(filled["length"])) == (0.5, True)
    assert with_metric(result, "reward") == result


def test_one_that_has_it_is_left_alone():
    assert (with_metric(0.5, "acc"), with_metric({"score": 1, "n": 2}, "n")) == (0.5, {"score": 1, "n": 2})


@pytest.mark.parametrize("error", ["SystemExit", "KeyboardInterrupt", "asyncio.CancelledError"])
def test_nothing_that_a_coroutine_raises_reaches_the_loop(guard, error):
    with guard("throw") as running:
        assert error.rpartition(".")[2] in asyncio.run(running.score(solution_str=error))[ERROR_KEY]


def test_what_a_reward_started_ends_with_it(guard, tmp_path):
    with guard("spawn") as running:
        assert "took more than" in asyncio.run(running.score(solution_str=str(tmp_path / "id")))[ERROR_KEY]
    with suppress(psutil.NoSuchProcess):
        child, deadline = psutil.Process(int((tmp_path / "id").read_text())), time.monotonic() + 10
        while is_alive(child):
            assert time.monotonic() < deadline


def test_a_coroutine_has_the_same_time_limit(guard):
    with guard("wait") as running:
        assert asyncio.run(running.score(solution_str="0")) == 1
        assert "took more than 1 s" in asyncio.run(running.score(solution_str="99"))[ERROR_KEY]
