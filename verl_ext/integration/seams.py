"""What we lean on in verl, and whether the installed one still has it."""

import inspect
from functools import reduce
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from verl_ext.errors import UsageError

TESTED = "0.9.1"
_TRAINER = {
    "_build_replay_buffer": "",
    "_init_tokenizer": "",
    "_init_dataloader": "",
    "_load_checkpoint": "",
    "_fetch_one_gen_batch": "",
    "_balance_batch": "batch metrics logging_prefix keep_minibatch",
    "_compute_old_log_prob": "batch metrics",
    "_compute_ref_log_prob": "batch metrics",
    "_compute_advantage": "batch metrics",
    "_update_actor": "batch metrics",
    "_validate": "",
    "_val_metrics_update": None,
    "_dump_generations": "inputs outputs gts scores reward_extra_infos_dict dump_path",
    "_compute_metrics": None,
}
_ENGINE = {
    "_build_module": "",
    "_gradient_sync_context": "is_last_micro_batch",
    "train_batch": "data loss_function",
    "forward_backward_batch": "data loss_function forward_only",
    "prepare_model_inputs": "micro_batch",
    "prepare_model_outputs": "output output_args micro_batch logits_processor_func",
}
# By module, each name that we replace, override or write to, with its arguments where they matter.
SEAMS: dict[str, dict[str, str | None]] = {
    "verl.workers.utils.losses": {"ppo_loss": "config model_output data dp_group"},
    "verl.utils.metric.utils": {"Metric.aggregate_dp": "metric_lists"},
    "verl.utils.config": {"validate_config": None},
    "verl.utils.fsdp_utils": {"fsdp2_sharded_save_to_cpu": "model"},
    "verl.utils.tracking": {"Tracking.__init__": "project_name experiment_name default_backend config"},
    "verl.trainer.ppo.metric_utils": {"calc_maj_val": "data vote_key val_key"},
    "verl.trainer.ppo.v1.utils": {
        "compute_advantage_for_multi_trajectories": (
            "data batch_keys adv_estimator gamma lam num_repeat norm_adv_by_std_in_grpo config"
        )
    },
    "verl.experimental.agent_loop.agent_loop": {"AgentLoopWorker._compute_score": "outputs kwargs"},
    "verl.workers.config.actor": {"ActorConfig.__post_init__": ""},
    "verl.workers.rollout": {"base._ROLLOUT_REGISTRY": None, "replica.RolloutReplicaRegistry": None},
    "verl.workers.engine": {f"FSDPEngineWithLMHead.{name}": taken for name, taken in _ENGINE.items()},
    "verl.trainer.ppo.v1": {
        **{f"PPOTrainer.{name}": taken for name, taken in _TRAINER.items()},
        "replay_buffer.ReplayBuffer._select_prompt_uids": "partition_id sampleable_keys batch_size",
        "replay_buffer.ReplayBufferAsync._has_enough_samples": (
            "global_steps partition_id batch_size sampleable_keys"
        ),
    },
}
# What this process has found, each in a sentence.
MOVED: list[str] = []


def installed_version() -> str:
    try:
        return version("verl")
    except PackageNotFoundError:
        return "of an unknown version"


def moved_in(module: ModuleType) -> str | None:
    for name, expected in SEAMS.get(module.__name__, {}).items():
        try:
            found = reduce(getattr, name.split("."), module)
        except AttributeError:
            return f"{module.__name__}.{name} is gone"
        if expected is not None and callable(found):
            taken = [argument for argument in inspect.signature(found).parameters if argument != "self"]
            if taken != expected.split():
                return f"{module.__name__}.{name} takes ({', '.join(taken)})"
    return None


def check_version() -> list[str]:
    """Before a launch. Returns warnings."""
    if installed_version() == TESTED:
        return []
    require_seams()
    return [f"verl_ext is tested with verl {TESTED}, and this is verl {installed_version()}."]


def require_seams() -> None:
    """Our trainer needs them all."""
    for name in SEAMS:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            MOVED.append(f"{name} is gone")
    if MOVED:
        raise UsageError(
            f"In verl {installed_version()}, {MOVED[0]}. The launchers need that as it is in verl {TESTED}. "
            f"Run pip install verl=={TESTED}, or select the objective in your own verl script."
        )
