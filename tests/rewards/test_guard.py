import asyncio
from contextlib import closing

import pytest

from verl_ext.rewards.guard import ERROR_KEY, Guard

REWARDS = """
import asyncio, os, re, sys

def run(solution_str, **_):
    return eval(solution_str)

async def wait(solution_str, **_):
    await asyncio.sleep(float(solution_str))
    return 1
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


def test_a_coroutine_has_the_same_time_limit(guard):
    with guard("wait") as running:
        assert asyncio.run(running.score(solution_str="0")) == 1
        assert "took more than 1 s" in asyncio.run(running.score(solution_str="99"))[ERROR_KEY]
