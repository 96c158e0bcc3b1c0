"""Run a study, from its file to its report."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console

from verl_ext.common.overrides import by_key, literal
from verl_ext.common.secrets import is_reference, is_secret
from verl_ext.common.wording import count, one_line
from verl_ext.errors import RunFailed, UsageError, unknown_name
from verl_ext.launch.processes.environment import cores
from verl_ext.launch.terminal import show_rows
from verl_ext.launch.variables import GPUS_IN_A_NODE, VARIABLES, count_gpus
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.record import TABLE, check_can_record, read_table, record_run
from verl_ext.runs.settings import differing_keys
from verl_ext.studies.comparison import compare
from verl_ext.studies.comparison.loading import Run, load_runs
from verl_ext.studies.comparison.measures import MEASURES, TO_TARGET
from verl_ext.studies.file import Recipe, Study, read_study
from verl_ext.studies.planning import Arms, Job, check_arms, find_finished, list_jobs
from verl_ext.studies.report import print_report, write_reports
from verl_ext.studies.runners import LocalRun, Running, SubmittedRun, job_server, run_jobs

_STUDY_VARIABLES = tuple(name for name in VARIABLES if name != "RUN_DIR")


@dataclass(frozen=True)
class Options:
    overrides: Sequence[str] = ()
    scale: str | None = None
    seeds: int | None = None
    out: Path | None = None
    record: Path | None = None
    at_once: int | None = None
    job_server: str | None = None
    dry_run: bool = False


def run_study(file: Path, options: Options, console: Console) -> None:
    # The environment is copied first, because the checks set variables for the libraries that they import.
    environ, gpus = dict(os.environ), count_gpus()
    on_gpus = environ.get("DEVICE", "gpu" if gpus or options.job_server else "cpu") == "gpu"
    scale = options.scale or ("cluster" if on_gpus else "cpu")
    variables = {name: environ[name] for name in _STUDY_VARIABLES if environ.get(name)}
    study = _read_with_options(file, scale, variables, options)
    name = file.resolve().parent.name if file.stem == "study" else file.stem
    default = Path("runs", f"{name}_{scale}" if study.scales else name)
    folder = Path(options.out or environ.get("RUN_DIR") or default).expanduser().resolve()
    if options.record and options.record.resolve() == folder:
        raise UsageError(
            "--record would replace the runs by their records. Give it a folder other than --out."
        )

    jobs = list_jobs(study, Recipe(None, variables, tuple(options.overrides)), folder)
    client = job_server(options.job_server) if options.job_server and not options.dry_run else None
    # The job server's nodes have the devices and engines, which this machine may lack.
    arms = check_arms(jobs, environ, 0 if options.job_server else gpus, options.dry_run or client is not None)
    if options.job_server:
        _check_no_literal_secret(jobs)
    needs_validation = "accuracy" in study.primary or study.primary == TO_TARGET
    if needs_validation and any(arm.config.trainer.test_freq <= 0 for arm in arms.values()):
        raise UsageError(
            f"The primary metric {study.primary} needs validation. Set trainer.test_freq, or `primary`."
        )
    on_gpus = any(arm.config.trainer.device != "cpu" for arm in arms.values())
    if on_gpus and (options.at_once or 1) > 1 and not options.job_server:
        raise UsageError("Local runs would take the same GPUs. Remove --jobs, or use --job-server.")
    finished = find_finished(jobs, arms, options.record)
    pending = [job for job in jobs if job not in finished]
    if options.record:
        for job in pending:
            check_can_record(job.folder, options.record)
    remarks = (f", {scale} scale" if study.scales else "") + (", dry run" if options.dry_run else "")
    console.print(f"study {one_line(name)}{remarks}")
    _show_plan(console, study, arms, f"{len(finished)} of {len(jobs)} finished, in {folder}")
    if options.dry_run:
        return

    at_once = options.at_once or (len(study.arms) if client else 1)
    if at_once > 1 and not client:
        environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // at_once)))
    start: Callable[[Job], Running] = (
        partial(SubmittedRun, client=client) if client else partial(LocalRun, environ=environ)
    )
    with RunFolder(folder).lock():
        if options.record:
            _record_missing([job for job in finished if finished[job] == job.folder.path], options.record)
        console.print()
        failed = run_jobs(pending, arms, start, at_once, options.record, console)
        _report(console, study, {job: finished.get(job, job.folder.path) for job in jobs}, arms, folder)
    if failed:
        names = "; ".join(map(str, failed))
        raise RunFailed(f"{count(len(failed), 'run')} failed: {names}. The same command tries again.")


def _read_with_options(file: Path, scale: str, variables: dict[str, str], options: Options) -> Study:
    study = read_study(file, scale, _STUDY_VARIABLES)
    if scale not in study.scales and (study.scales or options.scale):
        raise unknown_name("--scale", scale, study.scales or ["(the file has no scales)"])
    if options.seeds is not None:
        following = max(study.seeds) + 1
        study.seeds = [*study.seeds, *range(following, following + options.seeds)][: options.seeds]
    if options.job_server and (study.base.variables | variables).get("DEVICE", "gpu") == "gpu":
        # These are fixed here, so that a job is the run that was checked whichever node it lands on.
        study.base = Recipe(variables={"DEVICE": "gpu", "NGPUS_PER_NODE": str(GPUS_IN_A_NODE)}) | study.base
    return study


def _record_missing(finished: Sequence[Job], record: Path) -> None:
    # A run may have been recorded when it failed, and have finished since.
    recorded_steps = {run.path: list(run.metrics) for run in read_table(record / TABLE)}
    for job in finished:
        path = record / job.name
        if recorded_steps.get(path) != list(job.folder.read_metrics()) and not path.exists():
            record_run(job.folder, record)


def _check_no_literal_secret(jobs: Sequence[Job]) -> None:
    for job in jobs:
        for key, value in by_key(job.recipe.overrides).items():
            if not is_reference(value) and is_secret(key, value.strip("'\"")):
                raise UsageError(
                    f"The job server shows each job's command, and {key} is a secret. "
                    "Set it to ${oc.env:NAME}, and that variable on the cluster's head node."
                )


def _show_plan(console: Console, study: Study, arms: Arms, state: str) -> None:
    from verl_ext.integration.config.summary import describe_config

    plans = {name: describe_config(arm.config, with_seed=False) for name, arm in arms.items()}
    first = next(iter(plans.values()))
    shared = ("model", "data", "reward", "advantage", "rollout", "response", "length", "ranks")
    rows = [("question", one_line(study.description))] if study.description else []
    rows += [(label, first[label]) for label in shared]
    rows += [("seeds", ", ".join(map(str, study.seeds))), ("primary", MEASURES[study.primary].label)]
    show_rows(console, [*rows, ("runs", state)])
    keys = differing_keys([arm.settings for arm in arms.values()])
    for name, arm in arms.items():
        console.print(f"\n{name}: {plans[name]['objective']}")
        for key in keys:
            console.print(f"  {key}={literal(arm.settings.get(key))}")
    for warning in dict.fromkeys(warning for arm in arms.values() for warning in arm.warnings):
        console.print(f"warning: {warning}")


def _report(console: Console, study: Study, results: Mapping[Job, Path], arms: Arms, folder: Path) -> None:
    trained, untrained = [], []
    for job, path in results.items():
        if path != job.folder.path or any(job.folder.read_metrics()):
            trained.append(str(path))
        else:
            # It is compared as a run without steps, so that its arm cannot win.
            run = Run(path, settings=arms[job.arm].settings, arm=job.arm, seed=job.seed)
            run.notes.append("it failed before its first step")
            untrained.append(run)
    if not trained:
        return
    result = compare([*load_runs(trained), *untrained], study.primary, target=study.target_accuracy)
    print_report(result, console)
    console.print(f"\nReport: {', '.join(map(str, write_reports(result, folder)))}")
