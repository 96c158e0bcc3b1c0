"""verl's Megatron engine, which skips an update that is not finite as its FSDP engine does."""

import math
from typing import Any

import torch.distributed as dist
from tensordict import TensorDict
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.megatron.transformer_impl import MegatronEngineWithLMHead

from verl_ext.integration.engine.skips import Loss, Skips


@EngineRegistry.register("language_model", "megatron", device="cuda", vendor="verl_ext")
class Engine(MegatronEngineWithLMHead):
    def initialize(self) -> None:
        super().initialize()
        self._skips = Skips(dist.get_rank(), lambda rows: self.model_config.tokenizer.batch_decode(rows))

    def train_batch(self, data: TensorDict, loss_function: Loss) -> Any:
        scaling = bool(self.optimizer.get_loss_scale() > 1)
        return self._skips.watch(super().train_batch, data, loss_function, scaling)

    def optimizer_step(self) -> float:
        norm = math.inf if self.optimizer.prepare_grads() else float(self.optimizer.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        # Megatron's step would prepare them again, and in float16 divide them by the scale a second time.
        self.optimizer.prepare_grads = lambda: False
        try:
            return super().optimizer_step()
        finally:
            del self.optimizer.prepare_grads
