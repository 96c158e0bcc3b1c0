"""The parts of verl's training step that decide which rows each model pass gets."""

from typing import Any

import torch
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from verl_ext.integration import Mixin
from verl_ext.integration.estimator import estimate_group_advantages
from verl_ext.integration.savings import (
    OldPolicy,
    allowed_savings,
    old_policy_sources,
    reads_old_policy,
    rows_to_score,
)
from verl_ext.savings.schedule import deal_windows


class SavingSteps(Mixin):
    """Goes in front of verl's `PPOTrainer`."""

    def _init_tokenizer(self) -> None:
        model = omega_conf_to_dataclass(self.config.actor_rollout_ref.model)
        self.tokenizer, self.processor = model.tokenizer, model.processor
        self._savings, reasons = allowed_savings(self.config, model.hf_config)
        for name, reason in reasons.items():
            print(f"verl_ext: verl_ext.savings.{name} is off: {reason}.")

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> KVBatchMeta:
        """Cut the batch into windows in prompt order, and only then deal each window to the ranks.

        verl deals first, so the rows that share an optimizer step change with the rank count.
        """
        batch = super()._balance_batch(batch, metrics, **kwargs)
        batch.reorder(sorted(range(len(batch)), key=batch.keys.__getitem__))
        settings = self.config.actor_rollout_ref
        window = settings.actor.ppo_mini_batch_size * settings.rollout.n
        self._ranks = max(self.actor_rollout_wg._dispatch_info["actor"]) + 1
        trained = self._rows_to_train(batch)
        sources = old_policy_sources(
            self.config, self._savings, len(batch), window, self.local_trigger_step == 0
        )
        self._sources = dict(zip(batch.keys, sources, strict=True))
        self._to_score = [batch.keys[row] for row in rows_to_score(self._savings, sources, trained)]
        self._scores_all = len(self._to_score) == len(batch)
        metrics["savings/zero_advantage_frac"] = 1 - sum(trained) / len(batch)
        metrics["savings/old_policy_frac"] = 1 - len(self._to_score) / len(batch)

        lengths = [tag["seq_len"] for tag in batch.tags]
        rows_of_rank = deal_windows(lengths, trained, window, self._ranks)
        metrics.update(log_seqlen_unbalance(lengths, rows_of_rank, prefix="global_seqlen"))
        batch.reorder([row for rows in rows_of_rank for row in rows])
        return batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        if self._scores_all:
            return super()._compute_old_log_prob(self._with_savings(batch), metrics)
        mask = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["response_mask"])[
            "response_mask"
        ]
        sources = [self._sources[key].value for key in batch.keys]
        placeholders = tu.get_tensordict(
            {"old_log_probs": torch.zeros_like(mask, dtype=torch.float32), "old_policy": sources}
        )
        tq.kv_batch_put(batch.keys, batch.partition_id, fields=placeholders)
        if self._to_score:
            super()._compute_old_log_prob(self._with_savings(self._filled_up(batch)), metrics)
        elif self.trainer_mode != "sync" and self.local_trigger_step == 0:
            # The later updates of this rollout compute their old policy from this copy.
            self.actor_rollout_wg.save_model_to_cpu(0)
        return KVBatchMeta(
            keys=batch.keys, tags=batch.tags, partition_id=batch.partition_id, extra_info=batch.extra_info
        )

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        return super()._compute_ref_log_prob(self._with_savings(batch), metrics)

    def _compute_advantage(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        batch = super()._compute_advantage(batch, metrics)
        if not self._scores_all:
            # verl worked these out from the placeholders.
            for name in [name for name in metrics if name.startswith("rollout_corr/")]:
                del metrics[name]
        return batch

    def _update_actor(self, batch: KVBatchMeta, metrics: dict[str, Any]) -> KVBatchMeta:
        several_updates = self.parameter_sync_step > 1 or OldPolicy.UNUSED in self._sources.values()
        skipped = self._savings.old_policy_pass and not reads_old_policy(self.config)
        batch.extra_info["without_old_policy"] = skipped and several_updates
        return super()._update_actor(self._with_savings(batch), metrics)

    def _rows_to_train(self, batch: KVBatchMeta) -> list[bool]:
        if not self._savings.zero_advantage_rows:
            return [True] * len(batch)
        data = tq.kv_batch_get(
            batch.keys, batch.partition_id, select_fields=["uid", "rm_scores", "response_mask"]
        )
        rewards, mask = (data[name].to_padded_tensor(0) for name in ("rm_scores", "response_mask"))
        advantages, _ = estimate_group_advantages(rewards, mask, list(data["uid"]), self.config.algorithm)
        return advantages.any(-1).tolist()

    def _filled_up(self, batch: KVBatchMeta) -> KVBatchMeta:
        """The rows to score, and as many others as make whole micro-batches on every rank."""
        rollout = self.config.actor_rollout_ref.rollout
        multiple = self._ranks * (
            1 if rollout.log_prob_use_dynamic_bsz else rollout.log_prob_micro_batch_size_per_gpu
        )
        spare = sorted(set(batch.keys) - set(self._to_score))
        return batch.select_keys(self._to_score + spare[: -len(self._to_score) % multiple])

    def _with_savings(self, batch: KVBatchMeta) -> KVBatchMeta:
        batch.extra_info["savings"] = self._savings
        return batch
