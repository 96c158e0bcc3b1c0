"""Symbolic equality, by math-verify."""

import threading

from verl_ext.errors import UsageError
from verl_ext.rewards.graders import grade, grader


@grader("math")
def math_reward(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    try:
        from math_verify import parse, verify
    except ImportError:
        raise UsageError(
            "REWARD=math needs math-verify. In verl_ext's checkout, run pip install '.[math]'."
        ) from None
    # Its time-outs are signals, which only a main thread may set. A launcher's reward runs in one.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    truth = str(ground_truth)
    boxed = truth if "\\boxed" in truth else f"\\boxed{{{truth.strip('$')}}}"
    expected = parse(boxed, parsing_timeout=seconds)
    if not expected:
        raise UsageError(f"The answer {ground_truth!r} cannot be read as mathematics. Write it in LaTeX.")
    answer = parse(solution_str, parsing_timeout=seconds)
    return grade(verify(expected, answer, timeout_seconds=seconds), bool(answer))
