"""Every change to verl that no public seam allows. tests/integration/test_patches.py pins what each leans on.

Each patch runs as verl's module finishes importing. The replacements import our code only when they are
called, because ours may be the very module whose import brought verl's in.
"""

import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any


def _replace(module: ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    """Rebind a function, also where verl has already imported it by name."""
    stock = getattr(module, name)
    wraps(stock)(replacement)
    for holder_name, holder in list(sys.modules.items()):
        if holder_name.startswith("verl.") and vars(holder).get(name) is stock:
            setattr(holder, name, replacement)


def _exact_actor_loss(losses: ModuleType) -> None:
    """`ppo_loss` withholds the sampler's log-probabilities, and averages metrics without weights."""
    stock = losses.ppo_loss

    def ppo_loss(config: Any, model_output: Any, data: Any, dp_group: Any = None) -> Any:
        from verl_ext.integration.loss.actor import actor_loss

        return actor_loss(stock, config, model_output, data, dp_group)

    _replace(losses, "ppo_loss", ppo_loss)


def _weighted_metrics(metrics: ModuleType) -> None:
    """`Metric` has no weighted mean, and verl calls `aggregate_dp` on the base class, past any override."""
    stock = metrics.Metric.aggregate_dp

    @wraps(stock)
    def aggregate_dp(metric_lists: list[Any]) -> float:
        from verl_ext.integration.loss.metric import WindowMetric

        if metric_lists and isinstance(metric_lists[0], WindowMetric):
            return WindowMetric.over_ranks(metric_lists)
        return stock(metric_lists)

    metrics.Metric.aggregate_dp = staticmethod(aggregate_dp)


def _completed_config(config_utils: ModuleType) -> None:
    """verl's own scripts offer no hook between composing the config and starting the workers."""
    stock = config_utils.validate_config

    def validate_config(config: Any, *args: Any, **kwargs: Any) -> None:
        from verl_ext.integration.config.own_script import complete_and_check

        complete_and_check(config)
        stock(config, *args, **kwargs)

    _replace(config_utils, "validate_config", validate_config)


def _copied_old_policy(fsdp_utils: ModuleType) -> None:
    """The asynchronous trainer keeps its old policy with `.cpu()`, which copies no weight that is there."""
    stock = fsdp_utils.fsdp2_sharded_save_to_cpu

    def fsdp2_sharded_save_to_cpu(model: Any) -> Any:
        shards, spec = stock(model)
        for name, weight in model.named_parameters():
            if getattr(weight, "_local_tensor", weight).is_cpu:
                shards[name] = shards[name][0].clone(), shards[name][1]
        return shards, spec

    _replace(fsdp_utils, "fsdp2_sharded_save_to_cpu", fsdp2_sharded_save_to_cpu)


def _users_estimators_first(core_algos: ModuleType) -> None:
    """`register_adv_est` refuses a name that is taken, and a user's script may have had one of ours first."""
    stock = core_algos.register_adv_est

    def register_adv_est(name_or_enum: Any) -> Any:
        def register(function: Any) -> Any:
            from verl_ext.integration.loss.estimator import our_estimator

            name = getattr(name_or_enum, "value", name_or_enum)
            if our_estimator(core_algos.ADV_ESTIMATOR_REGISTRY.get(name)):
                del core_algos.ADV_ESTIMATOR_REGISTRY[name]
                print(f"verl_ext: the estimator {name} is now yours, and no longer verl_ext's.")
            return stock(name_or_enum)(function)

        return register

    _replace(core_algos, "register_adv_est", register_adv_est)


def _informed_estimators(trainer_utils: ModuleType) -> None:
    """The trainer knows trajectories for `grpo` alone, and gives no estimator the reward's components."""
    stock = trainer_utils.compute_advantage_for_multi_trajectories
    names = list(inspect.signature(stock).parameters)

    def compute_advantage_for_multi_trajectories(*args: Any, **kwargs: Any) -> Any:
        from verl_ext.integration.trainer.advantages import add_advantages

        return add_advantages(stock, **dict(zip(names, args, strict=False)), **kwargs)

    _replace(
        trainer_utils, "compute_advantage_for_multi_trajectories", compute_advantage_for_multi_trajectories
    )


def _prompt_mean_allowed(actor: ModuleType) -> None:
    """`ActorConfig` has its own list of aggregations, and each back end a subclass of it."""
    stock = actor.ActorConfig.__post_init__

    @wraps(stock)
    def post_init(self: Any) -> None:
        given = self.loss_agg_mode
        object.__setattr__(self, "loss_agg_mode", "token-mean" if given == "prompt-mean" else given)
        stock(self)
        object.__setattr__(self, "loss_agg_mode", given)

    actor.ActorConfig.__post_init__ = post_init


def _no_answer_is_no_vote(metric_utils: ModuleType) -> None:
    """The majority vote has no way to abstain."""
    stock = metric_utils.calc_maj_val

    def calc_maj_val(data: list[dict[str, Any]], vote_key: str, val_key: str) -> float:
        from verl_ext.integration.orders import NO_VOTE

        return stock([row for row in data if row[vote_key] != NO_VOTE] or data, vote_key, val_key)

    _replace(metric_utils, "calc_maj_val", calc_maj_val)


def _no_secrets_to_trackers(tracking: ModuleType) -> None:
    """The trainer hands its whole config, resolved, to wandb and the other trackers."""
    stock = tracking.Tracking.__init__

    @wraps(stock)
    def init(
        self: Any,
        project_name: str,
        experiment_name: str,
        default_backend: Any = "console",
        config: Any = None,
    ) -> None:
        from verl_ext.common.secrets import without_secrets

        safe = without_secrets(config) if isinstance(config, dict) else config
        stock(self, project_name, experiment_name, default_backend, safe)

    tracking.Tracking.__init__ = init


def _answer_for_the_reward(agent_loop: ModuleType) -> None:
    """A reward manager gets no response mask, and decodes without the special tokens that mark thinking."""
    stock = agent_loop.AgentLoopWorker._compute_score

    @wraps(stock)
    async def compute_score(self: Any, outputs: list[Any], kwargs: dict[str, Any]) -> None:
        if "run_dir" in self.config.get("verl_ext", {}):
            from verl_ext.integration.rollout.grading import with_answer

            # verl grades a trajectory's last output.
            kwargs = await with_answer(self, outputs[-1], kwargs)
        await stock(self, outputs, kwargs)

    agent_loop.AgentLoopWorker._compute_score = compute_score


def _cpu_rollout(rollout: ModuleType) -> None:
    """Half of what a rollout engine needs is in a private table."""

    def replica_class() -> type:
        return import_module("verl_ext.cpu.replica").CpuReplica

    rollout.base._ROLLOUT_REGISTRY["cpu", "async"] = "verl_ext.cpu.replica.CpuRollout"
    rollout.replica.RolloutReplicaRegistry.register("cpu", replica_class)


def _private_queue(interface: ModuleType) -> None:
    """TransferQueue has one controller per Ray cluster, so two jobs would train on each other's rollouts."""
    from wrapt import ObjectProxy

    def in_this_job(options: dict[str, Any]) -> dict[str, Any]:
        return options | {"namespace": None} if os.environ.get("VERL_EXT_PRIVATE_QUEUE") == "1" else options

    class Ray(ObjectProxy):
        def get_actor(self, name: str, **options: Any) -> Any:
            return self.__wrapped__.get_actor(name, **in_this_job(options))

    class Controller(ObjectProxy):
        def options(self, **options: Any) -> Any:
            return self.__wrapped__.options(**in_this_job(options))

    for name, proxy in (("ray", Ray), ("TransferQueueController", Controller)):
        setattr(interface, name, proxy(getattr(interface, name)))


def _private_weight_socket(transfer: ModuleType) -> None:
    """Weights reach vLLM by a socket in /tmp named for the job's id, which is 1 in every new Ray."""

    def move_socket(end: Any) -> None:
        stock = end.__init__

        @wraps(stock)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            if folder := os.environ.get("VERL_EXT_SOCKET_DIR"):
                self.zmq_handle = self.zmq_handle.replace("ipc:///tmp/", f"ipc://{folder}/")

        end.__init__ = init

    move_socket(transfer.BucketedWeightSender)
    move_socket(transfer.BucketedWeightReceiver)


PATCHES = (
    ("verl.workers.utils.losses", _exact_actor_loss),
    ("verl.utils.metric.utils", _weighted_metrics),
    ("verl.utils.config", _completed_config),
    ("verl.utils.fsdp_utils", _copied_old_policy),
    ("verl.trainer.ppo.core_algos", _users_estimators_first),
    ("verl.trainer.ppo.v1.utils", _informed_estimators),
    ("verl.workers.config.actor", _prompt_mean_allowed),
    ("verl.trainer.ppo.metric_utils", _no_answer_is_no_vote),
    ("verl.utils.tracking", _no_secrets_to_trackers),
    ("verl.experimental.agent_loop.agent_loop", _answer_for_the_reward),
    ("verl.workers.rollout", _cpu_rollout),
    ("transfer_queue.interface", _private_queue),
    ("verl.workers.rollout.vllm_rollout.bucketed_weight_transfer", _private_weight_socket),
)
