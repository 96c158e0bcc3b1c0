"""Keep the terminal for ourselves, and send what every library prints to a file."""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from wrapt import ObjectProxy

from verl_ext.common.secrets import redact
from verl_ext.errors import RunFailed


def plain_console(file: IO[str] | None = None) -> Console:
    """Paths and model output are shown as they are, never read as markup."""
    console = Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)
    # rich asks the standard streams for the width, and they may lead to a log.
    on_screen = console.is_terminal and console.file.isatty()
    console.width = (os.get_terminal_size(console.file.fileno()).columns or 80) if on_screen else 200
    return console


def show_rows(console: Console, rows: Iterable[tuple[str, object]]) -> None:
    for label, text in rows:
        console.print(f"  {label:<13} {text}".replace("\n", "\n" + " " * 16))


@contextmanager
def interruptible(way_on: str) -> Iterator[None]:
    """SIGTERM and a closed terminal act as Ctrl-C does. Under nohup the latter stays ignored."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    sys.unraisablehook = _repeat_interrupt
    try:
        yield
    except KeyboardInterrupt:
        raise RunFailed(f"Stopped. {way_on}", exit_code=130) from None


def _repeat_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an interrupt that comes during a finalizer or a fork's hooks, so send it again."""
    if lost.exc_type in (KeyboardInterrupt, SystemExit):
        again = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM))
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(lost)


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
            # A child process, such as a reward's on trial, has written past our streams.
            log.write(redact(self._held.read().decode(errors="replace")).encode())


class _Redacting(ObjectProxy):
    """verl prints its whole config, and Ray hands what its workers print to this process's streams."""

    def write(self, text: str) -> int:
        self.__wrapped__.write(redact(text) if isinstance(text, str) else text)
        return len(text)


@contextmanager
def captured_chatter() -> Iterator[Chatter]:
    """Works on the file descriptors, which native code and child processes write to as well."""
    out = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace")
    with out, os.fdopen(os.dup(2), "w") as err, tempfile.TemporaryFile() as held:
        try:
            with redirect_stdout(_Redacting(sys.stdout)), redirect_stderr(_Redacting(sys.stderr)):
                yield Chatter(plain_console(_Redacting(out)), held)
        finally:
            _redirect(out.fileno(), err.fileno())


def _redirect(out: int, err: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        # The log's disk may be full.
        with suppress(OSError):
            stream.flush()
    os.dup2(out, 1)
    os.dup2(err, 2)
