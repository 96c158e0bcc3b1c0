"""From a study to its runs, checked as a launcher would check them, and matched."""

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
from verl_ext.runs.log import Damaged
from verl_ext.runs.resume import check_same_run, last_step
from verl_ext.runs.settings import differing_keys, settings_of_run
from verl_ext.studies.arms import Recipe
from verl_ext.studies.file import Study

if TYPE_CHECKING:
    from verl_ext.launch.plan import Plan

# The plan of each arm's first seed.
Arms = Mapping[str, "Plan"]

_THE_STUDYS_OWN = re.compile(r"(^|rollout\.|data\.|data_loader_)seed$|run_dir$|_(local|data)_dir$")
# The plan is made for one seed, and not on the machine whose packages settle these.
_NOT_IN_THE_PLAN = re.compile(r"seed$|attn_implementation$|use_remove_padding$|vanilla_mbridge$")


@dataclass(frozen=True)
class Job:
    arm: str
    seed: int
    recipe: Recipe
    folder: RunFolder
    record: RunFolder | None

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def arguments(self) -> list[str]:
        return ["-m", "verl_ext", "train", str(self.recipe.algorithm), *self.recipe.overrides]


def list_jobs(study: Study, extra: Recipe, folder: Path, record: Path | None) -> list[Job]:
    """Seed by seed, so that a study that is cut short has whole pairs."""
    jobs = []
    for seed in study.seeds:
        for place, (arm, differences) in enumerate(study.arms.items()):
            recipe = study.base | extra | differences
            for key in filter(_THE_STUDYS_OWN.search, by_key(recipe.overrides)):
                raise UsageError(f"The study sets {key} for each run. Remove it, and use `seeds` or --out.")
            values = [f"{key}={text}" for key, text in study.places_in_grid.get(arm, {}).items()]
            label = literal(
                {"arm": arm, "place": place, "primary": study.primary} | ({"grid": values} if values else {})
            )
            where, name = Path(arm, f"seed_{seed}"), literal(f"{arm}_seed_{seed}")
            own = f"seed={seed}", f"trainer.experiment_name={name}", f"+verl_ext.study={label}"
            recipe |= Recipe(None, {"RUN_DIR": str(folder / where)}, own)
            kept = RunFolder(record / where) if record else None
            jobs.append(Job(arm, seed, recipe, RunFolder(folder / where), kept))
    return jobs


def check_arms(jobs: Sequence[Job], environ: Mapping[str, str], gpus: int, dry_run: bool) -> Arms:
    arms: dict[str, Plan] = {}
    for job in jobs:
        if job.arm not in arms:
            try:
                arms[job.arm] = _checked(job, environ, gpus, dry_run)
            except UsageError as error:
                raise UsageError(f"In the arm {job.arm}: {error}") from error
    keys = differing_keys([arm.settings for arm in arms.values()])
    schedule = ("trainer.total_training_steps", "trainer.test_freq", "trainer.val_before_train")
    if unfair := [key for key in keys if meaning(key).start or key in schedule]:
        raise UsageError(
            f"The arms differ in {', '.join(unfair)}, so they would not start alike or be judged alike. "
            "Move that to `base`, or train the runs yourself and use verl-ext compare."
        )
    return arms


def finished_folder(job: Job, arms: Arms) -> RunFolder | None:
    """Where the job's whole result is, if anywhere. A folder that holds another run is refused."""
    arm = arms[job.arm]
    for folder in filter(None, (job.folder, job.record)):
        try:
            saved, metrics = folder.read_config(), folder.read_metrics()
        except Damaged as error:
            raise Damaged(
                error.fault, f"Put it back, or move {folder.path} away to train it again."
            ) from None
        if saved is not None and any(metrics):
            before = settings_of_run(saved)
            theirs = {key: before.get(key) for key in before | arm.settings if _NOT_IN_THE_PLAN.search(key)}
            check_same_run(folder, before, arm.settings | theirs | {"seed": job.seed}, arm.origin)
            if changed := changed_inputs(stored_inputs(saved), arm.inputs):
                raise UsageError(
                    f"{folder.path} holds a run with other content in {', '.join(changed)}. "
                    "Restore that, or give the study another --out and --record."
                )
            if max(metrics) >= last_step(arm.settings, metrics):
                return folder
    return None


def _checked(job: Job, environ: Mapping[str, str], gpus: int, dry_run: bool) -> "Plan":
    variables = {**environ, **job.recipe.variables}
    launch = read_launch(str(job.recipe.algorithm), job.recipe.overrides, variables, gpus)
    prepare_environment(launch)
    from verl_ext.launch.plan import make_plan

    plan = make_plan(launch, dry_run, resuming=False)
    if plan.steps is None:
        raise UsageError("A study needs trainer.total_training_steps. Set it under `base`.")
    return plan
