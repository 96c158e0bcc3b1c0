"""A comparison's reports."""

from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verl_ext.errors import refusing_os_errors
from verl_ext.studies.report.plots import save_plot, styles, svg_panels
from verl_ext.studies.report.sections import sections
from verl_ext.studies.report.text import as_json, markdown, print_report

__all__ = ["as_json", "markdown", "page", "print_report", "write_reports"]


def page(result: Mapping[str, Any]) -> str:
    templates = Environment(loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined)
    panels = {title: b64encode(svg).decode() for title, svg in svg_panels(result).items()}
    template = templates.get_template("page.html")
    return template.render(result=result, sections=sections(result), panels=panels, styles=styles(result))


def write_reports(result: Mapping[str, Any], folder: Path) -> list[Path]:
    files = {folder / "report.html": page, folder / "report.md": markdown, folder / "report.json": as_json}
    with refusing_os_errors(f"write the report to {folder}", "Choose another --out."):
        folder.mkdir(parents=True, exist_ok=True)
        for file, make in files.items():
            file.write_text(make(result), encoding="utf-8", errors="replace")
        save_plot(result, folder / "report.png")
    return [*files, folder / "report.png"]
