"""Keep the terminal for ourselves, and send what every library prints to a file."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rich.console import Console


def plain_console(file: IO[str] | None = None) -> Console:
    """Paths and model output are shown as they are, never read as markup."""
    return Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Chatter:
    """Held back at first: a refusal or a dry run leaves no file behind."""

    def __init__(self, console: Console, held: IO[bytes]) -> None:
        self.console = console
        self._held = held
        _redirect(held.fileno(), held.fileno())

    def send_to(self, log_file: Path) -> None:
        with log_file.open("ab") as log:
            _redirect(log.fileno(), log.fileno())
            self._held.seek(0)
            shutil.copyfileobj(self._held, log)


@contextmanager
def captured_chatter() -> Iterator[Chatter]:
    """Works on the file descriptors, which native code and child processes write to as well."""
    out = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
    with out, os.fdopen(os.dup(2), "w") as err, tempfile.TemporaryFile() as held:
        try:
            yield Chatter(plain_console(out), held)
        finally:
            _redirect(out.fileno(), err.fileno())


def _redirect(out: int, err: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)
