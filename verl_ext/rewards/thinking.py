"""Where a response's thinking ends."""

import re
from collections import deque

# In `extra_info`, after a rollout with tools: the model's last turn, without what the tools wrote before it.
LAST_TURN = "last_turn"
_THINKING = re.compile(r"<(/?)think(?:ing)?>", re.IGNORECASE)


def after_thinking(response: str) -> str:
    """Nothing, if the thinking never ends. Its opening tag may have been the prompt's."""
    for tag in deque(_THINKING.finditer(response), maxlen=1):
        return response[tag.end() :] if tag[1] else ""
    return response
