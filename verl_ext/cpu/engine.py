"""verl's FSDP2 engine, registered for the CPU."""

import copy
from typing import Any

from torch import nn
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from verl_ext.integration.engine import SavingEngine
from verl_ext.integration.nonfinite import WatchedEngine


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(WatchedEngine, SavingEngine, FSDPEngineWithLMHead):
    engine_config: Any

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """verl offloads a forward-only model to pinned memory, which needs a GPU."""
        config = self.engine_config
        self.engine_config = copy.copy(config)
        object.__setattr__(self.engine_config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = config

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """Device and host are the same memory."""
