"""Updates whose loss or gradient is not finite: skipped by verl, and here counted and saved."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from verl_ext.errors import UsageError
from verl_ext.integration.orders import Orders
from verl_ext.runs.folder import RunFolder

Loss = Callable[..., Any]

IN_A_ROW = "skipped_in_a_row_max"
_SAVED_FIELDS = ("prompts", "responses", "response_mask", "advantages", "old_log_probs", "rollout_log_probs")


class Skips:
    def __init__(self, rank: int, decode: Callable[[list[list[int]]], list[str]]) -> None:
        self._rank, self._decode = rank, decode
        self._total = self._in_a_row = 0

    def watch(self, train: Callable[..., Any], data: TensorDict, loss_function: Loss, scaling: bool) -> Any:
        """One update. While float16 is `scaling`, overflows are how it finds its scale, and do not count."""
        if (orders := Orders.of(data)).run_dir is None:
            return train(data, loss_function)
        outputs = train(data, partial(_with_contagious_nan, loss_function))
        # Of the ranks that share a model, only one reports.
        if "grad_norm" in outputs.get("metrics", {}):
            outputs["metrics"] |= self.note(0 if scaling else outputs["metrics"]["grad_norm"], data, orders)
        return outputs

    def note(self, gradient_norm: float, data: TensorDict, orders: Orders) -> dict[str, list[int]]:
        """Returns the update's metrics. The norm is that of all ranks, so they all skip or none does."""
        skipped = not math.isfinite(gradient_norm)
        self._total, self._in_a_row = self._total + skipped, self._in_a_row + 1 if skipped else 0
        if skipped and orders.run_dir:
            columns = {
                key: [row.tolist() for row in data[key].unbind()] for key in _SAVED_FIELDS if key in data
            }
            columns |= {key: self._decode(columns[f"{key}s"]) for key in ("prompt", "response")}
            rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
            name = f"{_name(orders.step)}_skip_{self._total}_rank_{self._rank}"
            RunFolder(orders.run_dir).save_for_inspection(name, rows)
        return {"skipped_update_frac": [skipped], IN_A_ROW: [self._in_a_row]}


def report_skips(folder: RunFolder, step: int, in_a_row: int, limit: int) -> None:
    """The trainer's part."""
    files = folder.inspection / f"{_name(step)}_*"
    if in_a_row >= limit:
        raise UsageError(
            f"{in_a_row} updates in a row had a loss or gradient that is not finite, the last in "
            f"step {step}. None reached the weights. Their batches are in {files}. "
            "Check the objective and the model, or lower the learning rate in a new run."
        )
    if in_a_row:
        folder.warn(f"step {step} skipped an update that was not finite. Its batch is in {files}")


def _with_contagious_nan(loss_function: Loss, **arguments: Any) -> Any:
    """verl looks only at the gradient, which can be finite where the loss is not."""
    if "student_logits" in arguments:
        # Distillation also calls it on the logits, for other values.
        return loss_function(**arguments)
    loss, metrics = loss_function(**arguments)
    return loss * torch.where(loss.isfinite(), 1.0, torch.nan), metrics


def _name(step: int) -> str:
    return f"nonfinite_step_{step}"
