"""verl's own trainers, extended through their hooks: a run folder, and repeatable batches."""

import logging
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.v1 import PPOTrainerSeparateAsync, PPOTrainerSync, register_trainer
from verl.utils import tensordict_utils as tu

from verl_ext.errors import UsageError
from verl_ext.integration.steps import SavingSteps
from verl_ext.runs.folder import SAVED, RunFolder


class _RunRecorder:
    """A back end for verl's logger. A step's record is what makes its checkpoint count as whole."""

    def __init__(self, folder: RunFolder, keep: int | None) -> None:
        self.folder, self.keep = folder, keep

    def log(self, data: dict[str, Any], step: int) -> None:
        self.folder.append_metrics(step, data)
        if self.keep and SAVED in data:
            self.folder.prune_checkpoints(self.keep)


class _Extensions(SavingSteps):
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
        if config.verl_ext.poll_seconds is not None:
            self.replay_buffer.poll_interval = config.verl_ext.poll_seconds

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
                f"Step {self.global_steps} drew {first} prompts and still has too few usable groups: "
                "their rewards are all equal, or their rollouts fail. Change the data, "
                "set algorithm.filter_groups.enable=false, or raise verl_ext.max_batches_per_step."
            )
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
