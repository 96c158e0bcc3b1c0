"""Read and write a batch's sequences in verl's TransferQueue."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.utils import tensordict_utils as tu
from verl.workers.utils.padding import response_from_nested

from verl_ext.integration.batch import (
    COLUMNS,
    LOG_KEPT_MASS,
    SEQUENCE_KEY,
    TOOL_CALLS,
    TOOL_ERRORS,
    TRACES,
    OldPolicy,
    UpdateOptions,
)
from verl_ext.integration.trainer.rewards import Failure, ScoredResponse
from verl_ext.integration.trainer.sampling import Truncation
from verl_ext.packing.layout import jagged
from verl_ext.rewards.result import ERROR_KEY

ByKey = dict[str, dict[str, Any]]


def request(
    batch: KVBatchMeta, options: UpdateOptions | None = None, keys: list[str] | None = None
) -> KVBatchMeta:
    """Name these sequences for one pass, with all their columns and nothing that an earlier pass was told."""
    batch = batch if keys is None else batch.select_keys(keys)
    extra_info = options.for_batch() if options else {}
    return KVBatchMeta(batch.keys, batch.tags, batch.partition_id, extra_info=extra_info)


def read(batch: KVBatchMeta, fields: Sequence[str], keys: list[str] | None = None) -> ByKey:
    """Return, for each sequence, those of the fields that all of them have."""
    keys = batch.keys if keys is None else keys
    return (
        _by_key(keys, tq.kv_batch_get(keys, batch.partition_id, select_fields=list(fields))) if keys else {}
    )


def write(batch: KVBatchMeta, columns: Mapping[str, Any], keys: list[str] | None = None) -> None:
    tq.kv_batch_put(keys or batch.keys, batch.partition_id, fields=tu.get_tensordict(dict(columns)))


def scored_responses(batch: KVBatchMeta) -> list[ScoredResponse]:
    """Return the responses in the order of their keys."""
    responses = []
    stored = read(batch, ("uid", "rm_scores", "response_mask", "extra_fields"), sorted(batch.keys))
    for key, fields in stored.items():
        extra = fields["extra_fields"]
        returned = extra.get("reward_extra_info", {})
        response = ScoredResponse(key, fields["uid"], fields["rm_scores"], fields["response_mask"])
        response.error, response.returned = returned.get(ERROR_KEY), returned
        response.tool_calls, response.tool_errors = extra.get(TOOL_CALLS), extra.get(TOOL_ERRORS, ())
        responses.append(response)
    return responses


def store_failures(
    batch: KVBatchMeta, failed: Sequence[ScoredResponse], decode: Callable[[Tensor], str]
) -> dict[str, Failure]:
    """Write the responses' new scores and masks, and return what the user needs in order to repair each."""
    keys = [response.key for response in failed]
    masks, scores = [response.mask for response in failed], [response.scores for response in failed]
    write(batch, {"response_mask": jagged(masks), "rm_scores": jagged(scores)}, keys)
    details = read(batch, ("responses", "raw_prompt", "reward_model", "extra_info"), keys)
    return {
        response.key: {
            "row": fields["extra_info"].get("origin") or f"index {fields['extra_info'].get('index')}",
            "error": response.error,
            "outage": response.in_outage,
            "prompt": list(fields["raw_prompt"]),
            "response": decode(fields["responses"]),
            "ground_truth": fields["reward_model"].get("ground_truth"),
        }
        for response, fields in zip(failed, details.values(), strict=True)
    }


def store_placeholders(batch: KVBatchMeta, sources: Mapping[str, OldPolicy], further: Sequence[str]) -> None:
    """The update gets only those columns of the old-policy pass that every sequence has."""
    zeros = torch.zeros_like(_column(batch, "response_mask"), dtype=torch.float32)
    columns = {SEQUENCE_KEY: batch.keys, **dict.fromkeys(["old_log_probs", *further], zeros)}
    write(batch, columns | UpdateOptions.for_sequences([sources[key] for key in batch.keys]))


@contextmanager
def reference_as_replayed(batch: KVBatchMeta) -> Iterator[None]:
    """Shift the reference by what replay has added to the old policy, so that their difference is kept."""
    stored = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["ref_log_prob", LOG_KEPT_MASS])
    reference = stored["ref_log_prob"]
    log_kept = response_from_nested(stored[LOG_KEPT_MASS], reference)
    shifted = [one - shift for one, shift in zip(reference.unbind(), log_kept.unbind(), strict=True)]
    write(batch, {"ref_log_prob": jagged(shifted)})
    yield
    write(batch, {"ref_log_prob": reference})


def store_keys(batch: KVBatchMeta) -> None:
    write(batch, {SEQUENCE_KEY: batch.keys})


def copy_column(batch: KVBatchMeta, source: str, target: str) -> None:
    write(batch, {target: _column(batch, source)})


def truncated(batch: KVBatchMeta, truncation: Truncation) -> list[bool]:
    responses = _column(batch, "responses").unbind()
    return [truncation(tag["seq_len"], tokens) for tag, tokens in zip(batch.tags, responses, strict=True)]


def store_truncation(batch: KVBatchMeta, truncation: Truncation) -> None:
    write(batch, {COLUMNS["truncated"]: torch.tensor(truncated(batch, truncation))})


def with_advantage(batch: KVBatchMeta) -> set[str]:
    return {key for key, fields in read(batch, ["advantages"]).items() if fields["advantages"].any()}


def take_traces(with_columns: bool) -> ByKey:
    """Return the traces that the ranks have left, and remove them from the queue."""
    tags = tq.kv_list(TRACES).get(TRACES, {})
    if not tags:
        return {}
    keys = list(tags)
    columns = _by_key(keys, tq.kv_batch_get(keys, TRACES)) if with_columns else {}
    tq.kv_clear(keys, TRACES)
    return {key: tag | columns.get(key, {}) for key, tag in tags.items()}


def old_policy(batch: KVBatchMeta, keys: list[str], further: list[str]) -> DataProto:
    fields = ["responses", "response_mask", "old_log_probs", "entropy", *further]
    return DataProto(batch=tq.kv_batch_get(keys, batch.partition_id, fields).to_padded_tensor())


def _column(batch: KVBatchMeta, name: str) -> Tensor:
    return tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=[name])[name]


def _by_key(keys: list[str], data: TensorDict) -> ByKey:
    columns = {name: data[name] for name in set(data.keys())}
    cells = {name: x.unbind() if isinstance(x, Tensor) else list(x) for name, x in columns.items()}
    return {key: {name: values[place] for name, values in cells.items()} for place, key in enumerate(keys)}
