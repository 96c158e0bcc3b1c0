"""The `verl-ext` command. Each command imports what it needs, so that `--help` and `list` are instant."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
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


class Format(str, Enum):
    table = "table"
    markdown = "markdown"
    json = "json"
    html = "html"


@contextmanager
def _short_errors() -> Iterator[None]:
    # A terminal that lacks a letter must not end the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
    ROLLOUT_TP, TRAIN_TP, TRAIN_PP, TRAIN_EP, TRAIN_FILE, VAL_FILE and REWARD.
    """
    from verl_ext.launch.native import use_one_arena

    use_one_arena()
    from verl_ext.launch.train import train

    with _short_errors():
        train(algorithm, overrides or [], dry_run)


@app.command()
def data(
    file: Annotated[
        str, typer.Argument(help="Parquet, JSON Lines, JSON, CSV, TSV, xlsx, a folder or a hub name.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for train.parquet and val.parquet.")],
    val_file: Annotated[str | None, typer.Option(help="Validate on this, and hold nothing out.")] = None,
    val_fraction: Annotated[
        float | None, typer.Option(help="The share to hold out, or 0. The default is 0.1, up to 200 prompts.")
    ] = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    no_answers: Annotated[bool, typer.Option("--no-answers", help="Your reward needs none.")] = False,
    sheet: Annotated[
        str | None, typer.Option(help="Which sheet of a workbook, or list of a JSON file.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Of a file not in UTF-8, UTF-16 or Windows-1252.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(envvar="MODEL_PATH", help="Whose tokens to count. The default is the CPU's model."),
    ] = None,
    max_prompt_length: Annotated[
        int | None, typer.Option(min=1, help="Drop prompts with more tokens.")
    ] = None,
    no_tokens: Annotated[bool, typer.Option("--no-tokens", help="Count no tokens, which is faster.")] = False,
) -> None:
    """Put your problems into verl's columns, and say what was understood."""
    from verl_ext.catalog import default_cpu_model
    from verl_ext.data.columns import Reading
    from verl_ext.launch.report import show_rows
    from verl_ext.launch.terminal import plain_console
    from verl_ext.launch.user_data import prepare_to_folder

    with _short_errors():
        reading = Reading(prompt_column, answer_column, not no_answers, sheet, encoding)
        tokenizer = None if no_tokens else model or default_cpu_model()
        rows = prepare_to_folder(file, out, val_file, val_fraction, reading, tokenizer, max_prompt_length)
        show_rows(plain_console(), rows)


@app.command()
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
    from verl_ext.launch.study import Options, run_study

    with _short_errors():
        run_study(file, Options(overrides or (), scale, seeds, out, record, jobs, job_server, dry_run))


@app.command()
def compare(
    runs: Annotated[
        list[str],
        typer.Argument(help="Run folders, verl's .jsonl logs, or folders of them. ARM=PATH names an arm."),
    ],
    primary: Annotated[str | None, typer.Option(help="The metric for the verdict.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The arm to compare with. The default is the first.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="What to print.")] = Format.table,
    out: Annotated[
        Path | None, typer.Option(help="Also write report.html, .md, .json and .png here.")
    ] = None,
) -> None:
    """Say what differs between runs, and whether it helped."""
    from verl_ext.launch.terminal import plain_console
    from verl_ext.runs import comparison, loading, report

    with _short_errors():
        result = comparison.compare(loading.load_runs(runs), primary, baseline)
        if form is Format.table:
            report.print_report(result, plain_console())
        else:
            make = {Format.markdown: report.markdown, Format.json: report.as_json, Format.html: report.page}
            typer.echo(make[form](result), nl=False)
        if out is not None:
            typer.echo(f"\nReport: {', '.join(map(str, report.write_reports(result, out)))}", err=True)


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
