"""How many ranks do what, and whether the batch and the model can be split over them."""

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_reference_policy

from verl_ext.common.overrides import ACTOR, ROLLOUT
from verl_ext.errors import UsageError
from verl_ext.integration.config.facts import is_async


def training_ranks(config: DictConfig) -> int:
    return config.trainer.nnodes * config.trainer.n_gpus_per_node


def rollout_ranks(config: DictConfig) -> int:
    rollout = config.actor_rollout_ref.rollout
    return rollout.nnodes * rollout.n_gpus_per_node if is_async(config) else training_ranks(config)


def replica_size(rollout: DictConfig) -> int:
    """The ranks that hold one copy of the rollout's model."""
    copies = rollout.data_parallel_size
    return rollout.tensor_model_parallel_size * rollout.pipeline_model_parallel_size * copies


def sequence_parallel_size(config: DictConfig) -> int:
    """FSDP's, which verl takes from either of two keys, on the actor or the reference policy."""
    places = ("actor", "actor.fsdp_config", "ref", "ref.fsdp_config")
    keys = (f"actor_rollout_ref.{place}.ulysses_sequence_parallel_size" for place in places)
    return max(OmegaConf.select(config, key, default=1) for key in keys)


def model_parallel_size(config: DictConfig) -> int:
    if config.actor_rollout_ref.actor.strategy != "megatron":
        return sequence_parallel_size(config)
    sizes = config.actor_rollout_ref.actor.megatron
    return sizes.tensor_model_parallel_size * sizes.pipeline_model_parallel_size * sizes.context_parallel_size


def data_parallel_size(config: DictConfig) -> int:
    return training_ranks(config) // model_parallel_size(config)


def updates_per_rollout(config: DictConfig) -> int:
    actor = config.actor_rollout_ref.actor
    return config.data.train_batch_size // actor.ppo_mini_batch_size * actor.ppo_epochs


def check_sizes(config: DictConfig) -> None:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    ranks = "the training ranks (trainer.nnodes × trainer.n_gpus_per_node)", training_ranks(config)
    if actor.strategy == "megatron":
        sizes, spread = actor.megatron, actor.megatron.context_parallel_size
        name = f"TRAIN_TP × TRAIN_PP × context parallel size ({ACTOR}.megatron.*_parallel_size)"
        _divides(name, model_parallel_size(config), *ranks)
        experts = sizes.expert_model_parallel_size * sizes.pipeline_model_parallel_size
        experts *= sizes.expert_tensor_parallel_size or sizes.tensor_model_parallel_size
        name = f"TRAIN_EP × TRAIN_PP × expert tensor parallel size ({ACTOR}.megatron.expert_*)"
        _divides(name, experts, *ranks)
    else:
        spread = sequence_parallel_size(config)
        _divides(f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size", spread, *ranks)
    if (generating := rollout_ranks(config)) < 1:
        raise UsageError(
            "MODE=async needs a device to train on and another to generate on. Raise NGPUS_PER_NODE."
        )
    replica = replica_size(rollout)
    _divides(f"ROLLOUT_TP ({ROLLOUT}.tensor_model_parallel_size)", replica, "the rollout ranks", generating)

    mini_batch, replicas = f"{ACTOR}.ppo_mini_batch_size", data_parallel_size(config)
    _divides(mini_batch, actor.ppo_mini_batch_size, "data.train_batch_size", config.data.train_batch_size)
    rows, window = f"{mini_batch} × {ROLLOUT}.n", actor.ppo_mini_batch_size * rollout.n
    _divides("the data-parallel ranks", replicas, f"an update's sequences ({rows})", window)
    _check_micro_batches(config, spread, window // replicas)


def _check_micro_batches(config: DictConfig, spread: int, rows_of_a_rank: int) -> None:
    """Of each pass. `spread` is the number of ranks that share a sequence."""
    actor, rollout, ref = (config.actor_rollout_ref[name] for name in ("actor", "rollout", "ref"))
    if rollout.log_prob_use_dynamic_bsz != actor.use_dynamic_bsz:
        raise UsageError(f"{ROLLOUT}.log_prob_use_dynamic_bsz must equal {ACTOR}.use_dynamic_bsz. Remove it.")
    updates = 1 if is_async(config) else config.data.train_batch_size // actor.ppo_mini_batch_size
    passes = {
        f"{ACTOR}.ppo": (actor.use_dynamic_bsz, 1),
        f"{ROLLOUT}.log_prob": (actor.use_dynamic_bsz, updates),
    }
    if need_reference_policy(config):
        passes["actor_rollout_ref.ref.log_prob"] = ref.log_prob_use_dynamic_bsz, updates
    longest = config.data.max_prompt_length + config.data.max_response_length
    for start, (dynamic, windows) in passes.items():
        key = f"{start}_{'max_token_len' if dynamic else 'micro_batch_size'}_per_gpu"
        if (size := OmegaConf.select(config, key)) is None:
            raise UsageError(f"{key} is missing. Set it: verl's workers read no size for all ranks together.")
        if not dynamic:
            _divides(key, size, "a rank's sequences in that pass", rows_of_a_rank * windows)
        elif type(size) is not int or size * spread < longest:
            raise UsageError(
                f"{key}={size} cannot hold one sequence. "
                f"Raise it to data.max_prompt_length + data.max_response_length, {longest}."
            )


def _divides(part: str, size: object, whole: str, total: int) -> None:
    if type(size) is not int or size < 1 or total % size:
        raise UsageError(f"{part} = {size} must divide {whole} = {total}. Change one of them.")
