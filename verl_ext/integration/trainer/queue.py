"""A batch's rows in verl's TransferQueue, as types of ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.utils import tensordict_utils as tu

from verl_ext.integration.orders import COLUMNS, NOTES, ROW_KEY, TOOL_CALLS, TOOL_ERRORS, OldPolicy, Orders
from verl_ext.integration.trainer.rewards import Failure, ScoredRow
from verl_ext.packing.layout import jagged
from verl_ext.rewards.result import ERROR_KEY
from verl_ext.rewards.thinking import ANSWER


def scored_rows(batch: KVBatchMeta) -> list[ScoredRow]:
    """In the order of their keys."""
    fields = ("uid", "rm_scores", "response_mask", "extra_fields")
    rows = []
    for key, uid, scores, mask, extra in _read(sorted(batch.keys), batch, fields):
        returned = extra.get("reward_extra_info", {})
        tools = extra.get(TOOL_CALLS), extra.get(TOOL_ERRORS, ())
        rows.append(ScoredRow(key, uid, scores, mask, returned.get(ERROR_KEY), returned, *tools))
    return rows


def store_failures(
    batch: KVBatchMeta, rows: Sequence[ScoredRow], decode: Callable[[Tensor], str]
) -> dict[str, Failure]:
    """Write the rows back, and return by key what the user needs in order to repair each."""
    keys = [row.key for row in rows]
    masks, scores = jagged([row.mask for row in rows]), jagged([row.scores for row in rows])
    changed = {"response_mask": masks, "rm_scores": scores}
    tq.kv_batch_put(keys, batch.partition_id, fields=tu.get_tensordict(changed))
    details = _read(keys, batch, ("responses", "raw_prompt", "reward_model", "extra_info"))
    return {
        key: {
            "row": extra.get("origin") or f"index {extra.get('index')}",
            "error": row.error,
            "outage": row.in_outage,
            "prompt": list(prompt),
            "response": decode(response),
            "ground_truth": reward.get("ground_truth"),
        }
        for row, (key, response, prompt, reward, extra) in zip(rows, details, strict=True)
    }


def store_placeholders(batch: KVBatchMeta, sources: Mapping[str, OldPolicy], entropy: bool) -> None:
    """verl expects old log-probabilities in every row, and a formula may expect their `entropy`."""
    mask = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["response_mask"])["response_mask"]
    marks = Orders.for_rows([sources[key] for key in batch.keys])
    zeros = dict.fromkeys(
        ["old_log_probs", *["entropy"] * entropy], torch.zeros_like(mask, dtype=torch.float32)
    )
    fields = {ROW_KEY: batch.keys, **zeros, **marks}
    tq.kv_batch_put(batch.keys, batch.partition_id, fields=tu.get_tensordict(fields))


def store_keys(batch: KVBatchMeta) -> None:
    """So that a rank knows its rows."""
    tq.kv_batch_put(batch.keys, batch.partition_id, fields=tu.get_tensordict({ROW_KEY: batch.keys}))


def copy_column(batch: KVBatchMeta, source: str, target: str) -> None:
    column = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=[source])[source]
    tq.kv_batch_put(batch.keys, batch.partition_id, fields=tu.get_tensordict({target: column}))


def truncated(batch: KVBatchMeta, is_truncated: Callable[[int, Tensor], bool]) -> list[bool]:
    """`is_truncated` takes a row's length with its prompt, and its response."""
    rows = zip(batch.tags, _read(batch.keys, batch, ["responses"]), strict=True)
    return [is_truncated(tag["seq_len"], response) for tag, (_, response) in rows]


def store_truncation(batch: KVBatchMeta, is_truncated: Callable[[int, Tensor], bool]) -> None:
    flags = torch.tensor(truncated(batch, is_truncated))
    tq.kv_batch_put(batch.keys, batch.partition_id, fields=tu.get_tensordict({COLUMNS["truncated"]: flags}))


def endings(
    batch: KVBatchMeta, is_truncated: Callable[[int, Tensor], bool]
) -> dict[str, tuple[int, bool, str | None]]:
    """By key: a response's tokens, whether it was cut off, and its answer."""
    rows = zip(batch.tags, _read(batch.keys, batch, ["responses", "extra_fields"]), strict=True)
    return {
        key: (len(response), is_truncated(tag["seq_len"], response), extra.get(ANSWER))
        for tag, (key, response, extra) in rows
    }


def trained(batch: KVBatchMeta) -> set[str]:
    """The keys of the rows that have an advantage."""
    return {key for key, advantages in _read(batch.keys, batch, ["advantages"]) if advantages.any()}


def rows_of(keys: list[str], batch: KVBatchMeta, fields: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By key, each of these fields that all of the rows have."""
    if not keys:
        return {}
    data = tq.kv_batch_get(keys, batch.partition_id, select_fields=list(fields))
    return _by_key(keys, data)


def take_notes(with_fields: bool) -> dict[str, dict[str, Any]]:
    """What the ranks have left, by key."""
    tags = tq.kv_list(NOTES).get(NOTES, {})
    if not (keys := list(tags)):
        return {}
    fields = _by_key(keys, tq.kv_batch_get(keys, NOTES)) if with_fields else {}
    tq.kv_clear(keys, NOTES)
    return {key: tag | fields.get(key, {}) for key, tag in tags.items()}


def old_policy_of(keys: list[str], batch: KVBatchMeta, with_sampler: bool = True) -> DataProto:
    fields = ["responses", "response_mask", "old_log_probs", "entropy", *["rollout_log_probs"] * with_sampler]
    return DataProto(batch=tq.kv_batch_get(keys, batch.partition_id, fields).to_padded_tensor())


def _read(keys: list[str], batch: KVBatchMeta, fields: Sequence[str]) -> list[tuple[Any, ...]]:
    data = tq.kv_batch_get(keys, batch.partition_id, select_fields=list(fields))
    return list(zip(keys, *(_cells(data[name]) for name in fields), strict=True))


def _by_key(keys: list[str], data: TensorDict) -> dict[str, dict[str, Any]]:
    columns = {name: _cells(data[name]) for name in set(data.keys())}
    return {key: {name: cells[row] for name, cells in columns.items()} for row, key in enumerate(keys)}


def _cells(column: Any) -> Sequence[Any]:
    return column.unbind() if isinstance(column, Tensor) else list(column)
