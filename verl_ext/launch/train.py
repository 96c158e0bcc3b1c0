"""The job of `verl-ext train`."""

from collections.abc import Callable
from contextlib import suppress

from verl_ext.errors import RunFailed, refusing_os_errors
from verl_ext.integration.config.compose import with_values
from verl_ext.integration.config.facts import run_folder
from verl_ext.integration.config.plain_command import plain_command
from verl_ext.integration.config.recipe import describe_loss
from verl_ext.integration.config.savings import describe_savings
from verl_ext.integration.config.summary import describe_config
from verl_ext.launch.branch import Branch
from verl_ext.launch.branch_plan import BranchPlan
from verl_ext.launch.display import show_progress, show_result
from verl_ext.launch.machine import package_versions
from verl_ext.launch.model import model_settings
from verl_ext.launch.plan import Plan, make_plan
from verl_ext.launch.runner import Job, Runner
from verl_ext.launch.trust import remember_training
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.health import rollback_finding
from verl_ext.runs.recovery import Collapsed, due_rollback, roll_back, stop_if_collapsed
from verl_ext.runs.resume import last_step
from verl_ext.runs.settings import ROLLBACKS, lowered_rates, settings_of_run


def run_training(runner: Runner, branch: Branch | None = None) -> None:
    plan, console = make_plan(runner.launch, runner.dry_run, resuming=branch is None), runner.console
    branching = BranchPlan(branch, plan) if branch else None
    if branching:
        branching.check()
    folder = run_folder(plan.config)
    stored = {} if branch else settings_of_run(folder.read_config() or {})
    settings = plan.settings | {key: x for key, x in stored.items() if key.startswith("origin.")}
    rows = _describe(plan) + ([("parent", branching.describe())] if branching else [])
    rows += [("rollback", rollback_finding(one, settings).detail) for one in settings.get(ROLLBACKS, ())]
    runner.show_plan(runner.launch.algorithm, rows, plan.warnings)
    if runner.dry_run:
        values = lowered_rates(settings)
        if branch:
            values |= {
                "trainer.resume_mode": "resume_path",
                "trainer.resume_from_path": str(branch.checkpoint),
            }
        note = ", with files from verl-ext data in place of its data files" if plan.data.files else ""
        command = plain_command(with_values(plan.config, values))
        console.print(f"\nThe same training as a plain verl command{note}:\n\n{command}")
        return
    saved, last = folder.last_checkpoint(), last_step(plan.settings, folder.read_metrics())
    if saved >= last and not due_rollback(folder, settings):
        limit = "trainer.total_training_steps" if last == plan.steps else "trainer.total_epochs"
        console.print(f"\nThis run has finished its {saved} steps. For more, raise {limit}.")
    else:
        _train(runner, plan, folder, branching)
    show_result(console, folder)


def _describe(plan: Plan) -> list[tuple[str, str]]:
    rows = []
    for label, text in describe_config(plan.config).items():
        rows += plan.data.description if label == "data" and plan.data.description else [(label, text)]
    return [*rows, ("savings", describe_savings(plan.config, model_settings(plan.config)))]


def _train(runner: Runner, plan: Plan, folder: RunFolder, branching: BranchPlan | None) -> None:
    def prepare_folder() -> None:
        if aside := folder.drop_unfinished_checkpoint():
            runner.output.warn([f"a checkpoint has no record. Until it is made again, it is in {aside}"])
        folder.write_config(branching.record if branching else plan.record, package_versions())
        remember_training(folder)
        if branching:
            branching.fill_folder()
        print(f"verl_ext: {describe_loss(plan.config)}", flush=True)

    def remedy() -> str:
        return f"resumes from step {folder.last_checkpoint()}"

    config = with_values(plan.config, {"data.text_counted": plan.data.counted})
    with runner.prepared(Job(config, folder, plan.data.files, prepare_folder, remedy)) as run_verl:
        runner.console.print()
        try:
            _train_to_the_end(runner, folder, run_verl)
        except Collapsed as error:
            print(f"verl_ext: {error}", flush=True)
            raise RunFailed(str(error)) from None
        finally:
            folder.plot()


def _train_to_the_end(runner: Runner, folder: RunFolder, run_verl: Callable[..., None]) -> None:
    """Run verl, and again after each rollback. Each start resumes from the folder's last checkpoint."""
    has_ended = False
    while True:
        settings = settings_of_run(folder.read_config() or {})
        if rollback := due_rollback(folder, settings):
            with refusing_os_errors(f"roll back {folder.path}", "Once that is fixed, repeat the command."):
                roll_back(folder, rollback)
            for changed in (folder, folder.abandoned(len(settings.get(ROLLBACKS, ())) + 1)):
                remember_training(changed)
            finding = rollback_finding(rollback, settings)
            runner.output.warn([str(finding)])
            print(f"verl_ext: {finding}", flush=True)
            has_ended = False
            continue
        if has_ended:
            return
        stop_if_collapsed(folder, settings)
        if saved := folder.last_checkpoint():
            runner.console.print(f"Resuming from step {saved}.")
        elif any(folder.read_metrics()):
            runner.console.print("No step was saved, so the run starts again.")
        with suppress(Collapsed), show_progress(runner.console, folder, settings):
            run_verl(lowered_rates(settings))
            has_ended = True
