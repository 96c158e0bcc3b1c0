"""Limit the calls to a reward function, try again those that fail, and mark those that keep failing."""

import asyncio
import inspect
import json
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache
from typing import Any, TypedDict

from verl_ext.common.user_code import load_function
from verl_ext.rewards.graders import QUICK
from verl_ext.rewards.parts import Part, combined
from verl_ext.rewards.process import RewardHung, RewardProcess, describe_error
from verl_ext.rewards.result import CALL_KEY, ERROR_KEY, OUTAGE_KEY, RewardFailed, checked, with_metric
from verl_ext.rewards.shaping import format_reward, length_reward
from verl_ext.rewards.thinking import ANSWER, WHOLE_RESPONSE

# After this many hangs with no answer between them, only one call in this many gets the whole time.
# Or a function that has begun to hang on every row would hold a step for hours.
_HANGS_TO_LOSE_PATIENCE = 8
# A response is at fault once this many of its retries have failed while the reward was working.
_FAILURES_TO_BLAME = 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 30
_ROW_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Arguments = dict[str, Any]


class GuardSettings(TypedDict):
    function: str
    timeout_seconds: float
    processes: int
    calls_at_once: int
    retries: int


class Guard:
    def __init__(
        self, function: str, timeout_seconds: float, processes: int, calls_at_once: int = 1, retries: int = 0
    ) -> None:
        self._function: Any = load_function(function)
        self._name, self._seconds, self._retries = function, timeout_seconds, retries
        self._wants_whole = WHOLE_RESPONSE in inspect.signature(self._function).parameters
        self._is_async = inspect.iscoroutinefunction(self._function)
        self._places = asyncio.Semaphore(calls_at_once if self._is_async else processes)
        # A process starts only when the others are busy.
        self._idle: list[RewardProcess] = []
        self._threads = ThreadPoolExecutor(processes)
        self._hangs = 0
        # When the clock of each running async call started, in the order of the calls.
        self._clocks: dict[asyncio.Future[Any], float] = {}
        # The control is a call that has succeeded. Repeating it shows whether the reward still works.
        self._control: Arguments | None = None
        self._control_call: asyncio.Future[Any] | None = None
        self._successes, self._mean_seconds = 0, 0.0

    async def score(self, **arguments: Any) -> Any:
        """Return the reward's result, or a marked one if it keeps failing.

        The response is at fault if the reward grades the control in between. Otherwise there is an outage.
        """
        if self._wants_whole:
            extra = arguments.get("extra_info") or {}
            arguments[WHOLE_RESPONSE] = extra.get(WHOLE_RESPONSE, arguments["solution_str"])
        hangs = failures_while_working = 0
        for retry in range(self._retries + 1):
            if retry:
                pause = min(_FIRST_PAUSE_SECONDS * 2 ** (retry - 1), _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause * random.uniform(0.75, 1.25))
            working = retry > 0 and await self._works()
            result = await self._call(arguments)
            if not isinstance(result, RewardFailed):
                return result
            failures_while_working += working
            hangs += isinstance(result, RewardHung)
            # Each time-out holds up the step, so the second one decides.
            at_fault = failures_while_working >= min(_FAILURES_TO_BLAME, self._retries) or (
                hangs == 2 and working
            )
            if at_fault or hangs == 2:
                break
        # Group filtering would silently drop a group whose failures all had one `acc`.
        failure = {"score": 0.0, "acc": math.nan, ERROR_KEY: describe_error(result)}
        return failure if at_fault else failure | {OUTAGE_KEY: True}

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for process in self._idle:
            process.close()

    async def _works(self) -> bool:
        """Repeat the control. Responses that ask at the same time share one call."""
        if self._control is None:
            return False
        if self._control_call is None or self._control_call.done():
            self._control_call = asyncio.ensure_future(self._call(self._control))
        return not isinstance(await asyncio.shield(self._control_call), RewardFailed)

    async def _call(self, arguments: Arguments) -> Any:
        """Call the function once a place is free, and return its result or a `RewardFailed`."""
        async with self._places:
            patient = self._hangs < _HANGS_TO_LOSE_PATIENCE or self._hangs % _HANGS_TO_LOSE_PATIENCE == 0
            self._hangs += self._hangs >= _HANGS_TO_LOSE_PATIENCE
            seconds, start = self._seconds if patient else self._seconds / 10, time.monotonic()
            try:
                if self._function in (*QUICK, format_reward, length_reward):
                    result = self._function(**arguments)
                elif self._is_async:
                    result = await self._call_in_loop(arguments, seconds)
                else:
                    result = await asyncio.wrap_future(
                        self._threads.submit(self._call_apart, arguments, seconds)
                    )
            except RewardHung as hung:
                self._hangs += self._hangs < _HANGS_TO_LOSE_PATIENCE
                return hung
            except (Exception, SystemExit) as error:
                return RewardFailed(describe_error(error))
        took = time.monotonic() - start
        # A quick call may have returned without asking the judge, so the control is one of the slower ones.
        if took >= self._mean_seconds:
            self._control = arguments
        self._hangs, self._successes = 0, self._successes + 1
        self._mean_seconds += (took - self._mean_seconds) / self._successes
        return result

    async def _call_in_loop(self, arguments: Arguments, seconds: float) -> Any:
        # The function may change what it is given, and the call may be repeated.
        arguments = arguments | {
            name: deepcopy(arguments[name]) for name in _ROW_ARGUMENTS if name in arguments
        }

        async def call() -> Any:
            try:
                return checked(await self._function(**arguments))
            except BaseException as error:
                # SystemExit would end the loop, and CancelledError the row's whole group.
                return RewardFailed(describe_error(error))

        task = asyncio.ensure_future(call())
        self._clocks[task] = time.monotonic()
        # Not wait_for, which waits for a function that ignores being cancelled.
        while not task.done() and time.monotonic() < self._clocks[task] + seconds:
            await asyncio.wait([task], timeout=self._clocks[task] + seconds - time.monotonic())
        later = list(self._clocks)[list(self._clocks).index(task) + 1 :]
        del self._clocks[task]
        result = RewardHung(seconds) if task.cancel() else task.result()
        if isinstance(result, RewardFailed):
            raise result
        # Later calls may have been waiting behind this one in the server's queue.
        self._clocks |= dict.fromkeys(later, time.monotonic())
        return result

    def _call_apart(self, arguments: Arguments, seconds: float) -> Any:
        try:
            process = self._idle.pop()
        except IndexError:
            process = RewardProcess(self._name)
        try:
            return process.call(arguments, seconds)
        finally:
            if process.alive:
                self._idle.append(process)


