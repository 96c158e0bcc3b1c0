from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Format(str, Enum):
    table = "table"
    markdown = "markdown"
    json = "json"
    html = "html"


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
    from verl_ext.launch.display.terminal import plain_console
    from verl_ext.studies import comparison, report
    from verl_ext.studies.comparison.loading import load_runs

    result = comparison.compare(load_runs(runs), primary, baseline)
    if form is Format.table:
        report.print_report(result, plain_console())
    else:
        make = {Format.markdown: report.markdown, Format.json: report.as_json, Format.html: report.page}
        typer.echo(make[form](result), nl=False)
    if out is not None:
        typer.echo(f"\nReport: {', '.join(map(str, report.write_reports(result, out)))}", err=True)
