"""The `verl-ext` command. Each command imports what it needs, so that `--help` and `list` are instant."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from verl_ext.errors import RunFailed, UsageError

app = typer.Typer(
    help="Exact RL objectives and launchers for verl.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
    except RunFailed as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(error.exit_code) from None


@app.command()
def train(
    algorithm: Annotated[str, typer.Argument(help="A name from `verl-ext list`.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Any verl override, as KEY=VALUE.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config and print the plan.")] = False,
) -> None:
    """Train a model, or go on from the last checkpoint in RUN_DIR.

    Reads MODEL_PATH, RUN_DIR, DEVICE, TRAIN_BACKEND, INFER_BACKEND, MODE, MAX_LAG, NNODES, NGPUS_PER_NODE,
    ROLLOUT_TP, TRAIN_TP, TRAIN_PP and TRAIN_EP.
    """
    from verl_ext.launch.train import train

    with _short_errors():
        train(algorithm, overrides or [], dry_run)


@app.command("list")
def list_algorithms() -> None:
    """Show the algorithms and their settings."""
    from verl_ext.catalog import describe_algorithms

    typer.echo(describe_algorithms())


@app.command()
def audit(
    names: Annotated[list[str], typer.Argument(help="Registered losses: ours, verl's or your own.")],
    module: Annotated[str | None, typer.Option(help="A .py file or module that registers your loss.")] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", help="A setting, as in clip_ratio_low=0.3.")
    ] = None,
) -> None:
    """Try losses against the window rule and the edge cases. Exits with 1 if one fails."""
    from verl_ext.launch.audit import audit

    with _short_errors():
        passed = audit(names, module, setting or [])
    raise typer.Exit(0 if passed else 1)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write. The default is RUN/export/step_N.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Which checkpoint. The default is the last.")] = None,
) -> None:
    """Write a checkpoint as a folder that transformers loads."""
    from verl_ext.launch.export import export

    with _short_errors():
        typer.echo(export(run, out, step))
