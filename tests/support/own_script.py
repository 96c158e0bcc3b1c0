"""verl's own script on the tiny model, with and without one of our overrides."""

import itertools
import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from wrapt import when_imported

from support.cluster import quiet_home
from support.smoke import ACTOR, REPO, numbers, run_command

SAVINGS = "+verl_ext.use_savings=true"
STEPS = 3
MAIN_PPO = [sys.executable, "-c", "from support.own_script import main; main()"]
# With plain gradient descent, the weights move by the sum of the gradients.
DESCENT = (f"{ACTOR}.optim.optimizer=SGD", f"{ACTOR}.optim.lr=0.2", f"{ACTOR}.optim.weight_decay=0")
DESCENT += (f"{ACTOR}.optim.override_optimizer_config.fused=false",)
USUAL = (
    "algorithm.adv_estimator=grpo",
    f"{ACTOR}.policy_loss.loss_mode=vanilla",
    "actor_rollout_ref.rollout.n=4",
)


def run_script(tiny, folder, settings, *added, ranks=1):
    """`settings` go on top of what a laptop needs, and `added` at the end of the command as they are."""
    command = [*MAIN_PPO, *script_overrides(tiny, folder, settings, ranks), *added]
    return run_quietly(tiny, folder, command).ok()


def script_overrides(tiny, folder, settings, ranks=1, **variables):
    """Return what verl's own script needs to train the tiny model on a CPU, and to save in `folder`."""
    from support.planning import check
    from verl_ext.integration.config.plain_command import plain_overrides

    variables |= {"MODEL_PATH": str(tiny.model), "RUN_DIR": str(folder), "NGPUS_PER_NODE": str(ranks)}
    given = (
        *tiny.overrides(STEPS),
        "verl_ext.dtype=float32",
        "trainer.logger=[file]",
        *DESCENT,
        *USUAL,
        *settings,
    )
    ours = ("++verl_ext.", "VERL_ENGINE_VENDOR", "trainer_mode")
    config = check(*given, DEVICE="cpu", **variables).config
    return [word for word in plain_overrides(config) if not any(part in word for part in ours)]


def run_quietly(tiny, folder, command):
    """Run a command that ends in `MAIN_PPO`, whose file logger writes to `folder`."""
    logged = {"VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"), "PYTHONPATH": str(REPO / "tests")}
    folder.mkdir(exist_ok=True)
    with quiet_home() as quiet:
        environment = tiny.environment(folder, VERL_USE_EXTERNAL_MODULES=__name__, **quiet, **logged)
        return run_command(command, folder, environment)


def main():
    """Run `python -m verl.trainer.main_ppo`, but with forked workers, which saves a minute."""
    from verl_ext.launch.processes.environment import prepare_environment
    from verl_ext.launch.variables import read_launch

    launch = read_launch("gmpo", [], os.environ, 0)
    prepare_environment(launch)
    from verl_ext.integration.job import import_worker_modules
    from verl_ext.launch.processes.fork_server import forked_setup
    from verl_ext.launch.processes.ray_setup import local_ray

    with local_ray(launch, import_worker_modules) as local, ExitStack() as stack:
        if local.worker_command:
            stack.enter_context(forked_setup(local.folder, local.worker_command))
            sys.argv.append(f"+ray_kwargs.ray_init.runtime_env.py_executable='{local.worker_command}'")
        runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)


def _pin_order(trainer_base):
    """Make the mini-batches repeatable: verl takes responses in the order that they end, under random ids."""
    trainer, count = trainer_base.PPOTrainer, itertools.count()
    fetch, balance = trainer._fetch_one_gen_batch, trainer._balance_batch

    def _fetch_one_gen_batch(self):
        prompts = fetch(self)
        trainer_base.tu.assign_non_tensor_stack(
            prompts, "uid", [f"{next(count):08d}" for _ in range(len(prompts))]
        )
        return prompts

    def _balance_batch(self, batch, metrics, logging_prefix="global_seqlen", keep_minibatch=False):
        return balance(self, batch.select_keys(sorted(batch.keys)), metrics)

    trainer._fetch_one_gen_batch, trainer._balance_batch = _fetch_one_gen_batch, _balance_batch


if os.environ.get("VERL_USE_EXTERNAL_MODULES") == __name__:
    when_imported("verl.trainer.ppo.v1.trainer_base")(_pin_order)


def files_of(run):
    return sorted(path.relative_to(run.folder) for path in Path(run.folder).rglob("*"))


def assert_same_gradients(tiny, run, stock):
    from support.weights import final_weights, initial_weights, weights_at

    start = initial_weights(tiny)
    # The model's own files have no adapter.
    start = start if len(start) == len(final_weights(stock)) else weights_at(stock, 1)
    moved = (final_weights(stock) - start).norm()
    assert moved > 0.05
    assert (final_weights(run) - final_weights(stock)).norm() <= 1e-5 * moved


def assert_same_log(run, stock):
    """The savings' own metrics and each rank's token count may differ."""
    for ours, verls in zip(run.records, stock.records, strict=True):
        for data in (ours["data"], verls["data"]):
            for name in [name for name in data if name.startswith("savings/")]:
                del data[name]
        assert ours["data"].keys() == verls["data"].keys()
        expected = {name: value for name, value in numbers(verls).items() if "seqlen/balanced" not in name}
        actual = {name: ours["data"][name] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
