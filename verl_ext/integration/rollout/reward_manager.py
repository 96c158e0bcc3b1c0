"""Any of verl's reward managers, by its name, which also hands on a response's length and its last turn."""

from typing import Any

import numpy as np
from verl.experimental.reward_loop.reward_manager.registry import REWARD_MANAGER

from verl_ext.rewards.shaping import LENGTH_KEY
from verl_ext.rewards.thinking import LAST_TURN


def __getattr__(name: str) -> type:
    if name not in REWARD_MANAGER:
        raise AttributeError(name)

    class Telling(REWARD_MANAGER[name]):
        async def run_single(self, data: Any) -> Any:
            # verl grades a trajectory's last row.
            tokens = data.batch["attention_mask"][-1, -data.batch["responses"].shape[-1] :].sum()
            extras = data.non_tensor_batch.setdefault("extra_info", np.array([{}] * len(data)))
            share = int(tokens) / self.config.actor_rollout_ref.rollout.response_length
            extras[-1] = {**(extras[-1] or {}), LENGTH_KEY: share}
            # Only some of verl's managers pass the agent loop's fields on.
            if LAST_TURN in (fields := data.non_tensor_batch.get("tool_extra_fields", [{}])[-1] or {}):
                extras[-1][LAST_TURN] = fields[LAST_TURN]
            return await super().run_single(data)

    return Telling
