"""verl's `tool_agent` under the launchers: seeded, and proof against a tool that fails or hangs."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.function_tool import FunctionTool
from verl.tools.schemas import ToolResponse

from verl_ext.common.wording import one_line
from verl_ext.configs.settings import read_settings
from verl_ext.integration.orders import TOOL_CALLS, TOOL_ERRORS
from verl_ext.integration.rollout.agent_loop import repeatable
from verl_ext.rewards.thinking import without_drafts

_ERROR = "Error executing tool '"
# verl tells the model of a failed call in a text that begins so, and tells nobody else.
_FAILURES = (_ERROR, "Unknown function '", "Invalid JSON in arguments for '")


@register("tool_agent")
def tool_agent(**arguments: Any) -> ToolAgentLoop:
    """Rows name their loop, so ours must answer to verl's name. verl's own scripts keep verl's."""
    launched = "run_dir" in arguments["trainer_config"].config.get("verl_ext", {})
    return (GuardedToolLoop if launched else ToolAgentLoop)(**arguments)


class GuardedToolLoop(ToolAgentLoop):
    """verl makes one for each trajectory."""

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)
        self.tools: dict[str, Any] = {name: _in_own_threads(tool) for name, tool in self.tools.items()}
        self._calls = 0
        self._errors: list[str] = []
        self._prompt: list[int] = []
        # The parser for gpt-oss skips the thinking by itself.
        if self.tool_parser_name != "gpt-oss":
            parse = self.tool_parser.extract_tool_calls
            self.tool_parser.extract_tool_calls = lambda turn, tools: parse(
                without_drafts(self.tokenizer, self._prompt, turn), tools
            )

    async def run(self, sampling_params: dict[str, Any], priority: int = 0, **kwargs: Any) -> Any:
        added = repeatable(self.config, kwargs)
        try:
            output = await super().run(sampling_params | added, priority, **kwargs)
        finally:
            if submission := added.get("submission"):
                await self._leave(submission)
        output.extra_fields |= {TOOL_CALLS: self._calls, TOOL_ERRORS: self._errors}
        return output

    async def _handle_generating_state(
        self, agent_data: Any, sampling_params: dict[str, Any], ignore_termination: bool = False
    ) -> Any:
        self._prompt = agent_data.prompt_ids
        turn = dict(sampling_params)
        if "seed" in turn:
            turn["seed"] += agent_data.assistant_turns
        if self.rollout_config.name == "cpu":
            left = self.response_length - len(agent_data.response_mask)
            turn |= {"max_tokens": left, "may_return": True}
        return await super()._handle_generating_state(agent_data, turn, ignore_termination)

    async def _call_tool(self, tool_call: Any, tools_kwargs: dict[str, Any], agent_data: Any) -> Any:
        call_as_verl, seconds = super()._call_tool, read_settings(self.config).tool_timeout_seconds

        def failure(cause: str) -> tuple[ToolResponse, float, dict[str, Any]]:
            return ToolResponse(text=f"{_ERROR}{tool_call.name}': {cause}"), 0.0, {}

        async def call() -> Any:
            try:
                return await call_as_verl(tool_call, tools_kwargs, agent_data)
            except BaseException as error:
                # What verl lets through would end the trajectory's whole group, or the worker.
                return failure(one_line(repr(error)))

        # Not wait_for, which waits for a tool that ignores being cancelled.
        await asyncio.wait([task := asyncio.ensure_future(call())], timeout=seconds)
        result = failure(f"no answer within {seconds:g} s") if task.cancel() else task.result()
        self._calls += 1
        if (result[0].text or "").startswith(_FAILURES):
            self._errors.append(one_line(result[0].text))
        return result

    async def _leave(self, submission: str) -> None:
        """The CPU engine holds a turn's batch for each trajectory that has not ended."""
        server_id, server = await self.server_manager._acquire_server(request_id := uuid4().hex)
        try:
            await server.leave.remote(submission)
        finally:
            self.server_manager._release_server(server_id, request_id=request_id)


def _in_own_threads(tool: Any) -> Any:
    """verl's pool of threads also tokenizes, and a few calls that hang would take all of it."""
    if not isinstance(tool, FunctionTool) or tool.is_async:
        return tool
    return replace(tool, fn=partial(_call_in_a_thread, tool.fn), is_async=True)


async def _call_in_a_thread(function: Callable[..., object], /, **arguments: object) -> object:
    result: Future[object] = Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(**arguments))
        except BaseException as error:
            # asyncio cannot hand on all errors as they are: StopIteration, for one.
            result.set_exception(RuntimeError(f"{type(error).__name__}: {error}"))

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(result)
