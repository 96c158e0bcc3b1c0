"""Find the files of a user's module and of all that it imports, without running any."""

import ast
import site
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# Their releases are known by their versions.
_FRAMEWORK = ("verl", "verl_ext")


def source_files(module: str) -> dict[str, Path]:
    """By their paths below the folder that they are imported from. Installed libraries are left out.

    `module` is a file or an import name. Imports inside functions count too.
    """
    folders = [Path(entry).resolve() for entry in sys.path]
    installed = (sys.prefix, sys.base_prefix, site.getuserbase())
    own_folders = [folder for folder in folders if not any(map(folder.is_relative_to, installed))]
    file = Path(module).expanduser()
    if file.suffix in (".py", ".yaml", ".yml", ".json"):
        pending = [(file.resolve().parent, file.resolve())] if file.is_file() else []
    else:
        pending = list(_find(module, folders))
    found: dict[str, Path] = {}
    while pending:
        root, file = pending.pop()
        name = file.relative_to(root).as_posix()
        if name not in found:
            found[name] = file
            for imported in _imports(file, name.split("/")[:-1]):
                # The user's own package may be an installed one.
                beside = root in own_folders or root not in folders or name.startswith(imported.split(".")[0])
                pending += _find(imported, [root, *own_folders] if beside else own_folders)
    return dict(sorted(found.items()))


def _find(module: str, folders: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """The files that importing it runs, each with the folder in which its package lies."""
    parts = module.split(".")
    if parts[0] in _FRAMEWORK or not all(part.isidentifier() for part in parts):
        return
    for size in range(1, len(parts) + 1):
        stem = "/".join(parts[:size])
        candidates = (
            (root, root / name) for root in folders for name in (f"{stem}/__init__.py", f"{stem}.py")
        )
        yield from [(root, file) for root, file in candidates if file.is_file()][:1]


def _imports(file: Path, package: list[str]) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes() if file.suffix == ".py" else "")
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            # What is imported may itself be a module.
            yield from (
                ".".join(filter(None, [*base, node.module, alias.name.strip("*")])) for alias in node.names
            )
