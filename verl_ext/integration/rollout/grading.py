"""Give a reward what only the rollout knows of a response, and run verl's graders behind the guard."""

import asyncio
from functools import cache
from threading import Semaphore
from typing import Any

from verl.utils.reward_score import default_compute_score

from verl_ext.integration.orders import TOOL_CALLS
from verl_ext.rewards.shaping import LENGTH_KEY
from verl_ext.rewards.thinking import ANSWER, read_response

_semaphore = cache(Semaphore)


async def with_answer(worker: Any, output: Any, row: dict[str, Any]) -> dict[str, Any]:
    """Add the response's parts and length to the row's `extra_info`, which reward managers pass on."""
    has_tools = TOOL_CALLS in output.extra_fields or 0 in output.response_mask
    texts = await asyncio.to_thread(
        read_response,
        worker.tokenizer,
        output.prompt_ids,
        output.response_ids,
        output.response_mask,
        has_tools,
    )
    # An evaluation takes its votes from here.
    output.extra_fields[ANSWER] = texts[ANSWER]
    share = len(output.response_ids) / worker.config.actor_rollout_ref.rollout.response_length
    return row | {"extra_info": {**(row.get("extra_info") or {}), **texts, LENGTH_KEY: share}}


def verls_grader(sandbox_calls: int = 1, **arguments: Any) -> Any:
    """Grade by the row's `data_source`, with at most `sandbox_calls` requests to a sandbox at once."""
    return default_compute_score(concurrent_semaphore=_semaphore(sandbox_calls), **arguments)
