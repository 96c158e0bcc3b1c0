"""Start Ray's workers as copies of one process that has already imported verl.

A run has about ten workers, and each would spend ten seconds and 400 MB on the same imports. Ray runs
`fork_client.py` in place of Python (its `py_executable` setting), and the client asks this server for a copy.
"""

import gc
import json
import os
import runpy
import select
import shlex
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from ray._private import ray_constants

from verl_ext.common.swapping import swap
from verl_ext.launch.processes import fork_client

_POLL_SECONDS = 0.1
# Earlier versions read a worker's job and token settings at import, so a copy would have the wrong ones.
_FIRST_RAY = (2, 61)


def can_fork_workers() -> bool:
    return sys.platform == "linux" and tuple(map(int, version("ray").split(".")[:2])) >= _FIRST_RAY


@contextmanager
def fork_server(address: str, preload: Callable[[], None]) -> Iterator[str]:
    """Yield Ray's worker command. Whoever can reach the socket `address` can start a process."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(128)
        parent = os.getpid()
        server = os.fork()
        if server == 0:
            _exit_after(lambda: _serve(listener, parent, preload))
    try:
        yield shlex.join([sys.executable, "-I", "-S", fork_client.__file__, address])
    finally:
        with suppress(ChildProcessError):
            if os.waitpid(server, os.WNOHANG) == (0, 0):
                os.kill(server, signal.SIGKILL)
                os.waitpid(server, 0)


@contextmanager
def forked_setup(folder: str, command: str) -> Iterator[None]:
    """Have a Ray that starts here run its set-up script through the worker command too.

    That script comes before each worker, and would spend over half a second on importing Ray.
    """
    name = ray_constants.SETUP_WORKER_FILENAME
    words = [*shlex.split(command), str(Path(ray_constants.__file__).with_name("workers") / name)]
    # The raylet knows the script by its name. Ray joins that to its own folder, which a full path replaces.
    script = Path(folder, name)
    script.write_text(f"import os, sys\nos.execv({words[0]!r}, {words!r} + sys.argv[1:])\n", encoding="utf-8")
    with ExitStack() as stack:
        swap(stack, ray_constants, "SETUP_WORKER_FILENAME", str(script))
        yield


def _serve(listener: socket.socket, parent: int, preload: Callable[[], None]) -> None:
    # Ctrl-C must reach only the launcher, which ends the run in good order.
    os.setsid()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_DFL)
    gc.disable()
    # Preloading only saves time. A worker that needs a broken module will report it.
    with suppress(Exception):
        preload()
    # The collector would otherwise touch, and so copy, every page of every import in every worker.
    gc.freeze()
    gc.enable()
    workers: dict[socket.socket, int] = {}
    while os.getppid() == parent:
        for ready in select.select([listener, *workers], [], [], _POLL_SECONDS)[0]:
            if ready is not listener:
                # A client says nothing after its request, so Ray has ended it.
                os.kill(workers[ready], signal.SIGKILL)
                os.waitpid(workers.pop(ready), 0)
                ready.close()
                continue
            client = listener.accept()[0]
            pid = _fork_worker(client, [listener, client, *workers])
            if pid is not None:
                workers[client] = pid
        for client, pid in list(workers.items()):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                del workers[client]
                with client, suppress(OSError):
                    client.send(bytes([os.waitstatus_to_exitcode(status) % 256]))
    for pid in workers.values():
        os.kill(pid, signal.SIGKILL)


def _fork_worker(client: socket.socket, private: list[socket.socket]) -> int | None:
    streams = socket.recv_fds(client, 1, 3)[1]
    with client.makefile("rb") as file:
        request = file.readline()
    # Ray may have ended the client while it was still asking.
    pid = os.fork() if request.endswith(b"\n") else None
    if pid == 0:
        for inherited in private:
            inherited.close()
        _exit_after(lambda: _become_worker(json.loads(request), streams))
    for stream in streams:
        os.close(stream)
    return pid


def _become_worker(request: dict[str, Any], streams: list[int]) -> None:
    import numpy
    import torch

    for target, source in enumerate(streams):
        os.dup2(source, target)
        os.close(source)
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["environment"])
    # A new process would have done this as it imported torch and numpy.
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    numpy.random.seed()
    sys.argv = request["arguments"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """Do the work and exit, because a fork must never return into the launcher's code or its clean-up."""
    code = 1
    try:
        work()
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
