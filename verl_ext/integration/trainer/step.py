"""verl's trainer with our overrides, in the order in which verl calls them."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainer, PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.seqlen_balancing import log_seqlen_unbalance

from verl_ext.common.user_code import load_module
from verl_ext.configs.settings import read_settings
from verl_ext.integration.config.attention import (
    NO_FLASH_ATTN,
    expecting_flash_attn,
    fall_back_to_sdpa,
    workers_have_flash_attn,
)
from verl_ext.integration.config.complete import fit_to_context, name_key_value_heads
from verl_ext.integration.config.facts import guard_settings, run_folder
from verl_ext.integration.config.savings import allowed_savings
from verl_ext.integration.engine.skips import IN_A_ROW, report_skips
from verl_ext.integration.liveness import check_workers
from verl_ext.integration.orders import PASSED_TOKENS, Orders
from verl_ext.integration.seams import require_seams
from verl_ext.integration.trainer import queue
from verl_ext.integration.trainer.buffer import keep_in_order
from verl_ext.integration.trainer.recorder import Recorder
from verl_ext.integration.trainer.rewards import RewardFailures, set_failures_aside
from verl_ext.integration.trainer.sampling import Sampling, check_enough_rows, check_media
from verl_ext.integration.trainer.tally import TokenTally
from verl_ext.integration.trainer.validation import for_metrics, for_saving
from verl_ext.integration.trainer.windows import Windows
from verl_ext.rewards import guard
from verl_ext.runs.resume import STEPS_PER_EPOCH

Logged = dict[str, float]


class Trainer(PPOTrainer):
    stock_mode: str

    def __init__(self, config: DictConfig) -> None:
        require_seams()
        self._settings, self._folder = read_settings(config), run_folder(config)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._recorder = Recorder(self._folder, config.trainer.max_actor_ckpt_to_keep, check_workers)
        self._sampling = Sampling(config.data, self._settings.max_batches_per_step)
        rows_in_a_step = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        self._failures = RewardFailures(self._folder, rows_in_a_step)

        # verl looks settings up by the mode's name. It would prune before a step is logged.
        config.trainer.v1.trainer_mode, config.trainer.max_actor_ckpt_to_keep = self.stock_mode, None
        if (settings := guard_settings(config)) is not None:
            function = config.reward.custom_reward_function
            function.path, function.name = f"pkg://{guard.__name__}", "guarded_reward"
            OmegaConf.update(function, "reward_kwargs.verl_ext_guard", settings, force_add=True)
            if (filtering := config.algorithm.filter_groups).enable:
                OmegaConf.update(
                    function, "reward_kwargs.verl_ext_filtered_by", filtering.metric, force_add=True
                )
        if module := config.actor_rollout_ref.actor.policy_loss.get("module"):
            # It may register an estimator, which runs in this process.
            load_module(module)
        if expecting_flash_attn(config) and not workers_have_flash_attn():
            fall_back_to_sdpa(config)
            self._folder.warn(NO_FLASH_ATTN)
        super().__init__(config)

    # The start

    def _build_replay_buffer(self) -> Any:
        keep_in_order(buffer := super()._build_replay_buffer())
        sample = buffer.sample

        def sample_and_measure(**arguments: Any) -> tuple[KVBatchMeta, Logged]:
            batch, metrics = sample(**arguments)
            lengths = [tag["response_len"] for tag in batch.tags]
            return batch, metrics | self._sampling.measure(lengths, arguments["partition_id"] == "val")

        buffer.sample = sample_and_measure
        if self._settings.poll_seconds is not None:
            buffer.poll_interval = self._settings.poll_seconds
        return buffer

    def _init_tokenizer(self) -> None:
        roles = self.config.actor_rollout_ref
        model = omega_conf_to_dataclass(roles.model)
        self.tokenizer, self.processor = model.tokenizer, model.processor
        name_key_value_heads(roles.model, model.hf_config)
        if warning := fit_to_context(roles.rollout, model.hf_config):
            self._folder.warn(warning)
        savings, reasons = allowed_savings(self.config, model.hf_config.get_text_config().to_dict())
        window = roles.actor.ppo_mini_batch_size * roles.rollout.n
        self._windows, self._tally = Windows(self.config, savings, window), TokenTally(self.config, window)
        self._orders = Orders(savings, run_dir=self._folder.path)
        for name, reason in reasons.items():
            print(f"verl_ext: verl_ext.savings.{name} is off: {reason}.")

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        for split, dataset in (("training", self.train_dataset), ("validation", self.val_dataset)):
            check_media(dataset, bool(self.processor) and self.config.actor_rollout_ref.rollout.name != "cpu")
            if rows := getattr(dataset, "overlong_rows", 0):
                self._folder.warn(self._sampling.describe_dropped(rows, split))
        check_enough_rows(len(self.train_dataset), self.config.data.train_batch_size)
        # verl saves and validates at its last step, and leaves the loop without either when the epochs end.
        self._last_by_epochs = self.steps_per_epoch * self.config.trainer.total_epochs
        self.total_training_steps: int = min(self.total_training_steps, self._last_by_epochs)

    def _load_checkpoint(self) -> None:
        self.config.trainer.update(self._recorder.rewind(self.config.trainer.resume_mode))
        super()._load_checkpoint()

    def on_train_begin(self) -> None:
        self.logger.logger["run_folder"] = self._recorder
        super().on_train_begin()

    # A step

    def _fetch_one_gen_batch(self) -> TensorDict:
        prompts = super()._fetch_one_gen_batch()
        uids = self._sampling.number_prompts(len(prompts), self.global_steps)
        tu.assign_non_tensor_stack(prompts, "uid", uids)
        return prompts

    def _balance_batch(self, batch: KVBatchMeta, metrics: Logged, **options: Any) -> KVBatchMeta:
        """The first that verl does with a scored rollout."""
        rows = queue.scored_rows(batch)
        metrics |= set_failures_aside(rows)
        if failed := [row for row in rows if row.error]:
            decode = partial(self.tokenizer.decode, skip_special_tokens=True)
            self._failures.add(queue.store_failures(batch, failed, decode), self.global_steps)

        batch = super()._balance_batch(batch, metrics, **options)
        batch.reorder(sorted(range(len(batch)), key=batch.keys.__getitem__))
        lengths, trained = [tag["seq_len"] for tag in batch.tags], self._windows.trained(batch.keys, rows)
        ranks = max(self.actor_rollout_wg._dispatch_info["actor"]) + 1
        sizes = {
            key: self._windows.row(key, tag["prompt_len"], tag["seq_len"], learns)
            for key, tag, learns in zip(batch.keys, batch.tags, trained, strict=True)
        }
        self._deal = self._windows.deal(sizes, ranks, self.local_trigger_step == 0)
        metrics |= self._deal.metrics
        metrics |= log_seqlen_unbalance(lengths, self._deal.rows_of_rank, "global_seqlen")
        batch.reorder([row for share in self._deal.rows_of_rank for row in share])
        return batch

    def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: Logged) -> KVBatchMeta:
        batch.extra_info |= replace(self._orders, step=self.global_steps).for_batch()
        if self._deal.scores_all:
            return super()._compute_old_log_prob(batch, metrics)
        queue.store_placeholders(batch, self._deal.old_policy)
        if self._deal.to_score:
            super()._compute_old_log_prob(batch.select_keys(self._deal.to_score), metrics)
        elif self.trainer_mode != "sync" and self.local_trigger_step == 0:
            # The later updates of this rollout compute their old policy from this copy.
            self.actor_rollout_wg.save_model_to_cpu(0)
        return replace(batch, fields=None)

    def _compute_ref_log_prob(self, batch: KVBatchMeta, metrics: Logged) -> KVBatchMeta:
        batch.extra_info |= self._orders.for_batch()
        return super()._compute_ref_log_prob(batch, metrics)

    def _compute_advantage(self, batch: KVBatchMeta, metrics: Logged) -> KVBatchMeta:
        batch = super()._compute_advantage(batch, metrics)
        if not self._deal.scores_all:
            # verl worked these out from the placeholders.
            for name in [name for name in metrics if name.startswith("rollout_corr/")]:
                del metrics[name]
        return batch

    def _update_actor(self, batch: KVBatchMeta, metrics: Logged) -> KVBatchMeta:
        step, known = self.global_steps, self._windows.ratios_known(self._deal, self.parameter_sync_step)
        batch.extra_info |= replace(self._orders, ratios_known=known, step=step).for_batch()
        batch = super()._update_actor(batch, metrics)
        lengths = {key: tag["seq_len"] for key, tag in zip(batch.keys, batch.tags, strict=True)}
        passed = metrics.pop(f"actor/{PASSED_TOKENS}", None)
        self._tally.add(lengths, self._deal.to_score, len(self._deal.rows_of_rank), passed)
        in_a_row = int(metrics.get(f"actor/{IN_A_ROW}", 0))
        report_skips(self._folder, step, in_a_row, self._settings.max_skipped_updates)
        return batch

    def on_step_end(self) -> None:
        self._sampling.end_step()
        super().on_step_end()

    # Validation, and the step's record

    def _validate(self) -> Logged:
        # The first validation comes before `on_train_begin`.
        self.logger.logger["run_folder"] = self._recorder
        return super()._validate() | self._sampling.end_validation()

    def _val_metrics_update(self, sources: Any, uids: Any, results: Any, *rest: Any, **named: Any) -> Logged:
        failed = self._failures.in_validation(results, len(uids), self.global_steps)
        return super()._val_metrics_update(sources, uids, for_metrics(results), *rest, **named) | failed

    def _dump_generations(
        self, inputs: Any, outputs: Any, gts: Any, scores: Any, reward_extra_infos_dict: Any, dump_path: str
    ) -> None:
        super()._dump_generations(
            inputs, outputs, gts, scores, for_saving(reward_extra_infos_dict), dump_path
        )

    def _compute_metrics(self, batch: KVBatchMeta, metrics: Logged, *rest: Any, **named: Any) -> None:
        if self.total_training_steps == self._last_by_epochs:
            metrics[STEPS_PER_EPOCH] = self.steps_per_epoch
        metrics |= self._tally.end_step()
        failed = self._failures.end_step(self.global_steps, len(batch))
        for key, tag in zip(batch.keys, batch.tags, strict=True):
            if key in failed:
                # verl leaves padding out of the rewards that it logs.
                tag["is_padding"] = True
        super()._compute_metrics(batch, metrics, *rest, **named)


@register_trainer("verl_ext_sync")
class SyncTrainer(Trainer, PPOTrainerSync):
    stock_mode = "sync"


@register_trainer("verl_ext_async")
class AsyncTrainer(Trainer, PPOTrainerSeparateAsync):
    stock_mode = "separate_async"

    def __init__(self, config: DictConfig) -> None:
        # Without hybrid replicas verl calls logger.info(..., flush=True), which raises if INFO is on.
        logging.getLogger(PPOTrainerSeparateAsync.__module__).setLevel(logging.WARNING)
        super().__init__(config)
