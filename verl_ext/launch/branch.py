"""`verl-ext train --from`: start a run at another run's checkpoint, with that run's settings."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from verl_ext.common.overrides import by_key, flatten, literal
from verl_ext.configs.catalog import choices
from verl_ext.errors import UsageError
from verl_ext.launch.trust import was_trained_here
from verl_ext.launch.variables import DATA_KEYS, Launch, read_launch, without_keys_set_by
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.saved_model import with_moved_paths
from verl_ext.runs.settings import GIVEN, KEPT, PARENT, ROLLBACKS, STORED_AS, lowered_rates, parent_step

# A run writes to these places, so a branch needs its own.
OUTPUTS = [f"trainer.default_{name}_dir" for name in ("local", "hdfs")]
OUTPUTS += [f"trainer.{name}_data_dir" for name in ("rollout", "validation")]
_NOT_INHERITED = {"algorithm", "verl_ext.run_dir", "verl_ext.study", "trainer.experiment_name"}
_NOT_INHERITED |= {"trainer.resume_mode", "trainer.resume_from_path", "trainer.val_only"}
_NEW_FOLDER = "Set another RUN_DIR."


@dataclass(frozen=True)
class Branch:
    """A run that is to start from another, and has no step of its own yet."""

    parent: RunFolder
    step: int
    checkpoint: Path


def branch_folder(start: str, run_dir: str | os.PathLike[str] | None) -> Path:
    """Return the run folder for `--from start`. A shell may still have the parent's RUN_DIR."""
    parent, choice = _split(start)
    given = Path(run_dir).expanduser().resolve() if run_dir else parent
    return parent.with_name(f"{parent.name}_from_{choice}") if given == parent else given


def read_branch(
    start: str,
    algorithm: str | None,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    gpus: int,
    trust: bool = False,
    dry_run: bool = False,
) -> tuple[Launch, Branch | None]:
    """Return the launch, and its `Branch` unless it has trained and now only resumes."""
    if "verl_ext.run_dir" in by_key(arguments):
        raise UsageError("With --from, give the new run's folder as RUN_DIR, not as an override.")
    (path, choice), own = _split(start), RunFolder(branch_folder(start, environ.get("RUN_DIR")))
    started = _is_branch_of(own, path, choice)
    # A branch needs its parent no longer, which may since have gone on, or been deleted.
    resumes = started and bool(own.begun_config() or not RunFolder(path).config_file.exists())
    source = RunFolder.open(own.path if resumes else path)
    if not trust and not was_trained_here(source):
        raise UsageError(
            f"The settings and checkpoints of {source.path} can run code, and there is no record that you "
            "trained it as it is now. If you trust where it came from, add --trust."
        )
    config = source.read_config() or {}
    config = with_moved_paths(config, config["verl_ext"]["run_dir"], str(source.path))
    if "verl_ext_script_" in str(flatten(config).get("trainer.v1.trainer_mode")):
        raise UsageError(
            f"{path} is the run of a verl script, whose settings --from cannot take over. Run the script "
            "with trainer.resume_mode=resume_path trainer.resume_from_path=CHECKPOINT, "
            "and with another verl_ext.run_dir and trainer.default_local_dir."
        )
    branch = None if resumes else _new_branch(source, choice, RunFolder.open(own.path) if started else None)
    if branch:
        config = _for_branch(config, source, own, copies_rewards=not dry_run and not environ.get("REWARD"))
    launch = _launch(config, algorithm, arguments, {**environ, "RUN_DIR": str(own.path)}, gpus)
    return launch, branch


def _split(start: str) -> tuple[Path, str]:
    name, at, choice = start.rpartition("@")
    if not at or not (choice.isdecimal() or choice in ("best", "last")) or os.path.isdir(start):  # noqa: PTH112
        name, choice = start, "last"
    return Path(name).expanduser().resolve(), choice


def _is_branch_of(own: RunFolder, parent: Path, choice: str) -> bool:
    """Return whether the folder already holds this branch. One that holds any other run is refused."""
    settings = flatten(own.read_config() or {})
    if not parent_step(settings):
        if any(own.read_metrics()) or settings.get(ROLLBACKS):
            raise UsageError(f"{own.path} holds another run. {_NEW_FOLDER}")
        return False
    path, step = (own.path / settings[f"{PARENT}.path"]).resolve(), parent_step(settings)
    if path != parent or choice not in (str(step), "best", "last"):
        raise UsageError(f"{own.path} holds a branch from {path}@{step}. {_NEW_FOLDER}")
    return True


