"""Updates whose loss or gradient is not finite: skipped by verl, and here counted and saved."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from verl_ext.errors import UsageError
from verl_ext.integration import Mixin
from verl_ext.runs.folder import RunFolder

_SAVED_FIELDS = ("prompts", "responses", "response_mask", "advantages", "old_log_probs", "rollout_log_probs")


@dataclass(frozen=True)
class _Watch:
    folder: RunFolder
    step: int


class WatchedEngine(Mixin):
    """Goes in front of verl's FSDP engine, and changes nothing for a batch from another trainer."""

    _skipped = _in_a_row = 0

    def train_batch(self, data: TensorDict, loss_function: Callable[..., Any]) -> Any:
        watch = tu.get(data, "nonfinite_watch")
        if watch is None:
            return super().train_batch(data, loss_function)
        outputs = super().train_batch(data, partial(_with_contagious_nan, loss_function))
        # The norm is that of all ranks, so they all skip or none does.
        skipped = not math.isfinite(outputs["metrics"].get("grad_norm", 0))
        # In float16, overflows are how the scaler finds its scale.
        if getattr(self, "scaler", None) is not None and self.scaler.get_scale() > 1:
            skipped = False
        self._skipped, self._in_a_row = self._skipped + skipped, self._in_a_row + 1 if skipped else 0
        if skipped:
            name = f"nonfinite_step_{watch.step}_skip_{self._skipped}_rank_{dist.get_rank()}"
            watch.folder.save_for_inspection(name, self._rows(data))
        outputs["metrics"] |= {"skipped_update_frac": [skipped], "skipped_in_a_row_max": [self._in_a_row]}
        return outputs

    def _rows(self, data: TensorDict) -> list[dict[str, Any]]:
        columns = {
            name: [row.tolist() for row in data[name].unbind()] for name in _SAVED_FIELDS if name in data
        }
        for name in ("prompt", "response"):
            columns[name] = self.model_config.tokenizer.batch_decode(columns[f"{name}s"])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class WatchedUpdates(Mixin):
    """Goes in front of verl's `PPOTrainer`."""

    _folder: RunFolder

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        step = self.global_steps
        batch.extra_info["nonfinite_watch"] = _Watch(self._folder, step)
        batch = super()._update_actor(batch, metrics)
        if in_a_row := int(metrics.get("actor/skipped_in_a_row_max", 0)):
            files = self._folder.inspection / f"nonfinite_step_{step}_*"
            if in_a_row >= self.config.verl_ext.get("max_skipped_updates", math.inf):
                raise UsageError(
                    f"{in_a_row} updates in a row had a loss or gradient that is not finite, the last in "
                    f"step {step}. None reached the weights. Their batches are in {files}. "
                    "Check the objective and the model, or lower the learning rate in a new run."
                )
            self._folder.warn(f"step {step} skipped an update that was not finite. Its batch is in {files}")
        return batch


def _with_contagious_nan(loss_function: Callable[..., Any], **arguments: Any) -> Any:
    """verl looks only at the gradient, which can be finite where the loss is not."""
    loss, metrics = loss_function(**arguments)
    return loss * torch.where(loss.isfinite(), 1.0, math.nan), metrics
