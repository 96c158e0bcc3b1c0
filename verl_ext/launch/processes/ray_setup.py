"""The Ray that a run uses: a quiet one of its own, or the user's cluster."""

import json
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
from omegaconf import DictConfig, OmegaConf, open_dict

import verl_ext
from verl_ext.common.overrides import flatten
from verl_ext.configs.settings import read_settings
from verl_ext.launch.machine import local_ranks
from verl_ext.launch.processes import sweeper
from verl_ext.launch.processes.environment import NO_TELEMETRY, cores
from verl_ext.launch.processes.fork_server import can_fork_workers, fork_server, forked_setup
from verl_ext.launch.variables import Launch

# verl reserves logical CPUs for its actors, however few cores there are.
_LOGICAL_CPUS_PER_RANK = 4
_SPARE_LOGICAL_CPUS = 32
_CPU_OBJECT_STORE_BYTES = 512 << 20


class LocalRay(NamedTuple):
    folder: str
    """A temporary folder that only this user can enter."""
    worker_command: str | None
    helpers: list[psutil.Process]
    """The processes that serve every job of this launcher, one after another."""


def place(config: DictConfig, launch: Launch) -> None:
    """Set Ray's address and resources in the config."""
    run_dir = read_settings(config).run_dir
    variables = {name: os.environ.get(name, value) for name, value in NO_TELEMETRY.items()}
    if "tensorboard" in config.trainer.logger:
        variables["TENSORBOARD_DIR"] = os.environ.get("TENSORBOARD_DIR", f"{run_dir}/tensorboard")
    if "wandb" in config.trainer.logger:
        variables["WANDB_DIR"] = os.environ.get("WANDB_DIR", run_dir)
    settings: dict[str, object] = {
        "address": launch.cluster or "local",
        "runtime_env": {"env_vars": variables},
    }
    if launch.cluster is None:
        ranks = local_ranks(config)
        cpus = _SPARE_LOGICAL_CPUS + _LOGICAL_CPUS_PER_RANK * ranks
        settings |= {"include_dashboard": False, "num_cpus": cpus}
        if launch.on_cpu:
            settings |= {"num_gpus": ranks, "object_store_memory": _CPU_OBJECT_STORE_BYTES}
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // ranks))
    _fill_in(config, settings)


@contextmanager
def local_ray(launch: Launch, preload: Callable[[], None]) -> Iterator[LocalRay | None]:
    """Prepare a local Ray, or yield None for a cluster. Enter it before any thread or torch operation."""
    if launch.cluster is not None:
        yield None
        return
    # Sockets go here, and their paths may not pass 107 bytes.
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp"
    private = tempfile.TemporaryDirectory(prefix="verl-ext-", dir=base, ignore_cleanup_errors=True)
    with private as folder, ExitStack() as stack:
        command = [sys.executable, "-m", sweeper.__name__, str(os.getpid()), folder]
        sweeping = stack.enter_context(subprocess.Popen(command, start_new_session=True))
        stack.callback(sweeping.kill)
        forks = launch.on_cpu and can_fork_workers()
        worker_command = stack.enter_context(fork_server(f"{folder}/fork", preload)) if forks else None
        yield LocalRay(folder, worker_command, psutil.Process().children())


@contextmanager
def ray_session(config: DictConfig, local: LocalRay | None, at_end: Callable[[], None]) -> Iterator[None]:
    """Complete the arguments of `ray.init`, and afterwards end every process that the job started."""
    home = str(Path.home())
    command = local.worker_command if local and read_settings(config).fork_workers else None
    if local is None:
        _ship_plugin(config.ray_kwargs.ray_init.runtime_env)
    else:
        _use_private_folder(config, local, home, command)
    try:
        with forked_setup(local.folder, command) if local and command else nullcontext():
            yield
    finally:
        at_end()
        os.environ["HOME"] = home
        # They are listed first, because the children of Ray's processes cannot be traced once those end.
        started = set(psutil.Process().children(recursive=True)) - set(local.helpers if local else ())
        ray.shutdown()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, timeout=1)


def _use_private_folder(config: DictConfig, local: LocalRay, home: str, command: str | None) -> None:
    # Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless a file in the
    # home directory tells it. So Ray's own processes get a home with that file, and workers get the user's.
    Path(local.folder, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    workers = {"env_vars": {"HOME": home, "VERL_EXT_SOCKET_DIR": local.folder}, "py_executable": command}
    # Ray opens its own folder to every user, so that folder goes inside the private one.
    _fill_in(config, {"_temp_dir": f"{local.folder}/ray", "runtime_env": workers})
    # Packages installed with `pip --user` are found through the home directory too.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = local.folder


def _ship_plugin(runtime_env: DictConfig) -> None:
    """Send this copy of the package to every worker, so that the nodes need only verl."""
    key = "VERL_USE_EXTERNAL_MODULES"
    modules = runtime_env.env_vars.get(key) or os.environ.get(key)
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    # Ray would otherwise refuse a key that a submitted job has too. This process has that job's values.
    os.environ.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")
    with open_dict(runtime_env):
        theirs = [*(job.get("py_modules") or []), *runtime_env.get("py_modules", [])]
        runtime_env.py_modules = [*theirs, str(Path(verl_ext.__file__).parent)]
        runtime_env.env_vars[key] = ",".join(filter(None, ("verl_ext.plugin", modules)))


def _fill_in(config: DictConfig, settings: Mapping[str, object]) -> None:
    """Set the arguments of `ray.init` that the user has not."""
    for key, value in flatten(settings, "ray_kwargs.ray_init.").items():
        if OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, value, force_add=True)
