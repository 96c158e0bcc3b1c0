"""List a study's runs, check that its arms are valid and matched, and find the runs that have finished."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from verl_ext.common.keys import meaning
from verl_ext.common.overrides import by_key, literal
from verl_ext.errors import UsageError
from verl_ext.launch.processes.environment import prepare_environment
from verl_ext.launch.variables import read_launch
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.inputs import changed_inputs, stored_inputs
from verl_ext.runs.log import Damaged, Metrics
from verl_ext.runs.record import TABLE, read_table
from verl_ext.runs.recovery import due_rollback
from verl_ext.runs.resume import check_same_run, last_step
from verl_ext.runs.settings import Settings, differing_keys, settings_of_run
from verl_ext.studies.comparison.measures import TO_TARGET
from verl_ext.studies.file import Recipe, Study

if TYPE_CHECKING:
    from verl_ext.launch.plan import Plan

# This has the plan of each arm's first seed.
Arms = Mapping[str, "Plan"]

_SET_BY_THE_STUDY = re.compile(r"(^|rollout\.|data\.|data_loader_)seed$|run_dir$|_(local|data)_dir$")
# The plan is made for one seed, and not on the machine whose packages decide these.
_NOT_IN_THE_PLAN = re.compile(r"seed$|attn_implementation$|use_remove_padding$|vanilla_mbridge$")


@dataclass(frozen=True, eq=False)
class Job:
    arm: str
    seed: int
    recipe: Recipe
    folder: RunFolder

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def name(self) -> Path:
        """Its place in the study's folder, and among the recorded runs."""
        return Path(*self.folder.path.parts[-2:])

    @property
    def arguments(self) -> list[str]:
        return ["-m", "verl_ext", "train", str(self.recipe.algorithm), *self.recipe.overrides]


def list_jobs(study: Study, extra: Recipe, folder: Path) -> list[Job]:
    """List the runs seed by seed, so that a study that is cut short has complete pairs."""
    jobs = []
    for seed in study.seeds:
        for place, (arm, differences) in enumerate(study.arms.items()):
            recipe = study.base | extra | differences
            for key in filter(_SET_BY_THE_STUDY.search, by_key(recipe.overrides)):
                raise UsageError(f"The study sets {key} for each run. Remove it, and use `seeds` or --out.")
            label: dict[str, object] = {"arm": arm, "place": place, "primary": study.primary}
            if study.target_accuracy is not None:
                label["target_accuracy"] = study.target_accuracy
            if arm in study.grid_values:
                label["grid"] = [f"{key}={text}" for key, text in study.grid_values[arm].items()]
            run_dir, name = folder / arm / f"seed_{seed}", literal(f"{arm}_seed_{seed}")
            own = f"seed={seed}", f"trainer.experiment_name={name}", f"+verl_ext.study={literal(label)}"
            recipe |= Recipe(variables={"RUN_DIR": str(run_dir)}, overrides=own)
            jobs.append(Job(arm, seed, recipe, RunFolder(run_dir)))
    return jobs


def check_arms(jobs: Sequence[Job], environ: Mapping[str, str], gpus: int, dry_run: bool) -> Arms:
    arms: dict[str, Plan] = {}
    for job in jobs:
        if job.arm not in arms:
            try:
                arms[job.arm] = _plan(job, environ, gpus, dry_run)
            except UsageError as error:
                raise UsageError(f"In the arm {job.arm}: {error}") from error
    keys = differing_keys([arm.settings for arm in arms.values()])
    schedule = ("trainer.total_training_steps", "trainer.test_freq", "trainer.val_before_train")
    # Arms that are judged by their tokens may differ in what a step costs, and so in their steps too.
    by_tokens = all(arm.settings["verl_ext.study.primary"] == TO_TARGET for arm in arms.values())
    if unfair := [key for key in keys if meaning(key).start or (key in schedule and not by_tokens)]:
        raise UsageError(
            f"The arms differ in {', '.join(unfair)}, so they would not start alike or be judged alike. "
            "Move that to `base`, or train the runs yourself and use verl-ext compare."
        )
    return arms


def find_finished(jobs: Sequence[Job], arms: Arms, record: Path | None) -> dict[Job, Path]:
    """Return where each finished job's result is: in its own folder, or else among the recorded runs."""
    finished = {job: job.folder.path for job in jobs if has_finished(job, job.folder, arms)}
    if record is None:
        return finished
    # A record does not show that a rollback is still due, but the run's own folder does.
    others = {
        record / job.name: job for job in jobs if job not in finished and not _must_roll_back(job.folder)
    }
    finished |= {job: path for path, job in others.items() if has_finished(job, RunFolder(path), arms)}
    for run in read_table(record / TABLE):
        job = others.get(run.path)
        if not job or not any(run.metrics):
            continue
        if _is_finished_run(job, arms[job.arm], record / TABLE, run.settings, run.metrics):
            finished[job] = run.path
    return finished


def has_finished(job: Job, folder: RunFolder, arms: Arms) -> bool:
    try:
        saved, metrics = folder.read_config(), folder.read_metrics()
    except Damaged as error:
        raise Damaged(error.fault, f"Put it back, or move {folder.path} away to train it again.") from None
    if saved is None or not any(metrics):
        return False
    settings = settings_of_run(saved)
    has_every_step = _is_finished_run(job, arms[job.arm], folder.config_file, settings, metrics)
    # A collapse in the last step is still taken back.
    return has_every_step and not due_rollback(folder, settings)


def _must_roll_back(folder: RunFolder) -> bool:
    saved = folder.read_config()
    return saved is not None and due_rollback(folder, settings_of_run(saved)) is not None


def _is_finished_run(job: Job, plan: "Plan", source: Path, before: Settings, metrics: Metrics) -> bool:
    """Return whether a stored run has trained all its steps. One that is not this job's is refused."""
    unplanned = {key: before.get(key) for key in {**before, **plan.settings} if _NOT_IN_THE_PLAN.search(key)}
    now = plan.settings | unplanned | {"seed": job.seed}
    check_same_run(source, before, now, plan.origin, "Give the study another --out and --record")
    if changed := changed_inputs(stored_inputs(before), plan.inputs):
        raise UsageError(
            f"{source} holds a run with other content in {', '.join(changed)}. "
            "Restore that, or give the study another --out and --record."
        )
    return max(metrics, default=0) >= last_step(plan.settings, metrics)


def _plan(job: Job, environ: Mapping[str, str], gpus: int, dry_run: bool) -> "Plan":
    variables = {**environ, **job.recipe.variables}
    launch = read_launch(str(job.recipe.algorithm), job.recipe.overrides, variables, gpus)
    prepare_environment(launch)
    from verl_ext.launch.plan import make_plan

    plan = make_plan(launch, dry_run, resuming=False)
    if plan.steps is None:
        raise UsageError("A study needs trainer.total_training_steps. Set it under `base`.")
    return plan
