"""verl's own trainers, extended through their hooks: a run folder, and the other modules' mixins."""

import logging
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from verl.trainer.ppo.v1 import PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer

from verl_ext.integration.liveness import check_workers
from verl_ext.integration.nonfinite import WatchedUpdates
from verl_ext.integration.rewards import GuardedRewards
from verl_ext.integration.sampling import OrderedSampling
from verl_ext.integration.steps import SavingSteps
from verl_ext.runs.folder import SAVED, RunFolder


class _RunRecorder:
    """A back end for verl's logger. A step's record is what makes its checkpoint count as whole."""

    def __init__(self, folder: RunFolder, keep: int | None) -> None:
        self.folder, self.keep = folder, keep

    def log(self, data: dict[str, Any], step: int) -> None:
        # A step that lost rollouts to a dead worker must not become the one to go on from.
        check_workers()
        if SAVED in data:
            self.folder.flush_checkpoint(step)
        self.folder.append_metrics(step, data)
        if self.keep and SAVED in data:
            self.folder.prune_checkpoints(self.keep)


class _Extensions(GuardedRewards, WatchedUpdates, OrderedSampling, SavingSteps):
    stock_mode: str

    def __init__(self, config: DictConfig) -> None:
        # verl compares the mode's name with its own, and looks up settings by it.
        config.trainer.v1.trainer_mode = self.stock_mode
        self._folder = RunFolder(Path(config.verl_ext.run_dir), Path(config.trainer.default_local_dir))
        self._folder.path.mkdir(parents=True, exist_ok=True)
        # verl prunes before the step is logged, and forgets older checkpoints on a resume.
        self._recorder = _RunRecorder(self._folder, config.trainer.max_actor_ckpt_to_keep)
        config.trainer.max_actor_ckpt_to_keep = None
        super().__init__(config)

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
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

    def _attach_recorder(self) -> None:
        self.logger.logger["run_folder"] = self._recorder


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
