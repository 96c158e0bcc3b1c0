"""verl's single-turn rollout, with a seed for every sample so that a run can be repeated."""

import json
import logging
from hashlib import sha256
from typing import Any

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

from verl_ext.configs.settings import read_settings


@register("seeded_single_turn")
class SeededAgentLoop(SingleTurnAgentLoop):
    """Seeds slow vLLM's sampler, so it gets them only for a study's first rollout. SGLang gets none."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        # It has said which builder this model gets, and would say so again for each request.
        logging.getLogger("verl.utils.tokenizer.continuous_token_wiring").setLevel(logging.ERROR)
        engine, step = self.rollout_config.name, kwargs.get("global_steps", 0)
        if engine == "cpu" or (engine == "vllm" and step <= 1 and read_settings(self.config).study):
            identity = [self.rollout_config.seed, step, kwargs["index"], kwargs["session_id"]]
            digest = sha256(json.dumps([identity, kwargs["raw_prompt"]], default=str).encode()).digest()
            sampling_params = sampling_params | {"seed": int.from_bytes(digest[:7], "big")}
        if engine == "cpu":
            sampling_params["submission"] = kwargs.get("submission")
        return await super().run(sampling_params, **kwargs)
