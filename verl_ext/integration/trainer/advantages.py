"""Give an estimator what verl's trainer has in its queue and does not hand over, and weight the groups."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import ray
import torch
import transfer_queue as tq
from omegaconf import DictConfig
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.workers.utils.padding import response_from_nested

from verl_ext.algorithms.prompt_selection import Draw, for_token_mean, rescaled, rewhitened
from verl_ext.integration.batch import GRADIENT_WEIGHT, group_of, split_key, trajectory_of
from verl_ext.integration.config.facts import filtered_by, selected_objective
from verl_ext.integration.loss.estimator import estimate
from verl_ext.integration.loss.selection import NEED_SUMS, estimator_named
from verl_ext.integration.trainer import queue
from verl_ext.packing.layout import jagged
from verl_ext.rewards.result import OUTAGE_KEY


def add_advantages(
    stock: Callable[..., DataProto],
    data: DataProto,
    batch_keys: list[str],
    adv_estimator: str,
    **options: object,
) -> DataProto:
    results = _reward_results(data, batch_keys)
    estimator = estimator_named(adv_estimator)
    if estimator is None:
        if adv_estimator in NEED_SUMS and "sum_pi_squared" not in data.batch:
            data.batch["sum_pi_squared"] = _stored_sums(batch_keys)
        if not any(result.get(OUTAGE_KEY) for result in results):
            return stock(data, batch_keys, adv_estimator, **options)
        # verl's estimators count masked sequences too, so they get only the others.
        zeros = torch.zeros_like(data.batch["token_level_rewards"])
        data.batch["advantages"] = zeros
        data.batch["returns"] = data.batch.get("values", zeros).to(zeros, copy=True)
        if kept := _comparable(batch_keys, results):
            keys = [batch_keys[place] for place in kept]
            scored = stock(data.select_idxs(kept), keys, adv_estimator, **options)
            for name in ("advantages", "returns"):
                data.batch[name][kept] = scored.batch[name].to(zeros)
        return data
    data.batch["advantages"], data.batch["returns"] = estimate(
        estimator,
        data.batch["token_level_rewards"],
        data.batch["response_mask"],
        data.non_tensor_batch["uid"],
        options.get("config"),
        batch_keys,
        results,
    )
    return data


def store_weights(batch: KVBatchMeta, draws: Mapping[str, Draw], config: DictConfig) -> None:
    # The batch is in the order in which responses ended, and a sum in that order would round differently.
    keys = sorted(batch.keys)
    stored = queue.read(batch, ["advantages", "response_mask", "rm_scores"], keys)
    queue.write(batch, weighted_columns(stored, draws, config), keys)


def weighted_columns(
    stored: Mapping[str, Mapping[str, Tensor]], draws: Mapping[str, Draw], config: DictConfig
) -> dict[str, Tensor]:
    """Return the weight of each sequence's gradient, and new advantages if they depend on the whole batch.

    Wherever the estimator or the loss divides by a figure of the batch, its weighted estimate takes over.
    """
    algorithm, objective = config.algorithm, selected_objective(config)
    masks = [fields["response_mask"] for fields in stored.values()]
    tokens = torch.stack([mask.sum() for mask in masks]).float()
    weights = torch.tensor([draws[uid].weight if uid in draws else 1.0 for uid in map(group_of, stored)])
    if filtered_by(config):
        # The filter leaves a mean over the groups that have signal, and not over all that were drawn.
        weights /= weights[tokens > 0].mean()
    aggregation = (objective and objective.aggregation) or config.actor_rollout_ref.actor.loss_agg_mode
    columns = {GRADIENT_WEIGHT: for_token_mean(weights, tokens) if aggregation == "token-mean" else weights}

    # Each of the estimators below gives all of a sequence's tokens the same advantage.
    advantages = torch.stack([x["advantages"][x["response_mask"].argmax()] for x in stored.values()])
    name = algorithm.adv_estimator
    by_tokens = name == "gdpo" and algorithm.get("gdpo_whiten") != "trajectories"
    if by_tokens or name == "reinforce_plus_plus_baseline":
        advantages = rewhitened(advantages, weights, tokens)
    elif name == "gdpo" or algorithm.get("batch_std"):
        first_turns = torch.tensor([split_key(key)[2] == 0 for key in stored])
        advantages = rescaled(advantages, weights, advantages.square() * first_turns, power=0.5)
    elif name == "gpg":
        is_rewarded = torch.stack([fields["rm_scores"].sum() != 0 for fields in stored.values()])
        advantages = rescaled(advantages, weights, is_rewarded, power=1)
    else:
        return columns
    return columns | {"advantages": jagged([x * mask for x, mask in zip(advantages, masks, strict=True)])}


def _comparable(keys: list[str], results: Sequence[Mapping[str, object]]) -> list[int]:
    """Return the places of the scored sequences, but not where an outage left a group one trajectory."""
    lost = {key for key, result in zip(keys, results, strict=True) if result.get(OUTAGE_KEY)}
    left = Counter({trajectory_of(key): group_of(key) for key in keys if key not in lost}.values())
    alone = {group for group in map(group_of, lost) if left[group] < 2}
    return [place for place, key in enumerate(keys) if key not in lost and group_of(key) not in alone]


def _reward_results(data: DataProto, keys: list[str]) -> Sequence[Mapping[str, object]]:
    extras = data.non_tensor_batch.get("extra_fields")
    if extras is None:
        if not ray.is_initialized():
            # A direct call has no queue, and looking for one would start Ray.
            return ()
        extras = tq.kv_batch_get(keys, "train", ["extra_fields"])["extra_fields"]
    return [extra.get("reward_extra_info") or {} for extra in extras]


def _stored_sums(keys: list[str]) -> Tensor:
    stored = tq.kv_batch_get(keys, "train", ["sum_pi_squared", "response_mask"])
    sums = response_from_nested(stored["sum_pi_squared"], stored["response_mask"])
    return pad_sequence(list(sums.float().unbind()), batch_first=True)
