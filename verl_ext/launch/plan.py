"""From a launch to a config that is complete, and then checked: for a real start and a dry run alike."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from uuid import uuid4

from omegaconf import DictConfig, OmegaConf

from verl_ext.common.overrides import THINKING, flatten, literal, within
from verl_ext.configs.catalog import group_choices
from verl_ext.cpu.platform import fastest_dtype
from verl_ext.integration.config.checks import check_config
from verl_ext.integration.config.compose import compose_config, storable, with_values
from verl_ext.integration.config.facts import run_folder
from verl_ext.launch.checks.machine import check_machine
from verl_ext.launch.checks.model import check_model
from verl_ext.launch.checks.reward import check_reward
from verl_ext.launch.machine import fit_to_machine
from verl_ext.launch.processes.ray_setup import place
from verl_ext.launch.user_data import UserData, read_user_data
from verl_ext.launch.variables import Launch
from verl_ext.runs.inputs import DATA, Inputs, digest_of, read_inputs, stored_inputs, with_history
from verl_ext.runs.resume import Origin, check_inputs, check_resumable, check_start, earlier_defaults
from verl_ext.runs.settings import settings_of_run


@dataclass(frozen=True)
class Plan:
    launch: Launch
    config: DictConfig
    """Read-only."""
    data: UserData = field(default_factory=UserData)
    kept: dict[str, Any] = field(default_factory=dict)
    """The defaults of the release that began this run, where today's differ."""
    warnings: list[str] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.config.trainer.total_training_steps

    @cached_property
    def settings(self) -> dict[str, Any]:
        return settings_of_run(storable(self.config))

    @cached_property
    def origin(self) -> Origin:
        groups = group_choices([f"algorithm={self.launch.algorithm}", *self.launch.overrides])
        defaults = settings_of_run(storable(compose_config(self.launch.algorithm, groups, fastest_dtype())))
        return Origin.of(self.settings, defaults | self.kept, groups, self.launch.named)

    @cached_property
    def inputs(self) -> Inputs:
        """The rows of TRAIN_FILE are not on the disk yet, so their digests come from memory."""
        files = ("data.train_files", "data.val_files") if self.launch.train_file else ()
        flat = {key: value for key, value in flatten(storable(self.config)).items() if key not in files}
        tables = zip(files, self.data.files.values(), strict=False)
        return read_inputs(flat) | {f"{DATA}.{key}": digest_of(table.to_pylist()) for key, table in tables}

    @property
    def record(self) -> dict[str, Any]:
        """What the run folder keeps."""
        # For an evaluation on other files.
        choices = {
            "prompt_template": self.launch.prompt_template,
            "grader_by_data": not self.launch.names_grader,
        }
        origin = self.origin.section()["origin"] | choices | {"id": uuid4().hex}
        folder = run_folder(self.config)
        step = folder.last_checkpoint()
        before = stored_inputs(folder.read_config()) if step else {}
        return {"origin": origin, "inputs": with_history(before, self.inputs, step)} | storable(self.config)


def completed_config(launch: Launch) -> tuple[DictConfig, list[str]]:
    """Read-only and not yet checked, with warnings of what this machine lacks."""
    config = compose_config(launch.algorithm, launch.overrides, fastest_dtype())
    slower = fit_to_machine(config, launch)
    place(config, launch)
    OmegaConf.set_readonly(config, True)
    return config, slower


def make_plan(launch: Launch, dry_run: bool, resuming: bool = True) -> Plan:
    """`resuming` holds it against the run that its folder may have."""
    config, slower = completed_config(launch)
    folder, kept = run_folder(config), {}
    if resuming and (saved := folder.read_config()) and any(folder.read_metrics()):
        before = settings_of_run(saved)
        if before.get(THINKING) != OmegaConf.select(config, THINKING) and not within(THINKING, *launch.named):
            # Its default follows the response's length, and a run keeps the prompts that it began with.
            launch = replace(
                launch, overrides=[*launch.overrides, f"++{THINKING}={literal(before.get(THINKING))}"]
            )
            config, slower = completed_config(launch)
        today = Plan(launch, config)
        kept = earlier_defaults(before, today.settings, today.origin)
        config = with_values(config, kept)

    warnings = [
        *launch.warnings,
        *check_config(config, launch.named),
        *check_machine(config, launch, dry_run),
    ]
    warnings += [*check_model(config, dry_run), *slower]
    warnings += [f"this run keeps {key}={value}, the default when it began." for key, value in kept.items()]
    # After the quick checks, because a large file takes minutes to read.
    data = read_user_data(config, launch, dry_run)
    plan = Plan(launch, with_values(config, data.settings), data, kept, warnings)
    warnings += [*data.warnings, *check_reward(plan.config, data)]
    if resuming and (folder.path.exists() or folder.checkpoints.exists()):
        check_resumable(folder, plan.settings, plan.origin)
        warnings += check_inputs(folder, plan.settings, plan.inputs)
    if resuming and config.trainer.resume_mode == "resume_path" and not folder.last_checkpoint():
        check_start(plan.settings)
    return plan
