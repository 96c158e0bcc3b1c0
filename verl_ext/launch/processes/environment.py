"""The variables that keep a run quiet and on this machine."""

import os
import secrets
import sys
from pathlib import Path

from verl_ext.launch.processes.native import keep_freed_memory, use_huge_pages
from verl_ext.launch.variables import Launch

# Libraries read these as they are imported. A user's own value is kept.
NO_TELEMETRY = {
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
# A product waits for its slowest thread, so whatever Ray's own processes take of one core costs both.
_RESTFUL = {
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}


def prepare_environment(launch: Launch) -> None:
    """Call before Ray or verl is imported."""
    for name, value in NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    # Or matplotlib makes a folder for its settings in the user's home.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("MPLCONFIGDIR", str(cache / "matplotlib"))
    # Ray's handler would end the launcher on SIGTERM before it could end its workers.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    if launch.on_cpu:
        os.environ["VERL_PLATFORM"] = "cpu"
        keep_freed_memory()
        use_huge_pages()
    if launch.cluster is None:
        os.environ.update(_LOCAL)
        # Ray keeps a record of every call, a megabyte a step, that only its dashboard and timeline read.
        if "ray_kwargs.timeline_json_file" not in launch.named:
            os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
        if launch.on_cpu:
            os.environ.update(_RESTFUL | dict(os.environ))
        # Where Ray asks for a token, it would otherwise store one in the user's home.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
