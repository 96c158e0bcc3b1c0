"""Finds the answer for which a response votes in a majority vote."""

import re
from collections.abc import Mapping, Sequence

from verl_ext.data.answers import accepted_answers
from verl_ext.data.choices import TEXTS_KEY
from verl_ext.data.numbers import is_number
from verl_ext.rewards.answers import first_sentence, marked_answers, statement
from verl_ext.rewards.graders.choice import named_letters
from verl_ext.rewards.graders.exact import bare
from verl_ext.rewards.graders.numeric import final_number

_VERLS_NO_ANSWER = "[INVALID]"


def graded_vote(
    answer: str, returned: Mapping[str, object], truth: object, extra_info: Mapping[str, Sequence[str]]
) -> str | None:
    """Return the answer that the reward says it read, or else the one that a built-in grader would read."""
    choices = list(extra_info.get(TEXTS_KEY) or ())
    vote = returned["pred"] if "pred" in returned else vote_of(answer, str(truth), choices)
    return None if vote is None or vote == _VERLS_NO_ANSWER else str(vote)


def vote_of(response: str, truth: str, choices: Sequence[str] = ()) -> str | None:
    """Return the vote, or None to abstain. `truth` only tells which kind of answer is expected.

    Two ways to write one formula count as different answers.
    """
    truth = accepted_answers(truth)[0]
    if choices or re.fullmatch("[A-J]", truth):
        letters = named_letters(response, choices, "A")
        return letters.pop() if len(letters) == 1 else None
    number = final_number(response) if is_number(truth) else None
    if number is not None:
        # Python refuses to print a number of thousands of digits.
        return str(number) if max(map(int.bit_length, number.as_integer_ratio())) < 10_000 else None
    text = statement(response).text
    marker, marked = next(marked_answers(text), ("", text))
    return bare(first_sentence(marked) if marker == "words" else marked).replace(" ", "") or None
