"""TRAIN_FILE and VAL_FILE in a launch."""

from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from omegaconf import DictConfig

from verl_ext.configs.settings import read_settings
from verl_ext.data.columns import Reading
from verl_ext.data.prepare import Lengths, Prepared, prepare
from verl_ext.data.summary import describe_data
from verl_ext.errors import NeedsOption, UsageError
from verl_ext.integration.trainer.sampling import check_enough_rows
from verl_ext.launch.model import token_counter
from verl_ext.launch.variables import Launch
from verl_ext.rewards import graders

_GRADER_KEY = "reward.custom_reward_function.name"


@dataclass(frozen=True)
class UserData:
    description: list[tuple[str, str]] = field(default_factory=list)
    files: dict[Path, pa.Table] = field(default_factory=dict)
    """The training file first. Nothing is written until the run holds its folder."""
    settings: dict[str, object] = field(default_factory=dict)
    """The keys of the config that follow from the rows."""
    counted: bool = False
    """Whether the prompts' tokens were counted."""


def has_default_grader(config: DictConfig) -> bool:
    function = config.reward.custom_reward_function
    return (function.path, function.name) == (graders.PATH, "numeric_reward")


def read_user_data(config: DictConfig, launch: Launch, dry_run: bool) -> UserData:
    if launch.train_file is None:
        return UserData()
    model, data = config.actor_rollout_ref.model, config.data
    notes, lengths = [], None
    try:
        options = {"chat_template": model.custom_chat_template, **data.apply_chat_template_kwargs}
        counter = token_counter(str(model.tokenizer_path or model.path), model.trust_remote_code, options)
        lengths = Lengths(counter, data.max_prompt_length if data.filter_overlong_prompts else None)
    except UsageError as error:
        if not dry_run and "://" not in str(model.path):
            raise
        notes.append(("tokens", f"not counted. {error}"))
    reading = Reading(needs_answers=config.reward.custom_reward_function.path == graders.PATH)
    try:
        prepared = prepare(launch.train_file, launch.val_file, reading, None, lengths)
    except NeedsOption as error:
        raise UsageError(
            f"{error} Give that to verl-ext data FILE --out DIR, then set TRAIN_FILE=DIR."
        ) from None
    check_enough_rows(len(prepared.train), data.train_batch_size)

    # With the content's digest in their names, changed data is a changed setting to a resumed run.
    folder = Path(read_settings(config).run_dir) / "data"
    train = folder / f"train-{prepared.loaded[0].digest}.parquet"
    val = folder / f"val-{prepared.loaded[-1].digest}.parquet"
    settings: dict[str, object] = {"data.train_files": str(train), "data.val_files": str(val)}
    if has_default_grader(config):
        settings[_GRADER_KEY] = f"{_grader_for(prepared, _GRADER_KEY in launch.named)}_reward"
    if prepared.val is None:
        settings |= {"trainer.val_before_train": False, "trainer.test_freq": -1}
    # verl loads a validation set even if it never validates.
    files = {train: prepared.train, val: prepared.val or prepared.train.slice(0, 1)}
    return UserData(describe_data(prepared) + notes, files, settings, counted=lengths is not None)


def _grader_for(prepared: Prepared, numeric_chosen: bool) -> str:
    parts = [part for part in prepared.loaded if part.not_numbers]
    others = sum(part.not_numbers.rows for part in parts if part.not_numbers)
    rows = sum(len(part.problems) for part in prepared.loaded)
    if not others:
        return "numeric"
    latex = any("\\" in problem.answer for part in parts for problem in part.problems)
    # Numbers in a form that is not read, such as 12,5, are no case for an exact match.
    words = sum(any(map(str.isalpha, problem.answer)) for part in parts for problem in part.problems)
    if 2 * words > rows and not numeric_chosen and not latex:
        return "exact"
    assert parts[0].not_numbers is not None
    raise UsageError(
        f"{parts[0].source.name}, {parts[0].not_numbers.first} is not a number, like {others:,} of the "
        f"{rows:,} answers. Write numbers as 1234.5, or set REWARD to exact, math or FILE.py:FUNCTION."
    )