async def score_parts(
    guard_of: Callable[..., Guard],
    settings: GuardSettings,
    verl_ext_parts: Sequence[Part] = (),
    **arguments: Any,
) -> Any:
    """Grade the response's answer, with each part behind a guard of its own. If one part fails, all do."""
    arguments["solution_str"] = (arguments.get("extra_info") or {}).get(ANSWER, arguments["solution_str"])
    functions = [part["function"] for part in verl_ext_parts] or [None]
    guards = [guard_of(**{**settings, "function": name or settings["function"]}) for name in functions]
    results = await asyncio.gather(*(guard.score(**arguments) for guard in guards))
    failed = [
        place for place, result in enumerate(results) if isinstance(result, dict) and ERROR_KEY in result
    ]
    if not failed:
        return combined(verl_ext_parts, results) if verl_ext_parts else results[0]
    # One part's outage does not excuse a response that breaks another part.
    place = min(failed, key=lambda place: OUTAGE_KEY in results[place])
    prefix = f"{verl_ext_parts[place]['name']}: " if verl_ext_parts else ""
    # The other arguments are settings, which may be secret.
    row = {name: arguments.get(name) for name in _ROW_ARGUMENTS}
    call = json.dumps(row, skipkeys=True, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return results[place] | {ERROR_KEY: prefix + results[place][ERROR_KEY], CALL_KEY: call}


_guard = cache(Guard)


async def guarded_reward(
    verl_ext_guard: GuardSettings, verl_ext_filtered_by: str = "reward", **arguments: Any
) -> Any:
    """What verl calls."""
    return with_metric(await score_parts(_guard, verl_ext_guard, **arguments), verl_ext_filtered_by)
