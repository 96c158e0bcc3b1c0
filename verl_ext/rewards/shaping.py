"""The built-in rewards that need no answer, to go beside one that does."""

import re
from collections.abc import Mapping

from verl_ext.rewards.answers import marked_answers
from verl_ext.rewards.thinking import after_thinking

PATH = f"pkg://{__name__}"
NAMES = ("format", "length")
# In `extra_info`: the response's tokens over the most that it may have.
LENGTH_KEY = "response_length_share"


def format_reward(solution_str: str, **_: object) -> float:
    """1 for a response that marks an answer after its thinking, in one pair of tags or with none."""
    text = after_thinking(solution_str)
    if tags := re.findall("</?answer>", text):
        return float(tags == ["<answer>", "</answer>"] and not re.search(r"<answer>\s*</", text))
    return float(any(answer.strip() for _marker, answer in marked_answers(text)))


def length_reward(extra_info: Mapping[str, float], **_: object) -> float:
    """From 0 for no token to −1 at the limit."""
    return -extra_info[LENGTH_KEY]
