"""The built-in rewards, one to a file. `REWARD=NAME` selects the one that is `NAME_reward` here."""

from collections.abc import Callable

from verl_ext.common.user_code import load_package

Grader = Callable[..., dict[str, float]]

PATH = f"pkg://{__name__}"
GRADERS: dict[str, Grader] = {}
QUICK: list[Grader] = []


def grader(name: str, quick: bool = False) -> Callable[[Grader], Grader]:
    """Register a function with verl's signature. A `quick` one cannot hang, and so needs no process."""

    def register(function: Grader) -> Grader:
        GRADERS[name] = globals()[f"{name}_reward"] = function
        QUICK.extend([function] * quick)
        return function

    return register


def grade(correct: bool, found: bool) -> dict[str, float]:
    """`answer_found` tells a wrong answer from none."""
    return {"score": float(correct), "acc": float(correct), "answer_found": float(found)}


load_package(__name__)
