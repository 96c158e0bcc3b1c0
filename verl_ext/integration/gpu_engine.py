"""verl's FSDP engine with our savings, for GPUs."""

from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from verl_ext.integration.engine import SavingEngine
from verl_ext.integration.nonfinite import WatchedEngine


@EngineRegistry.register(
    model_type="language_model", backend=["fsdp", "fsdp2"], device="cuda", vendor="verl_ext"
)
class GpuEngine(WatchedEngine, SavingEngine, FSDPEngineWithLMHead):
    """Chosen with VERL_ENGINE_VENDOR=verl_ext, which the launchers set. Other runs keep verl's own class."""
