"""The trainer's part in drawing prompts and rollouts: a repeatable order, and what verl leaves unsaid."""

from statistics import fmean
from typing import Any

from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from verl_ext.errors import UsageError
from verl_ext.integration import Mixin
from verl_ext.runs.folder import RunFolder
from verl_ext.wording import count


class OrderedSampling(Mixin):
    """Goes in front of verl's `PPOTrainer`."""

    _folder: RunFolder

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._prompts_this_step = 0
        self._validation_lengths: list[int] = []
        buffer = self.replay_buffer
        if config.verl_ext.poll_seconds is not None:
            buffer.poll_interval = config.verl_ext.poll_seconds
        # A subclass named in verl's config would not be given the settings for group filtering.
        select, sample = buffer._select_prompt_uids, buffer.sample

        def select_in_order(partition_id: str, finished: set[str], batch_size: int) -> Any:
            """verl takes prompts of one age in the order of a set."""
            return select(partition_id, sorted(finished), batch_size)

        def sample_and_measure(**arguments: Any) -> Any:
            batch, metrics = sample(**arguments)
            lengths = [tag["response_len"] for tag in batch.tags]
            if arguments["partition_id"] == "val":
                self._validation_lengths += lengths
            elif lengths:
                # verl's clip_ratio counts the batch's longest responses, however short they are.
                limit = config.data.max_response_length
                metrics["response_length/truncated_frac"] = fmean(length >= limit for length in lengths)
            return batch, metrics

        buffer._select_prompt_uids, buffer.sample = select_in_order, sample_and_measure

    def on_step_end(self) -> None:
        self._prompts_this_step = 0
        super().on_step_end()

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        data = self.config.data
        for name, dataset in (("training", self.train_dataset), ("validation", self.val_dataset)):
            if dropped := getattr(dataset, "overlong_rows", 0):
                self._folder.warn(
                    f"{count(dropped, f'{name} row')} dropped: the prompt has more than "
                    f"data.max_prompt_length={data.max_prompt_length} tokens, "
                    "or the chat template refuses it."
                )
        if len(self.train_dataset) < data.train_batch_size:
            raise too_few_rows(len(self.train_dataset), data.train_batch_size)

    def _validate(self) -> dict[str, float]:
        self._validation_lengths.clear()
        metrics = super()._validate()
        return metrics | {"val-aux/response_length/mean": fmean(self._validation_lengths or [0])}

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


def too_few_rows(rows: int, batch_size: int) -> UsageError:
    return UsageError(
        f"A step takes data.train_batch_size={batch_size} prompts, and the data has {rows} to train on. "
        "Add rows, or lower it and actor_rollout_ref.actor.ppo_mini_batch_size."
    )
