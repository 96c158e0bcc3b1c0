"""Settings that a user gave, and that do nothing in this run, or not what they seem to."""

from collections.abc import Collection, Iterator

from omegaconf import DictConfig
from verl.trainer.ppo.utils import need_critic, need_reference_policy

from verl_ext.common.keys import did_you_mean, is_read
from verl_ext.common.overrides import ACTOR, ROLLOUT, first_of, within
from verl_ext.configs.catalog import choices
from verl_ext.configs.settings import read_settings
from verl_ext.integration.config.facts import PART_KEYS, is_async, selected_estimator, selected_objective

_GPU_ENGINES_OWN = "gpu_memory_utilization enforce_eager enable_chunked_prefill max_num_batched_tokens"
_GPU_ENGINES_OWN += " max_model_len quantization cudagraph_capture_sizes layered_summon"


def idle_settings(config: DictConfig, named: Collection[str]) -> Iterator[str]:
    estimator = selected_estimator(config)
    left = [key for key in named if not (estimator and key.removeprefix("algorithm.") in estimator.settings)]
    for applies, sections, reason in _idle_sections(config):
        if applies and (keys := [key for key in left if within(key, *sections)]):
            left = [key for key in left if key not in keys]
            yield f"no effect from {first_of(keys)}: {reason}."
    for key in left:
        if not is_read(key) and not choices(key):
            yield f"no effect from {key}, unless your own code reads it.{did_you_mean(key)}"
    yield from _surprises(config)


def _idle_sections(config: DictConfig) -> Iterator[tuple[object, Collection[str], str]]:
    actor, rollout, algorithm = (*map(config.actor_rollout_ref.get, ("actor", "rollout")), config.algorithm)
    yield not need_critic(config), ["critic"], f"the estimator {algorithm.adv_estimator} has no critic"
    yield not need_reference_policy(config), ["actor_rollout_ref.ref"], "no KL term needs a reference policy"
    term = [f"{ACTOR}.kl_loss_type", *[f"{ACTOR}.kl_loss_coef"] * bool(actor.kl_loss_coef)]
    yield not actor.use_kl_loss, term, f"{ACTOR}.use_kl_loss is false"
    penalty = ["algorithm.kl_ctrl", "algorithm.kl_penalty"]
    yield not algorithm.use_kl_in_reward, penalty, "algorithm.use_kl_in_reward is false"
    discounts = algorithm.adv_estimator in ("gae", "reinforce_plus_plus")
    yield not discounts, ["algorithm.gamma", "algorithm.lam"], f"{algorithm.adv_estimator} discounts nothing"
    others = [f"algorithm.{key}" for key in (*PART_KEYS, "norm_adv_by_std_in_grpo")]
    unread = others if selected_estimator(config) else [key for key in others if "gdpo" in key]
    yield True, unread, f"the estimator is {algorithm.adv_estimator}"
    correction = ["algorithm.rollout_correction.loss_type"]
    yield selected_objective(config), correction, f"the loss is {actor.policy_loss.loss_mode}"
    batches = ["algorithm.filter_groups.max_num_gen_batches"]
    yield True, batches, "the limit is verl_ext.max_batches_per_step"

    fixed = [f"{ACTOR}.ppo_micro_batch_size_per_gpu", f"{ACTOR}.ppo_micro_batch_size"]
    yield actor.use_dynamic_bsz, fixed, f"{ACTOR}.use_dynamic_bsz is true"
    yield not actor.use_dynamic_bsz, [f"{ACTOR}.ppo_max_token_len_per_gpu"], "micro-batches have a fixed size"
    checkpointing = ["actor_rollout_ref.model.enable_gradient_checkpointing"]
    yield actor.strategy == "megatron", checkpointing, "Megatron reads its own recompute_* keys"
    others = [f"{ROLLOUT}.engine_kwargs.{name}" for name in rollout.engine_kwargs if name != rollout.name]
    others += [f"{ROLLOUT}.{key}" for key in _GPU_ENGINES_OWN.split() if rollout.name == "cpu"]
    yield True, others, f"the rollout engine is {rollout.name}"
    yield not is_async(config), ["trainer.v1.separate_async"], "MODE is sync"

    model = config.reward.reward_model
    unused = [f"reward.reward_model.{key}" for key in model if key != "enable"]
    yield not model.enable, unused, "reward.reward_model.enable is false"
    length_penalty = ["reward.reward_kwargs.overlong_buffer_cfg", "reward.reward_kwargs.max_resp_len"]
    yield config.reward.reward_manager.name == "naive", length_penalty, "the reward manager is not dapo"
    own_function = "only verl's own graders use it. Set reward.custom_reward_function.path=null"
    ours = str(config.reward.custom_reward_function.path).startswith("pkg://verl_ext.")
    yield ours, ["reward.sandbox_fusion"], own_function


def _surprises(config: DictConfig) -> Iterator[str]:
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    if actor.use_kl_loss and actor.kl_loss_type in ("kl", "k1"):
        yield f"as a loss, kl_loss_type={actor.kl_loss_type} does nothing: its gradient averages 0. Use k3."
    if rollout.top_k == 1 and rollout.n > 1:
        yield f"with {ROLLOUT}.top_k=1 a prompt's samples are all equal, so nothing is learned."
    elif rollout.top_p < 1 or rollout.top_k > 0:
        yield (
            f"{ROLLOUT}.top_p or top_k truncates the sampler and not the actor. The two then differ even "
            "on-policy, and rollout correction and the mismatch metrics take that for an error."
        )
    longest = rollout.prompt_length + rollout.response_length
    if rollout.name != "cpu" and (rollout.max_model_len or longest) < longest:
        yield f"{ROLLOUT}.max_model_len={rollout.max_model_len} cuts responses short. They need {longest}."
    if rollout.multi_turn.enable and "single_turn" in rollout.agent.default_agent_loop:
        yield f"a row without an agent_name gets one turn. Set {ROLLOUT}.agent.default_agent_loop=tool_agent."
    if config.trainer.save_freq <= 0 and not read_settings(config).study:
        yield f"trainer.save_freq={config.trainer.save_freq} saves no checkpoint, not even of the last step."
