"""verl's single-turn rollout, with a seed for every sample so that a run can be repeated."""

import hashlib
import json
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


@register("seeded_single_turn")
class SeededAgentLoop(SingleTurnAgentLoop):
    """Seeds slow vLLM's sampler, so it gets them only for a study's first rollout. SGLang gets none."""

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> Any:
        engine = self.rollout_config.name
        matched = OmegaConf.select(self.config, "verl_ext.study") and kwargs["global_steps"] <= 1
        if engine == "cpu" or (engine == "vllm" and matched):
            identity = [
                self.rollout_config.seed,
                *(kwargs[key] for key in ("global_steps", "index", "session_id")),
            ]
            digest = hashlib.sha256(
                json.dumps([identity, kwargs["raw_prompt"]], default=str).encode()
            ).digest()
            sampling_params = sampling_params | {"seed": int.from_bytes(digest[:7], "big")}
        if engine == "cpu":
            sampling_params["submission"] = kwargs.get("submission")
        return await super().run(sampling_params, **kwargs)
