"""Where a response states its answer."""

import re
from collections import deque
from collections.abc import Iterator

_HASHES = re.compile(r"####(?!#)\s*([^\n]*)")
_IN_WORDS = re.compile(r"(?:^[ \t*]*A\**:|(?i:\banswer(?:\s+is\b\**:?|\**:)))[\s*]*([^\n]*)", re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|, | \(| because | since ")


def marked_answers(text: str) -> Iterator[tuple[str, str]]:
    """What follows the last marker of each kind: the later of `####` and a box first, and words last."""
    box = text.rfind("\\boxed{")
    hashes = deque(_HASHES.finditer(text), maxlen=1)
    if hashes and hashes[0].start() > box:
        yield "hashes", hashes[0][1]
    if box >= 0:
        yield "boxed", _up_to_closing_brace(text[box:].removeprefix("\\boxed{"))
    for match in deque(_IN_WORDS.finditer(text), maxlen=1):
        # A response may correct itself within the line.
        yield next(marked_answers(match[1][-200:]), ("words", match[1]))


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return text
