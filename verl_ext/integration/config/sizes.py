"""How many ranks do what, and whether the batch and the model can be split over them."""

from omegaconf import DictConfig, OmegaConf

from verl_ext.errors import UsageError
from verl_ext.integration.config.facts import ACTOR, ROLLOUT, is_async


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
    if not actor.use_dynamic_bsz and actor.ppo_micro_batch_size_per_gpu:
        share = f"a rank's sequences in an update ({rows} / ranks)", window // replicas
        for start in (f"{ACTOR}.ppo", f"{ROLLOUT}.log_prob", "actor_rollout_ref.ref.log_prob"):
            _divides(key := f"{start}_micro_batch_size_per_gpu", OmegaConf.select(config, key), *share)
    longest = config.data.max_prompt_length + config.data.max_response_length
    if actor.use_dynamic_bsz and actor.ppo_max_token_len_per_gpu * spread < longest:
        raise UsageError(
            f"{ACTOR}.ppo_max_token_len_per_gpu={actor.ppo_max_token_len_per_gpu} cannot hold one sequence. "
            f"Raise it to data.max_prompt_length + data.max_response_length, {longest}."
        )


def _divides(part: str, size: object, whole: str, total: int) -> None:
    if type(size) is not int or size < 1 or total % size:
        raise UsageError(f"{part} = {size} must divide {whole} = {total}. Change one of them.")
