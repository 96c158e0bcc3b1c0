"""The templates of our pages, in which every value stays text."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template


def page_template(path: str) -> Template:
    """`path` is within the package."""
    templates = Environment(loader=PackageLoader("verl_ext", "."), autoescape=True, undefined=StrictUndefined)
    return templates.get_template(path)


def is_our_page(file: Path, title: str) -> bool:
    """Whether one of our templates made the file, with a title that begins with `title`."""
    try:
        with file.open(encoding="utf-8", errors="replace") as text:
            head = text.read(1000)
    except OSError:
        return False
    return "content=\"default-src 'none';" in head and f"<title>{title}" in head
