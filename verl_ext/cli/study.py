from pathlib import Path
from typing import Annotated

import typer


def study(
    file: Annotated[Path, typer.Argument(help="A study file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Overrides for all arms, as KEY=VALUE.")
    ] = None,
    scale: Annotated[str | None, typer.Option(help="The default is cluster with GPUs, and else cpu.")] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="How many, in place of the file's.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The study's folder. The default is RUN_DIR or runs/NAME.")
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(help="Also keep each run's small files here. Runs found there are finished."),
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="How many runs at once.")] = None,
    job_server: Annotated[
        str | None, typer.Option(help="Hand the runs to Ray's job server at this URL.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check every arm and print the plan.")] = False,
) -> None:
    """Train matched arms on several seeds, or go on doing so, and write the report."""
    from verl_ext.launch.display.terminal import captured_chatter, interruptible
    from verl_ext.studies.conduct import Options, conduct_study

    options = Options(overrides or (), scale, seeds, out, record, jobs, job_server, dry_run)
    with interruptible("The same command goes on from here."), captured_chatter() as chatter:
        conduct_study(file, options, chatter.console)
