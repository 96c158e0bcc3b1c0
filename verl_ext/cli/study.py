from pathlib import Path

from typer import Argument, Option


def study(
    file: Path = Argument(help="A study file."),
    overrides: list[str] | None = Argument(None, help="Overrides for all arms, as KEY=VALUE."),
    scale: str | None = Option(None, help="The default is cluster with GPUs, and else cpu."),
    seeds: int | None = Option(None, min=1, max=10000, help="How many, in place of the file's."),
    out: Path | None = Option(None, help="The study's folder. The default is RUN_DIR or runs/NAME."),
    record: Path | None = Option(
        None, help="Also keep each run's small files here. Runs found there are finished."
    ),
    jobs: int | None = Option(None, min=1, help="How many runs at once."),
    job_server: str | None = Option(None, help="Hand the runs to Ray's job server at this URL."),
    dry_run: bool = Option(False, "--dry-run", help="Check every arm and print the plan."),
) -> None:
    """Train matched arms on several seeds, or go on doing so, and write the report."""
    from verl_ext.launch.display.terminal import captured_chatter, interruptible
    from verl_ext.studies.conduct import Options, conduct_study

    options = Options(overrides or (), scale, seeds, out, record, jobs, job_server, dry_run)
    with interruptible("The same command goes on from here."), captured_chatter() as chatter:
        conduct_study(file, options, chatter.console)
