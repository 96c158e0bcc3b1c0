"""Try the reward on a few rows, so that a mistake in it costs seconds and not a cluster's start."""

import asyncio
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_ext.data.columns import Reading
from verl_ext.data.grading import GRADERS
from verl_ext.data.readers import open_sources
from verl_ext.data.reward_guard import ERROR_KEY, Guard
from verl_ext.data.tasks import TASK_PREFIX, task_rows
from verl_ext.errors import UsageError
from verl_ext.launch.user_data import UserData
from verl_ext.launch.variables import BUILT_IN_REWARDS
from verl_ext.wording import one_line

_NO_ANSWER = "I do not know."


def try_reward(config: DictConfig, data: UserData) -> list[str]:
    """Refuse a reward that fails on most of the trials. Returns warnings."""
    from verl_ext.integration.rewards import guard_settings

    settings, function = guard_settings(config), config.reward.custom_reward_function
    # A reward that asks a reward model cannot run before Ray does.
    if settings is None or config.reward.reward_model.enable:
        return []
    if (function.path, function.name) == (BUILT_IN_REWARDS, GRADERS["numeric"]) and not data.files:
        return []
    own: Any = OmegaConf.to_container(function.get("reward_kwargs") or OmegaConf.create(), resolve=True)
    trials = [
        (row, response)
        for row in _first_rows(config, data)
        for response in (f"The answer is {row['reward_model'].get('ground_truth')}.", _NO_ANSWER)
    ]
    failures = []
    needed = config.algorithm.filter_groups.metric if config.algorithm.filter_groups.enable else None
    with closing(Guard(**settings)) as guard, closing(asyncio.new_event_loop()) as loop:
        for row, response in trials:
            extra = row.get("extra_info") or {}
            arguments = {
                "data_source": row.get("data_source"),
                "solution_str": response,
                "ground_truth": row["reward_model"].get("ground_truth"),
                "extra_info": extra | {"num_turns": 2, "rollout_reward_scores": {}},
            }
            result = loop.run_until_complete(guard.score(**arguments | own))
            if isinstance(result, dict) and ERROR_KEY in result:
                place = extra.get("origin") or f"the row of index {extra.get('index')}"
                failures.append(
                    f"on {place}, with the response {one_line(response, 60)!r}: {result[ERROR_KEY]}"
                )
            elif needed and needed not in (result if isinstance(result, dict) else ["acc"]):
                raise UsageError(
                    f"Groups are filtered by {needed}, which the reward does not return. "
                    "Add it, or set algorithm.filter_groups.metric=score."
                )
            if 2 * len(failures) > len(trials):
                raise UsageError(
                    f"The reward {settings['function']} failed {failures[0]}\n"
                    "It is called with data_source, solution_str, ground_truth and extra_info, "
                    "and must return a number."
                )
    return [f"warning: in a trial, the reward failed {failure}" for failure in failures[:1]]


def _first_rows(config: DictConfig, data: UserData) -> list[dict[str, Any]]:
    rows, files = config.verl_ext.reward.trial_rows, config.data.train_files
    name = str(files[0] if OmegaConf.is_list(files) else files)
    if data.files:
        return next(iter(data.files.values())).slice(0, rows).to_pylist()
    # Data that this machine cannot reach is left to the run.
    with suppress(UsageError, OSError):
        if rows and name.startswith(TASK_PREFIX):
            return task_rows(name, **config.data.get("task_options", {}))[:rows]
        records = islice(open_sources(name, Reading())[0].records, rows) if rows else ()
        return [record.values for record in records if isinstance(record.values.get("reward_model"), dict)]
    return []
