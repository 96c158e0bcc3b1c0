"""The marked answer, or the whole response, equals the truth but for case, spacing and a full stop."""

import re
import unicodedata

from verl_ext.rewards.answers import first_sentence, marked_answers
from verl_ext.rewards.graders import grade, grader

_DECORATION = " \t\n*`\"'“”‘’.!"


@grader("exact", quick=True)
def exact_reward(solution_str: str, ground_truth: object, **_: object) -> dict[str, float]:
    marked = [answer for _, answer in marked_answers(solution_str)]
    answers = list(map(_bare, (solution_str, *marked[:1], *map(first_sentence, marked[:1]))))
    return grade(_bare(str(ground_truth)) in filter(None, answers), any(answers))


def _bare(text: str) -> str:
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    words = re.sub(r"^\\text\{(.*)\}$", r"\1", words)
    # A point in front belongs to the answer, as in .5
    return words.rstrip(_DECORATION).lstrip(_DECORATION.replace(".", "")) or words
