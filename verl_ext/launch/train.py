"""`verl-ext train`, step by step. Modules that import verl are imported only once the environment is set."""

import copy
import os
import platform
import signal
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path

from omegaconf import DictConfig

from verl_ext.errors import RunFailed
from verl_ext.launch.failure import explain_failure
from verl_ext.launch.fork_server import can_fork_workers, fork_server
from verl_ext.launch.machine import check_machine
from verl_ext.launch.model import local_model
from verl_ext.launch.native import shorten_spinning
from verl_ext.launch.ray_setup import place, prepare_environment, ray_session
from verl_ext.launch.report import show_progress, show_result, show_rows
from verl_ext.launch.terminal import Chatter, captured_chatter
from verl_ext.launch.variables import Launch, read_launch
from verl_ext.overrides import by_key
from verl_ext.runs.curves import plot_curves
from verl_ext.runs.folder import RunFolder
from verl_ext.runs.resume import check_resumable

_PACKAGES = {
    "verl-ext",
    "verl",
    "torch",
    "transformers",
    "ray",
    "transferqueue",
    "vllm",
    "sglang",
    "megatron-core",
}


def train(algorithm: str, arguments: Sequence[str], dry_run: bool) -> None:
    shorten_spinning()
    with captured_chatter() as chatter, ExitStack() as stack:
        gpus = _count_gpus()
        launch = read_launch(algorithm, arguments, os.environ, gpus)
        prepare_environment(launch)
        from verl_ext.integration.job import import_worker_modules
        from verl_ext.integration.plain_command import plain_command
        from verl_ext.integration.plan import describe_plan

        can_fork = launch.on_cpu and launch.cluster is None and can_fork_workers() and not dry_run
        worker_command = stack.enter_context(fork_server(import_worker_modules)) if can_fork else None
        config, warnings = checked_config(launch, gpus, dry_run)
        console = chatter.console
        console.print(f"{algorithm}{', dry run' if dry_run else ''}")
        show_rows(console, describe_plan(config))
        for warning in warnings:
            console.print(warning)
        if dry_run:
            console.print(f"\nThe same training as a plain verl command:\n\n{plain_command(config)}")
        else:
            _run(config, launch, chatter, worker_command if config.verl_ext.get("fork_workers") else None)


def checked_config(launch: Launch, gpus: int, dry_run: bool) -> tuple[DictConfig, list[str]]:
    """The config and its warnings, after all the checks that a real start and a dry run share."""
    from verl_ext.cpu.platform import has_bfloat16
    from verl_ext.integration.compose import compose_config, plain
    from verl_ext.integration.preflight import preflight

    config = compose_config(launch.algorithm, launch.overrides, "bfloat16" if has_bfloat16() else "float32")
    warnings = preflight(config, by_key(launch.overrides))
    warnings += check_machine(config, launch, gpus, dry_run)
    place(config, launch)
    check_resumable(_folder(config), plain(config))
    return config, warnings


def _run(config: DictConfig, launch: Launch, chatter: Chatter, worker_command: str | None) -> None:
    from verl_ext.integration.compose import plain
    from verl_ext.integration.job import run_job
    from verl_ext.integration.selection import describe_loss

    folder, console, job = _folder(config), chatter.console, copy.deepcopy(config)
    if launch.cluster is None:
        job.actor_rollout_ref.model.path = local_model(config)
    with folder.lock():
        first, last = max(folder.whole_checkpoints(), default=0), config.trainer.total_training_steps
        if last is not None and first >= last:
            console.print(
                f"\nThis run has finished its {first} steps. For more, raise trainer.total_training_steps."
            )
            show_result(console, folder)
            return
        console.print(f"\nGoing on from step {first}." if first else "")
        folder.write_config(plain(config), _versions())
        folder.rewind()
        chatter.send_to(folder.log_file)
        log_start = folder.log_file.stat().st_size
        print(f"verl_ext: {describe_loss(config)}", flush=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with ray_session(job, launch, worker_command), show_progress(console, folder, first, last):
                run_job(job)
        # Ray turns SIGTERM into SystemExit.
        except (KeyboardInterrupt, SystemExit):
            step = max(folder.whole_checkpoints(), default=0)
            raise RunFailed(f"Stopped. The same command goes on from step {step}.", exit_code=130) from None
        except Exception as error:
            traceback.print_exc()
            raise RunFailed(explain_failure(error, folder.log_file, log_start)) from error
        finally:
            if metrics := folder.read_metrics():
                plot_curves(metrics, folder.plot_file)
        show_result(console, folder)


def _folder(config: DictConfig) -> RunFolder:
    return RunFolder(Path(config.verl_ext.run_dir), Path(config.trainer.default_local_dir))


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _versions() -> dict[str, str]:
    installed = {(package.name or "").lower().replace("_", "-"): package for package in distributions()}
    return {"python": platform.python_version()} | {
        name: installed[name].version for name in sorted(_PACKAGES & installed.keys())
    }
