"""Turn an actor's checkpoint into a `transformers` folder, with verl's merger."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verl.model_merger.base_model_merger import ModelMergerConfig
from verl.model_merger.fsdp_model_merger import FSDPModelMerger


def merge_checkpoint(checkpoint: Path, target: Path, config: Mapping[str, Any]) -> None:
    """`config` is the run's. The merger writes bfloat16."""
    target.mkdir(parents=True)
    merger_config = ModelMergerConfig(
        operation="merge",
        backend="fsdp",
        target_dir=str(target),
        local_dir=str(checkpoint),
        hf_model_config_path=str(checkpoint / "huggingface"),
        trust_remote_code=config["actor_rollout_ref"]["model"]["trust_remote_code"],
    )
    FSDPModelMerger(merger_config).merge_and_save()
