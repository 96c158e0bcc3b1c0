"""TRAIN_FILE and VAL_FILE in a launch, and `verl-ext data` on its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from omegaconf import DictConfig

from verl_ext.data.cells import Messages
from verl_ext.data.columns import Reading
from verl_ext.data.grading import GRADERS
from verl_ext.data.prepare import CountTokens, Lengths, Prepared, is_prepared, prepare, write_table
from verl_ext.data.summary import describe_data
from verl_ext.errors import UsageError
from verl_ext.launch.model import local_tokenizer
from verl_ext.launch.variables import BUILT_IN_REWARDS, Launch
from verl_ext.overrides import by_key

_FLAGS = ("-column", "--no-answers", "--sheet", "--encoding")


@dataclass
class UserData:
    description: list[tuple[str, str]] = field(default_factory=list)
    files: dict[Path, pa.Table] = field(default_factory=dict)
    """The training file first. Nothing is written until the run holds its folder."""

    def write(self) -> None:
        for path, table in self.files.items():
            write_table(table, path)


def prepare_for_run(config: DictConfig, launch: Launch, dry_run: bool) -> UserData:
    """Read the user's files, and point the config at what they will become."""
    from verl_ext.integration.sampling import too_few_rows

    if launch.train_file is None:
        return UserData()
    model, function = config.actor_rollout_ref.model, config.reward.custom_reward_function
    notes, lengths = [], None
    try:
        options = {"chat_template": model.custom_chat_template, **config.data.apply_chat_template_kwargs}
        counter = _token_counter(str(model.tokenizer_path or model.path), model.trust_remote_code, options)
        lengths = Lengths(
            counter, config.data.max_prompt_length if config.data.filter_overlong_prompts else None
        )
    except UsageError as error:
        if not dry_run and "://" not in str(model.path):
            raise
        notes.append(("tokens", f"not counted. {error}"))
    built_in = function.path == BUILT_IN_REWARDS
    try:
        prepared = prepare(launch.train_file, launch.val_file, Reading(needs_answers=built_in), None, lengths)
    except UsageError as error:
        if not any(flag in str(error) for flag in _FLAGS):
            raise
        raise UsageError(
            f"{error} Give that to verl-ext data FILE --out DIR, then set TRAIN_FILE=DIR."
        ) from None
    if len(prepared.train) < config.data.train_batch_size:
        raise too_few_rows(len(prepared.train), config.data.train_batch_size)
    if built_in and function.name == GRADERS["numeric"]:
        chosen = "reward.custom_reward_function.name" in by_key(launch.overrides)
        function.name = GRADERS[_grader_for(prepared, chosen)]

    # With the content's digest in their names, changed data is a changed setting to a resumed run.
    folder = Path(config.verl_ext.run_dir) / "data"
    train = folder / f"train-{prepared.loaded[0].digest}.parquet"
    val = folder / f"val-{prepared.loaded[-1].digest}.parquet"
    data = UserData(describe_data(prepared) + notes, {train: prepared.train})
    config.data.train_files, config.data.val_files = str(train), str(val)
    if prepared.val is not None:
        data.files[val] = prepared.val
    else:
        # verl loads a validation set even if it never validates.
        data.files[val] = prepared.train.slice(0, 1)
        config.trainer.val_before_train, config.trainer.test_freq = False, -1
    return data


def prepare_to_folder(
    name: str,
    out: Path,
    val_name: str | None,
    val_fraction: float | None,
    reading: Reading,
    model: str | None,
    max_prompt_length: int | None,
) -> list[tuple[str, str]]:
    """`model` is None to count no tokens."""
    targets = (out / "train.parquet", out / "val.parquet")
    sources = {Path(source).expanduser().resolve() for source in (name, val_name) if source}
    for target in filter(Path.exists, targets):
        if not is_prepared(target) or sources & {target.resolve(), out.resolve()}:
            raise UsageError(f"This would overwrite {target}. Choose another --out.")
    notes, lengths = [], None
    try:
        if model is None and max_prompt_length is not None:
            raise UsageError("--max-prompt-length needs the tokens counted. Remove --no-tokens.")
        lengths = Lengths(_token_counter(model, False, {}), max_prompt_length) if model else None
    except UsageError as error:
        if max_prompt_length is not None:
            raise
        notes.append(("tokens", f"not counted. {error}"))
    prepared = prepare(name, val_name, reading, val_fraction, lengths)
    write_table(prepared.train, targets[0])
    if prepared.val is None:
        # An earlier split's would overlap this training set.
        targets[1].unlink(missing_ok=True)
    else:
        write_table(prepared.val, targets[1])
    return [*describe_data(prepared), *notes, ("written", ", ".join(str(t) for t in targets if t.exists()))]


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


def _token_counter(model: str, trust_remote_code: bool, options: dict[str, Any]) -> CountTokens:
    folder = local_tokenizer(model, needs_template=not options.get("chat_template"))
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UsageError(f"Cannot load the tokenizer of {model}: {str(error).splitlines()[0]}") from error

    def count_tokens(prompts: Sequence[Messages]) -> list[int]:
        settings = options | {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        return list(map(len, tokenizer.apply_chat_template(list(prompts), **settings)))

    return count_tokens
