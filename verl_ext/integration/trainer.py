"""verl's own trainers, extended through their hooks: a run folder, repeatable batches, fixed windows."""

import logging
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils as tu
from verl.utils.seqlen_balancing import (
    calculate_workload,
    get_seqlen_balanced_partitions,
    log_seqlen_unbalance,
)

from verl_ext.errors import UsageError
from verl_ext.runs.folder import SAVED, RunFolder

# verl waits 2 s between looks at the rollout, which is longer than a small model's whole step.
_POLL_SECONDS = 0.05


class _RunRecorder:
    """A back end for verl's logger. A step's record is what makes its checkpoint count as whole."""

    def __init__(self, folder: RunFolder, keep: int | None) -> None:
        self.folder, self.keep = folder, keep

    def log(self, data: dict[str, Any], step: int) -> None:
        self.folder.append_metrics(step, data)
        if self.keep and SAVED in data:
            self.folder.prune_checkpoints(self.keep)


class _Extensions(PPOTrainer):
    stock_mode: str

    def __init__(self, config: DictConfig) -> None:
        # verl compares the mode's name with its own, and looks up settings by it.
        config.trainer.v1.trainer_mode = self.stock_mode
        self._folder = RunFolder(Path(config.verl_ext.run_dir), Path(config.trainer.default_local_dir))
        # verl prunes before the step is logged, and forgets older checkpoints on a resume.
        self._recorder = _RunRecorder(self._folder, config.trainer.max_actor_ckpt_to_keep)
        config.trainer.max_actor_ckpt_to_keep = None
        self._prompts_this_step = 0
        super().__init__(config)
        self.replay_buffer.poll_interval = _POLL_SECONDS

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
        self._folder.path.mkdir(parents=True, exist_ok=True)
        # The folder's own checkpoint comes first, also in a run that began from another's.
        if trainer.resume_mode != "disable" and (step := self._folder.rewind()) is not None:
            trainer.resume_mode, trainer.resume_from_path = "resume_path", str(self._folder.checkpoint(step))
            trainer.val_before_train = False
        elif trainer.resume_mode == "auto":
            trainer.resume_mode = "disable"
        super()._load_checkpoint()

    def on_validate_begin(self) -> None:
        self._attach_recorder()
        super().on_validate_begin()

    def on_train_begin(self) -> None:
        self._attach_recorder()
        super().on_train_begin()

    def on_step_end(self) -> None:
        self._prompts_this_step = 0
        super().on_step_end()

    def _attach_recorder(self) -> None:
        self.logger.logger["run_folder"] = self._recorder

    def _fetch_one_gen_batch(self) -> TensorDict:
        """Number the prompts, where verl gives them random ids, so that their order can be restored."""
        batch = super()._fetch_one_gen_batch()
        first, self._prompts_this_step = self._prompts_this_step, self._prompts_this_step + len(batch)
        uids = [f"{self.global_steps:08d}-{number:08d}" for number in range(first, self._prompts_this_step)]
        tu.assign_non_tensor_stack(batch, "uid", uids)
        limit = OmegaConf.select(self.config, "verl_ext.max_batches_per_step")
        if limit and first > limit * self.config.data.train_batch_size:
            raise UsageError(
                f"Step {self.global_steps} drew {first} prompts and still has too few usable groups: their rewards "
                "are all equal, or their rollouts fail. Set algorithm.filter_groups.enable=false, change the "
                "data, or raise verl_ext.max_batches_per_step."
            )
        return batch

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> KVBatchMeta:
        """Cut the batch into windows in prompt order, and only then balance each window over the ranks.

        verl balances first, so the rows that share an optimizer step change with the rank count.
        """
        batch = super()._balance_batch(batch, metrics, **kwargs)
        ranks = max(self.actor_rollout_wg._dispatch_info["actor"]) + 1
        rollout = self.config.actor_rollout_ref
        size = rollout.actor.ppo_mini_batch_size * rollout.rollout.n
        lengths = [tag["seq_len"] for tag in batch.tags]
        order = sorted(range(len(batch)), key=batch.keys.__getitem__)
        rows_of_rank: list[list[int]] = [[] for _ in range(ranks)]
        for start in range(0, len(order), size):
            window = order[start : start + size]
            work = calculate_workload(torch.tensor([lengths[row] for row in window]))
            parts = get_seqlen_balanced_partitions(work, k_partitions=ranks, equal_size=True)
            for rows, part in zip(rows_of_rank, parts, strict=True):
                rows += (window[place] for place in part)
        metrics.update(log_seqlen_unbalance(lengths, rows_of_rank, prefix="global_seqlen"))
        batch.reorder([row for rows in rows_of_rank for row in rows])
        return batch


@register_trainer("verl_ext_sync")
class SyncTrainer(_Extensions, PPOTrainerSync):
    stock_mode = "sync"


@register_trainer("verl_ext_async")
class AsyncTrainer(_Extensions, PPOTrainerSeparateAsync):
    stock_mode = "separate_async"

    def __init__(self, config: DictConfig) -> None:
        # Without hybrid replicas verl calls logger.info(..., flush=True), which raises if INFO is on.
        logging.getLogger(PPOTrainerSeparateAsync.__module__).setLevel(logging.WARNING)
        super().__init__(config)
