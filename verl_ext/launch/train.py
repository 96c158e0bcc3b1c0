"""`verl-ext train`, step by step. Modules that import verl are imported only once the environment is set."""

import copy
import os
import platform
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from verl_ext.errors import RunFailed, UsageError
from verl_ext.launch.failure import explain_failure
from verl_ext.launch.fork_server import can_fork_workers, fork_server
from verl_ext.launch.machine import check_machine
from verl_ext.launch.memory import check_memory
from verl_ext.launch.model import count_parameters, local_model
from verl_ext.launch.native import shorten_spinning
from verl_ext.launch.ray_setup import place, prepare_environment, ray_session
from verl_ext.launch.report import show_progress, show_result, show_rows
from verl_ext.launch.reward_trial import try_reward
from verl_ext.launch.terminal import Chatter, captured_chatter, stop_on_signals
from verl_ext.launch.user_data import UserData, prepare_for_run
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


class Checked(NamedTuple):
    config: DictConfig
    warnings: list[str]
    data: UserData


def train(algorithm: str, arguments: Sequence[str], dry_run: bool) -> None:
    shorten_spinning()
    stop_on_signals()
    try:
        _train(algorithm, arguments, dry_run)
    except KeyboardInterrupt:
        raise RunFailed(
            "Stopped. The same command goes on from the last checkpoint.", exit_code=130
        ) from None


def _train(algorithm: str, arguments: Sequence[str], dry_run: bool) -> None:
    with captured_chatter() as chatter, ExitStack() as stack:
        gpus = count_gpus()
        launch = read_launch(algorithm, arguments, os.environ, gpus)
        prepare_environment(launch)
        from verl_ext.integration.job import import_worker_modules
        from verl_ext.integration.plain_command import plain_command
        from verl_ext.integration.plan import describe_plan

        can_fork = launch.on_cpu and launch.cluster is None and can_fork_workers() and not dry_run
        worker_command = stack.enter_context(fork_server(import_worker_modules)) if can_fork else None
        config, warnings, data = checked_config(launch, gpus, dry_run)
        console = chatter.console
        console.print(f"{algorithm}{', dry run' if dry_run else ''}")
        for label, text in describe_plan(config).items():
            show_rows(console, data.description if label == "data" and data.files else [(label, text)])
        for warning in warnings:
            console.print(warning)
        if dry_run:
            given = ", with files from verl-ext data in place of its data files" if data.files else ""
            console.print(f"\nThe same training as a plain verl command{given}:\n\n{plain_command(config)}")
        else:
            _run(
                config, data, launch, chatter, worker_command if config.verl_ext.get("fork_workers") else None
            )


def checked_config(launch: Launch, gpus: int, dry_run: bool, resuming: bool = True) -> Checked:
    """All the checks that a real start and a dry run share. `resuming` includes the folder's."""
    from verl_ext.cpu.platform import has_bfloat16
    from verl_ext.integration.compose import compose_config, plain
    from verl_ext.integration.preflight import preflight

    config = compose_config(launch.algorithm, launch.overrides, "bfloat16" if has_bfloat16() else "float32")
    warnings = preflight(config, by_key(launch.overrides))
    warnings += check_machine(config, launch, gpus, dry_run)
    data = prepare_for_run(config, launch, dry_run)
    warnings += try_reward(config, data)
    place(config, launch)
    if resuming:
        check_resumable(_folder(config), plain(config))
    return Checked(config, warnings, data)


def _run(
    config: DictConfig, data: UserData, launch: Launch, chatter: Chatter, worker_command: str | None
) -> None:
    from verl_ext.integration.compose import plain
    from verl_ext.integration.selection import describe_loss

    folder, console, job = _folder(config), chatter.console, copy.deepcopy(config)
    first, last = max(folder.whole_checkpoints(), default=0), config.trainer.total_training_steps
    if last is not None and first >= last:
        console.print(
            f"\nThis run has finished its {first} steps. For more, raise trainer.total_training_steps."
        )
        show_result(console, folder)
        return
    if folder.path.exists():
        # Said first: the memory that another run on this folder holds is not the user's problem.
        with folder.lock():
            pass
    if launch.cluster is None:
        model = config.actor_rollout_ref.model
        check_memory(config, parameters := count_parameters(str(model.path)))
        job.actor_rollout_ref.model.path = local_model(config)
        if parameters is None:
            check_memory(config, count_parameters(job.actor_rollout_ref.model.path))
    with folder.lock():
        try:
            folder.drop_unfinished_checkpoint()
            folder.write_config(plain(config), _versions())
            # The trainer does too, for a plain verl command. Here it keeps dropped steps off the terminal.
            first = folder.rewind() or 0
            chatter.send_to(folder.log_file)
            print(f"verl_ext: {describe_loss(config)}", flush=True)
        except OSError as error:
            raise UsageError(f"Cannot write to {folder.path}: {error.strerror}. Free some space.") from None
        data.write()
        console.print(f"\nGoing on from step {first}." if first else "")
        with show_progress(console, folder, first, last):
            _run_job(job, launch, folder, worker_command)
        show_result(console, folder)


def _run_job(job: DictConfig, launch: Launch, folder: RunFolder, worker_command: str | None) -> None:
    from verl_ext.integration.job import run_job

    log_start = folder.log_file.stat().st_size
    try:
        with ray_session(job, launch, worker_command):
            run_job(job)
    # Ray turns SIGTERM into SystemExit.
    except (KeyboardInterrupt, SystemExit):
        raise RunFailed(f"Stopped. {_how_to_go_on(folder)}", exit_code=130) from None
    except Exception as error:
        cause = explain_failure(error, folder, log_start)
        folder.drop_unfinished_checkpoint()
        with suppress(OSError):
            traceback.print_exc()
        raise RunFailed(f"{cause}\n{_how_to_go_on(folder)}") from error
    finally:
        with suppress(OSError):
            if metrics := folder.read_metrics():
                plot_curves(metrics, folder.plot_file)


def _how_to_go_on(folder: RunFolder) -> str:
    return f"The same command goes on from step {max(folder.whole_checkpoints(), default=0)}."


def _folder(config: DictConfig) -> RunFolder:
    return RunFolder(Path(config.verl_ext.run_dir), Path(config.trainer.default_local_dir))


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _versions() -> dict[str, str]:
    installed = {(package.name or "").lower().replace("_", "-"): package for package in distributions()}
    return {"python": platform.python_version()} | {
        name: installed[name].version for name in sorted(_PACKAGES & installed.keys())
    }
