"""Stands between verl and a reward function, and turns each way of failing into a marked result."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypedDict

from verl_ext.common.user_code import load_function
from verl_ext.rewards.graders import GRADERS, QUICK
from verl_ext.rewards.parts import Part, combined
from verl_ext.rewards.process import RewardHung, RewardProcess, describe_error
from verl_ext.rewards.result import RewardFailed, checked, with_metric
from verl_ext.rewards.shaping import format_reward, length_reward
from verl_ext.rewards.thinking import LAST_TURN

ERROR_KEY = "reward_error"
# After this many hangs with no answer between them, only one call in this many gets the whole time.
# Or a function that has begun to hang on every row would hold a step for hours.
_HANGS_TO_LOSE_PATIENCE = 8


class GuardSettings(TypedDict):
    function: str
    timeout_seconds: float
    processes: int


class Guard:
    def __init__(self, function: str, timeout_seconds: float, processes: int) -> None:
        self._function: Any = load_function(function)
        self._name, self._seconds = function, timeout_seconds
        # A process starts only when the others are busy.
        self._idle: list[RewardProcess] = []
        self._threads = ThreadPoolExecutor(processes)
        self._hangs = 0

    async def score(self, **arguments: Any) -> Any:
        last_turn = (arguments.get("extra_info") or {}).get(LAST_TURN)
        if isinstance(last_turn, str) and self._function in (*GRADERS.values(), format_reward):
            # Or a tool's words would be paid as the model's answer.
            arguments["solution_str"] = last_turn
        try:
            if self._function in (*QUICK, format_reward, length_reward):
                return self._function(**arguments)
            if inspect.iscoroutinefunction(self._function):
                return await self._await(arguments)
            return await asyncio.wrap_future(self._threads.submit(self._call_apart, arguments))
        except (Exception, SystemExit) as error:
            # Group filtering would silently drop a group whose failures all had one `acc`.
            return {"score": 0.0, "acc": math.nan, ERROR_KEY: describe_error(error)}

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for process in self._idle:
            process.close()

    async def _await(self, arguments: dict[str, Any]) -> Any:
        """In verl's own loop, where thousands of calls to a judge can wait side by side."""

        async def call() -> Any:
            try:
                return checked(await self._function(**arguments))
            except BaseException as error:
                # SystemExit would end the loop, and CancelledError the row's whole group.
                return RewardFailed(describe_error(error))

        # Not wait_for, which waits for a function that ignores being cancelled.
        await asyncio.wait([task := asyncio.ensure_future(call())], timeout=self._seconds)
        result = RewardHung(self._seconds) if task.cancel() else task.result()
        if isinstance(result, RewardFailed):
            raise result
        return result

    def _call_apart(self, arguments: dict[str, Any]) -> Any:
        try:
            process = self._idle.pop()
        except IndexError:
            process = RewardProcess(self._name)
        patient = self._hangs < _HANGS_TO_LOSE_PATIENCE or self._hangs % _HANGS_TO_LOSE_PATIENCE == 0
        try:
            result = process.call(arguments, self._seconds if patient else self._seconds / 10)
        except RewardHung:
            self._hangs += 1
            raise
        finally:
            self._idle += [process] * process.alive
        self._hangs = 0
        return result


async def score_parts(
    guard_of: Callable[..., Guard],
    settings: GuardSettings,
    verl_ext_parts: Sequence[Part] = (),
    **arguments: Any,
) -> Any:
    """Each part behind a guard of its own. One failure is the response's."""
    if not verl_ext_parts:
        return await guard_of(**settings).score(**arguments)
    guards = [
        guard_of(**{**settings, "function": part["function"] or settings["function"]})
        for part in verl_ext_parts
    ]
    results = await asyncio.gather(*(guard.score(**arguments) for guard in guards))
    for part, result in zip(verl_ext_parts, results, strict=True):
        if isinstance(result, dict) and ERROR_KEY in result:
            return result | {ERROR_KEY: f"{part['name']}: {result[ERROR_KEY]}"}
    return combined(verl_ext_parts, results)


_guard = cache(Guard)


async def guarded_reward(
    verl_ext_guard: GuardSettings, verl_ext_filtered_by: str = "reward", **arguments: Any
) -> Any:
    """What verl calls."""
    return with_metric(await score_parts(_guard, verl_ext_guard, **arguments), verl_ext_filtered_by)
