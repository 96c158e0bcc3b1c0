"""Check a run's tools before Ray starts."""

from pathlib import Path

from omegaconf import DictConfig
from verl.tools.function_tool import load_function_tools_from_path

from verl_ext.common.overrides import ROLLOUT
from verl_ext.common.wording import one_line
from verl_ext.errors import UsageError


def check_tools(config: DictConfig) -> None:
    """Only functions: a tool that is a class may start Ray, or reach a service, as it is built."""
    file = config.actor_rollout_ref.rollout.multi_turn.get("function_tool_path")
    if not file or not Path(file).is_file():
        return
    key = f"{ROLLOUT}.multi_turn.function_tool_path={file}"
    try:
        tools = load_function_tools_from_path(file)
    except Exception as error:
        raise UsageError(
            f"Cannot load {key}: {type(error).__name__}: {one_line(str(error))} "
            "A tool needs a type for each argument, and a docstring with an Args: block."
        ) from error
    if not tools:
        raise UsageError(f"{key} has no tool. Put verl's @function_tool on a function there.")