def _new_branch(parent: RunFolder, choice: str, started: RunFolder | None) -> Branch:
    """An earlier start may have taken the checkpoint already, which the parent may no longer have."""
    holder, wanted = (started, "last") if started and started.last_checkpoint() else (parent, choice)
    step = holder.chosen_checkpoint(wanted)
    return Branch(parent, step, holder.checkpoint(step))


def _for_branch(config: dict[str, Any], parent: RunFolder, own: RunFolder, copies_rewards: bool) -> Any:
    """Give the parent's config the branch's name and places, and the rates that its rollbacks have left."""
    settings, origin = flatten(config), config.get("origin", {})
    changes = lowered_rates(settings)
    given = [*origin.get("given", ()), *changes]
    for key in filter(settings.get, OUTPUTS):
        moved = with_moved_paths(settings[key], str(parent.path), str(own.path))
        changes[key] = f"{moved.rstrip('/')}_{own.path.name}" if moved == settings[key] else moved
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(dict.__getitem__, sections, config)[name] = value
    if GIVEN in settings:
        origin["given"] = given
    # These are the reward functions that were given in Python.
    functions = parent.path / "rewards"
    if copies_rewards and functions.is_dir():
        shutil.copytree(functions, own.path / functions.name, dirs_exist_ok=True)
        return with_moved_paths(config, str(functions), str(own.path / functions.name))
    return config


def _launch(
    config: dict[str, Any],
    algorithm: str | None,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    gpus: int,
) -> Launch:
    """Repeat the command that the config records, with the new arguments and variables on top."""
    settings, origin = flatten(config), config.get("origin", {})
    groups = by_key(origin.get("groups", ()))
    algorithm = algorithm or groups.get("algorithm")
    if algorithm is None:
        raise UsageError(
            f"The run does not record its algorithm. Name one of: {', '.join(choices('algorithm'))}."
        )
    if GIVEN not in settings:
        return read_launch(algorithm, arguments, environ, gpus)

    new = {name: value for name, value in environ.items() if value}
    variables = origin["variables"] | new
    if variables.get("MODE") == "sync" and "MAX_LAG" not in new:
        variables.pop("MAX_LAG", None)
    own_data = "TRAIN_FILE" in new or by_key(arguments).keys() & {"task", "data.train_files"}
    had_file = groups.get("task", "").startswith("file")
    rows = [Path(settings[key]) for key in DATA_KEYS] if had_file and not own_data else []
    if rows:
        if new.keys() & {"VAL_FILE", "PROMPT_TEMPLATE"}:
            raise UsageError("VAL_FILE and PROMPT_TEMPLATE need TRAIN_FILE. Set it too.")
        variables |= {"TRAIN_FILE": str(rows[0]), "PROMPT_TEMPLATE": origin["prompt_template"] or ""}

    # Hydra refuses to add a key twice, or to delete one twice.
    deleted = {word.partition("=")[0] for word in arguments if word.startswith("~")}
    left_out = {*_NOT_INHERITED, *by_key(word for word in arguments if word.startswith("+"))}
    left_out |= {"task", *DATA_KEYS} if "task" in by_key(arguments) or "TRAIN_FILE" in new else set()
    given = [name for name in (*settings[GIVEN], *settings[KEPT]) if name not in deleted]
    given = [name for name in given if by_key([name]).keys().isdisjoint(left_out)]
    inherited = [_override(name, config, groups) for name in without_keys_set_by(new, given)]
    inherited.append(f"trainer.experiment_name={literal(Path(environ['RUN_DIR']).name)}")
    return replace(read_launch(algorithm, arguments, variables, gpus, inherited), stored_rows=rows)


def _override(given: str, config: Mapping[str, Any], groups: Mapping[str, str]) -> str:
    """Complete an entry of `origin.given` with its value, which only the config holds."""
    key = given.lstrip("+")
    if "=" in key or key.startswith("~"):
        return given
    if key in groups:
        return f"{key}={groups[key]}"
    value: Any = config
    for name in key.split("."):
        value = (value or {}).get(name)
    if key in STORED_AS:
        value = flatten(config).get(STORED_AS[key], value)
    if value is None and f"~{key}" in config["origin"]["given"]:
        # A later word deletes the key, which Hydra does only if it has a value.
        value = 0
    return f"{'++' + key if '.' in key else given}={literal(value)}"
