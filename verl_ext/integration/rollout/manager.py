"""Tell each rollout request how many were submitted with it."""

from uuid import uuid4

from tensordict import TensorDict
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.utils import tensordict_utils as tu


class CountingAgentLoopManager(AgentLoopManagerTQ):
    """verl sends requests one by one. With their number, the CPU engine always batches them alike."""

    def generate_sequences(self, prompts: TensorDict) -> None:
        rollout = self.rollout_config
        samples = rollout.val_kwargs.n if "validate" in prompts else rollout.n
        tu.assign_non_tensor_data(prompts, "submission", f"{uuid4().hex}:{len(prompts) * samples}")
        super().generate_sequences(prompts)
