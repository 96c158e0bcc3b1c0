"""The Ray that a run uses: a quiet one of its own, or the user's cluster."""

import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from omegaconf import DictConfig, OmegaConf, open_dict

import verl_ext
from verl_ext.launch.machine import local_ranks
from verl_ext.launch.native import keep_freed_memory
from verl_ext.launch.variables import Launch
from verl_ext.overrides import by_key, flatten

# Libraries read these as they are imported. A user's own value is kept.
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LOCAL = {
    # Despite its name, this gives the node the address 127.0.0.1 on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "DIST_INIT_METHOD": "verlext://",
    # Idle workers started ahead of time lack the run's environment, and would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# verl reserves logical CPUs for its actors, however few cores there are.
_LOGICAL_CPUS_PER_RANK = 4
_SPARE_LOGICAL_CPUS = 32
_CPU_OBJECT_STORE_BYTES = 512 << 20


def prepare_environment(launch: Launch) -> None:
    """Call before Ray or verl is imported."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    # Or matplotlib makes a folder for its settings in the user's home.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("MPLCONFIGDIR", str(cache / "matplotlib"))
    # Ray's handler would end the launcher on SIGTERM before it could end its workers.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    if launch.on_cpu:
        os.environ["VERL_PLATFORM"] = "cpu"
        keep_freed_memory()
    if launch.cluster is None:
        os.environ.update(_LOCAL)
        # Ray keeps a record of every call, a megabyte a step, that only its dashboard and timeline read.
        if "ray_kwargs.timeline_json_file" not in by_key(launch.overrides):
            os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
        # Where Ray asks for a token, it would otherwise store one in the user's home.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def place(config: DictConfig, launch: Launch) -> None:
    """Say in the config where Ray is, and what it must offer."""
    run_dir = config.verl_ext.run_dir
    variables = {name: os.environ.get(name, value) for name, value in _NO_TELEMETRY.items()}
    for logger, name, folder in (
        ("tensorboard", "TENSORBOARD_DIR", f"{run_dir}/tensorboard"),
        ("wandb", "WANDB_DIR", run_dir),
    ):
        if logger in config.trainer.logger:
            variables[name] = os.environ.get(name, folder)
    settings: dict[str, Any] = {"address": launch.cluster or "local", "runtime_env": {"env_vars": variables}}
    if launch.cluster is None:
        ranks = local_ranks(config)
        settings |= {
            "include_dashboard": False,
            "num_cpus": _SPARE_LOGICAL_CPUS + _LOGICAL_CPUS_PER_RANK * ranks,
        }
        if launch.on_cpu:
            settings |= {"num_gpus": ranks, "object_store_memory": _CPU_OBJECT_STORE_BYTES}
            variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores() // ranks))
    _fill_in(config, settings)


@contextmanager
def ray_session(config: DictConfig, launch: Launch, worker_command: str | None) -> Iterator[None]:
    """Complete what `ray.init` gets for this one start, and afterwards end every process that it began."""
    import ray

    with _private_home(config, worker_command) if launch.cluster is None else _shipped_plugin(config):
        try:
            yield
        finally:
            # A second Ctrl-C must not leave workers behind.
            for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(stop, signal.SIG_IGN)
            # Listed first: once Ray's own processes are gone, their children are no longer ours to find.
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(started, timeout=1)


@contextmanager
def _private_home(config: DictConfig, worker_command: str | None) -> Iterator[None]:
    """Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless a file in the
    home directory tells it. So Ray's own processes get a home with that file, and the workers get the user's.
    """
    home = str(Path.home())
    # Ray puts sockets here, and their paths may not pass 107 bytes.
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) < 16 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="verl-ext-", dir=base, ignore_cleanup_errors=True) as private:
        Path(private, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        # Ray opens its own folder to every user.
        (sockets := Path(private, "sockets")).mkdir(mode=0o700)
        variables = {"HOME": home, "VERL_EXT_SOCKET_DIR": str(sockets)}
        _fill_in(
            config,
            {"_temp_dir": private, "runtime_env": {"env_vars": variables, "py_executable": worker_command}},
        )
        # It is a child too, and so is ended with the others.
        subprocess.Popen(
            [sys.executable, "-m", "verl_ext.launch.sweeper", str(os.getpid()), private],
            start_new_session=True,
        )
        # Packages installed with `pip --user` are found through the home directory too.
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ["HOME"] = private
        try:
            yield
        finally:
            os.environ["HOME"] = home


@contextmanager
def _shipped_plugin(config: DictConfig) -> Iterator[None]:
    """Every worker gets this very copy of the package, so the nodes need only verl."""
    runtime_env = config.ray_kwargs.ray_init.runtime_env
    modules = runtime_env.env_vars.get("VERL_USE_EXTERNAL_MODULES") or os.environ.get(
        "VERL_USE_EXTERNAL_MODULES"
    )
    with open_dict(runtime_env):
        runtime_env.py_modules = [*runtime_env.get("py_modules", []), str(Path(verl_ext.__file__).parent)]
        runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES = ",".join(filter(None, ("verl_ext.plugin", modules)))
    yield


def _fill_in(config: DictConfig, settings: Mapping[str, Any]) -> None:
    """Set the arguments of `ray.init` that the user has not."""
    for key, value in flatten(settings, "ray_kwargs.ray_init.").items():
        if OmegaConf.select(config, key) is None:
            OmegaConf.update(config, key, value, force_add=True)


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
