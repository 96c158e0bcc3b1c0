"""verl's single-turn rollout, with a seed for every sample so that a run can be repeated."""

import hashlib
import json
from typing import Any

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


@register("seeded_single_turn")
class SeededAgentLoop(SingleTurnAgentLoop):
    """Only the CPU engine is given the extra parameters. vLLM and SGLang get verl's requests unchanged."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        if self.rollout_config.name == "cpu":
            identity = [
                self.rollout_config.seed,
                *(kwargs[key] for key in ("global_steps", "index", "session_id")),
            ]
            digest = hashlib.sha256(
                json.dumps([identity, kwargs["raw_prompt"]], default=str).encode()
            ).digest()
            extra = {"seed": int.from_bytes(digest[:7], "big"), "submission": kwargs.get("submission")}
            sampling_params = sampling_params | extra
        return await super().run(sampling_params, **kwargs)
