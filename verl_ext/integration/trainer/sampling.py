"""Draw prompts in an order that can be repeated, and say what verl leaves unsaid about them."""

from collections.abc import Sequence
from statistics import fmean

from omegaconf import DictConfig

from verl_ext.common.wording import count
from verl_ext.errors import UsageError


class Sampling:
    def __init__(self, data: DictConfig, max_batches_per_step: int | None) -> None:
        self._data, self._max_batches = data, max_batches_per_step
        self._drawn = 0
        self._validation_lengths: list[int] = []

    def number_prompts(self, prompts: int, step: int) -> list[str]:
        """verl gives them random ids, from which their order cannot be restored."""
        first, self._drawn = self._drawn, self._drawn + prompts
        if self._max_batches and first > self._max_batches * self._data.train_batch_size:
            raise UsageError(
                f"Step {step} drew {first} prompts and still has too few usable groups: "
                "their rewards are all equal, or their rollouts fail. Raise verl_ext.max_batches_per_step, "
                "or in another RUN_DIR change the data or set algorithm.filter_groups.enable=false."
            )
        return [f"{step:08d}-{number:08d}" for number in range(first, self._drawn)]

    def end_step(self) -> None:
        self._drawn = 0

    def add_validation(self, lengths: Sequence[int]) -> None:
        self._validation_lengths += lengths

    def end_validation(self) -> dict[str, float]:
        lengths, self._validation_lengths = self._validation_lengths, []
        return {"val-aux/response_length/mean": fmean(lengths or [0])}

    def describe_dropped(self, rows: int, split: str) -> str:
        cause = f"the prompt has more than data.max_prompt_length={self._data.max_prompt_length} tokens"
        return f"{count(rows, f'{split} row')} dropped: {cause}, or the chat template refuses it."


def check_media(dataset: object, takes_media: bool) -> None:
    """verl's data set would fail on the row, and the CPU engine would leave its pictures out."""
    table = getattr(dataset, "dataframe", None)
    for kind in () if takes_media else ("image", "video", "audio"):
        column = getattr(dataset, f"{kind}_key", None)
        if table is not None and column in getattr(table, "column_names", ()) and any(table[column]):
            raise UsageError(
                f"The data has a column {column!r}, and this model or engine reads only text. "
                "Take a multimodal model on vLLM or SGLang, or remove the column."
            )


def check_enough_rows(rows: int, batch_size: int) -> None:
    if rows < batch_size:
        raise UsageError(
            f"A step takes data.train_batch_size={batch_size} prompts, and the data has {rows} to train on. "
            "Add rows, or lower it and actor_rollout_ref.actor.ppo_mini_batch_size."
        )
