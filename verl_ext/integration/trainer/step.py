"""The launchers' trainer: what it adds to the savings, in the order in which verl calls it."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer
from verl.utils import tensordict_utils as tu
from verl.utils.debug import marked_timer

from verl_ext.common.secrets import SECRET_KEYS
from verl_ext.common.swapping import swap
from verl_ext.configs.settings import read_settings
from verl_ext.integration.config.attention import (
    NO_FLASH_ATTN,
    expecting_flash_attn,
    fall_back_to_sdpa,
    workers_have_flash_attn,
)
from verl_ext.integration.config.complete import fit_to_context, name_key_value_heads
from verl_ext.integration.config.compose import remember_config
from verl_ext.integration.config.facts import (
    recording_settings,
    run_folder,
)
from verl_ext.integration.engine.skips import IN_A_ROW, report_skips
from verl_ext.integration.liveness import check_workers
from verl_ext.integration.orders import OldPolicy
from verl_ext.integration.trainer import queue
from verl_ext.integration.trainer.buffer import keep_in_order
from verl_ext.integration.trainer.pieces import Pieces
from verl_ext.integration.trainer.recorder import Recorder
from verl_ext.integration.trainer.recording import FIELDS, StepRecord
from verl_ext.integration.trainer.rewards import Components, RewardFailures, install_guard, score_failures
from verl_ext.integration.trainer.sampling import Sampling, check_enough_rows, check_media
from verl_ext.integration.trainer.saving import Logged, SavingTrainer
from verl_ext.integration.trainer.tools import ToolUse
from verl_ext.integration.trainer.validation import for_metrics, for_saving, pass_rates
from verl_ext.runs.checkpoint import read_manifest
from verl_ext.runs.resume import STEPS_PER_EPOCH

_RECORDING = "record_rollouts"


class Trainer(SavingTrainer):
    by_prompt = True

    def __init__(self, config: DictConfig) -> None:
        remember_config(config, OmegaConf.select(config, SECRET_KEYS, default=()))
        self._settings, self._folder = read_settings(config), run_folder(config)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        self._recorder = Recorder(self._folder, config.trainer.max_actor_ckpt_to_keep, check_workers)
        self._sampling = Sampling(config.data, self._settings.max_batches_per_step)
        rows_in_a_step = config.data.train_batch_size * config.actor_rollout_ref.rollout.n
        self._failures = RewardFailures(self._folder, rows_in_a_step)
        self._components, self._tools = Components(), ToolUse(self._folder)
        self._record = StepRecord(recording_settings(config), self._folder.rollouts)

        # verl would prune before a step is logged.
        config.trainer.max_actor_ckpt_to_keep = None
        install_guard(config)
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
            if arguments["partition_id"] == "val":
                self._sampling.add_validation([tag["response_len"] for tag in batch.tags])
            elif len(batch):
                # verl's clip_ratio counts the batch's longest responses, however short they are.
                metrics["response_length/truncated_frac"] = fmean(queue.truncated(batch, self._truncation))
            return batch, metrics

        buffer.sample = sample_and_measure
        if self._settings.poll_seconds is not None:
            buffer.poll_interval = self._settings.poll_seconds
        return buffer

    def _init_tokenizer(self) -> None:
        super()._init_tokenizer()
        self._orders = replace(self._orders, run_dir=self._folder.path)
        self._pieces = Pieces(self.tokenizer.decode, [self.tokenizer.pad_token_id])
        name_key_value_heads(self.config.actor_rollout_ref.model, self._model)
        if warning := fit_to_context(self.config.actor_rollout_ref.rollout, self._model):
            self._folder.warn(warning)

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
        data, start = self.config.data, self.config.trainer.resume_from_path
        order = {"seed": data.seed, "shuffle": data.shuffle, "prompts": len(self.train_dataset)}
        self._recorder.prompt_order = order
        saved = read_manifest(Path(start)).get("prompt_order") if start else None
        with ExitStack() as loading:
            if saved not in (None, order):
                # The checkpoint's place in its own data, and its seed, say nothing of this run's.
                swap(loading, self.train_dataloader, "load_state_dict", lambda state: None)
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
        metrics |= score_failures(rows)
        self._components.add(rows)
        self._tools.add(rows)
        self._failed = [row.key for row in rows if row.error or row.tool_errors]
        if failed := [row for row in rows if row.error]:
            decode = partial(self.tokenizer.decode, skip_special_tokens=True)
            self._failures.add(queue.store_failures(batch, failed, decode), self.global_steps)
        return super()._balance_batch(batch, metrics, **options)

    def _update_actor(self, batch: KVBatchMeta, metrics: Logged) -> KVBatchMeta:
        recorded = []
        if self._record.is_due(self.global_steps, self.total_training_steps):
            with marked_timer(_RECORDING, self.timing_raw):
                recorded = self._choose_rows(batch)
        self._orders = replace(self._orders, recorded=frozenset(recorded))
        batch = super()._update_actor(batch, metrics)
        if recorded:
            with marked_timer(_RECORDING, self.timing_raw):
                self._record_rows(recorded, batch)
        in_a_row = int(metrics.get(f"actor/{IN_A_ROW}", 0))
        report_skips(self._folder, self.global_steps, in_a_row, self._settings.max_skipped_updates)
        return batch

    def _choose_rows(self, batch: KVBatchMeta) -> list[str]:
        padding = {key for key, tag in zip(batch.keys, batch.tags, strict=True) if tag.get("is_padding")}
        lengths = {key: row.length for key, row in self._rows.items() if key not in padding}
        share = (self.local_trigger_step + 1) / self.parameter_sync_step
        return self._record.choose(lengths, queue.trained(batch), self._failed, share)

    def _record_rows(self, keys: list[str], batch: KVBatchMeta) -> None:
        rows, notes = queue.rows_of(keys, batch, FIELDS), queue.take_notes(with_fields=True)
        entropies = queue.rows_of(sorted({*keys} & {*self._with_entropy}), batch, ["entropy"])
        for key, row in rows.items():
            row |= notes.get(key, {}) | entropies.get(key, {})
            row["truncated"] = self._truncation(self._rows[key].length, row["responses"])
            if self._skips_passes and self._scoring.old_policy[key] is OldPolicy.UNUSED:
                row.pop("old_log_prob", None)
        self._record.add(rows, self._pieces, self.tokenizer.decode)

    def on_step_end(self) -> None:
        self._sampling.end_step()
        if _RECORDING in self.timing_raw:
            with marked_timer(_RECORDING, self.timing_raw):
                self._record.end_step(self.global_steps)
        super().on_step_end()

    # Validation, and the step's record

    def _validate(self) -> Logged:
        # The first validation comes before `on_train_begin`.
        self.logger.logger["run_folder"] = self._recorder
        return super()._validate() | self._sampling.end_validation()

    def _val_metrics_update(self, sources: Any, uids: Any, results: Any, *rest: Any, **named: Any) -> Logged:
        failed = self._failures.in_validation(results, len(uids), self.global_steps)
        columns = for_metrics(results)
        passes = pass_rates(sources, uids, columns, named.get("expected_acc_counts") or {})
        return super()._val_metrics_update(sources, uids, columns, *rest, **named) | passes | failed

    def _dump_generations(
        self, inputs: Any, outputs: Any, gts: Any, scores: Any, reward_extra_infos_dict: Any, dump_path: str
    ) -> None:
        super()._dump_generations(
            inputs, outputs, gts, scores, for_saving(reward_extra_infos_dict), dump_path
        )

    def _compute_metrics(self, batch: KVBatchMeta, metrics: Logged, *rest: Any, **named: Any) -> None:
        if self.total_training_steps == self._last_by_epochs:
            metrics[STEPS_PER_EPOCH] = self.steps_per_epoch
        metrics |= self._components.end_step() | self._tools.end_step(self.global_steps)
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


# They build on these, so the plugin cannot load them: it may run while this module is halfway imported.
for _name in ("contraster", "evaluator"):
    import_module(f"{__package__}.{_name}")
