"""For data with answers of several kinds: each row gets the grader of its set, or of its own answer."""

from collections.abc import Mapping

from verl_ext.data.answers import final_answer
from verl_ext.data.choices import TEXTS_KEY
from verl_ext.data.written import GRADER_KEY
from verl_ext.rewards.choosing import grader_of
from verl_ext.rewards.graders import GRADERS, grader


@grader("mixed")
def mixed_reward(
    solution_str: str, ground_truth: object, extra_info: Mapping[str, object] | None = None, **_: object
) -> dict[str, float]:
    extra = extra_info or {}
    name = extra.get(GRADER_KEY, "mixed")
    if name == "mixed":
        name = grader_of(final_answer(str(ground_truth))[0], bool(extra.get(TEXTS_KEY)))
    return GRADERS[str(name)](solution_str, ground_truth, extra_info=extra)
