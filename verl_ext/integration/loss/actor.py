"""The actor's whole loss for one micro-batch, with metrics that are exact over the window."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import get_policy_loss_fn, kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.metric import AggregationType
from verl.workers.config import ActorConfig
from verl.workers.utils.padding import no_padding_2_padding, response_to_nested

from verl_ext.algorithms.diagnostics import token_metrics
from verl_ext.algorithms.objectives import OBJECTIVES
from verl_ext.algorithms.tokens import Tokens
from verl_ext.algorithms.window import Window
from verl_ext.integration.loss.metric import WindowMetric
from verl_ext.integration.loss.policy import PolicyLoss, settings_of, thresholds_of
from verl_ext.integration.orders import OldPolicy, Orders

LossAndMetrics = tuple[Tensor, dict[str, Any]]

_FIELDS = {"response_mask", "advantages", "rollout_is_weights"}
_FIELDS |= {"old_log_probs", "rollout_log_probs", "ref_log_prob"}
# verl's losses whose clip is one of ours, so that the clip's metrics are defined for them too.
_SAME_CLIP = {"vanilla": "ppo_clip", "gpg": "reinforce"}
_NEED_THE_RATIO = {"ppo_kl", "probs_ratio", "grpo_would_clip_frac", "would_clip_and_low_prob_frac"}
_NEED_THE_OLD_POLICY = {"gen_kl_error", "policy_kl_error", "js_divergence_error"}
_NEED_THE_OLD_POLICY |= {"token_mult_prob_error", "sampling_importance_ratio"}


def actor_loss(
    stock: Callable[..., LossAndMetrics],
    config: ActorConfig,
    model_output: Mapping[str, Tensor],
    data: TensorDict,
    dp_group: Any = None,
) -> LossAndMetrics:
    """Ours for our objectives. Any other loss is still computed by `stock`, and only its metrics change."""
    padded = data.select(*(field for field in _FIELDS if field in data)).to_padded_tensor()
    log_prob = no_padding_2_padding(model_output["log_probs"], data)
    orders = Orders.of(data)
    padded.update(made := _made_here(padded, log_prob.detach().float(), orders))
    tokens = Tokens.clean(
        log_prob,
        padded["old_log_probs"],
        padded["advantages"],
        padded["response_mask"],
        padded.get("rollout_is_weights", None),
        padded.get("rollout_log_probs", None),
    )
    policy_loss = get_policy_loss_fn(config.policy_loss.get("loss_mode", "vanilla"))
    if not isinstance(policy_loss, PolicyLoss):
        data.update({name: response_to_nested(rows, data["response_mask"]) for name, rows in made.items()})
        loss, stock_metrics = stock(config, model_output, data, dp_group)
        metrics = _corrected_metrics(stock_metrics, tokens, config)
        return loss, {"actor/pg_loss": metrics["actor/pg_loss"]} if orders.silent else metrics

    counts = data["batch_num_tokens"], data["global_batch_size"], data["dp_size"]
    window = Window(*counts, config.loss_scale_factor)
    loss, values = policy_loss.evaluate(tokens, config, window, config.loss_agg_mode)
    if orders.silent:
        values = {}
    elif not orders.ratios_known:
        hooked = config.policy_loss.get("weight_hook") is not None
        values = _without_old_policy(values, orders.old_policy, hooked)
    metrics = _over_tokens(values, tokens) | {"actor/pg_loss": WindowMetric.share(loss)}

    if (entropy := model_output.get("entropy")) is not None:
        entropy = no_padding_2_padding(entropy, data).to(loss.dtype)
        entropy_loss = window.token_share(entropy, tokens.mask, config.loss_agg_mode)
        loss = loss - config.entropy_coeff * entropy_loss
        metrics["actor/entropy_loss"] = WindowMetric.share(entropy_loss)
    if config.use_kl_loss:
        reference = torch.where(tokens.mask, padded["ref_log_prob"].to(loss.dtype), 0)
        divergence = kl_penalty(tokens.log_prob, reference, config.kl_loss_type)
        kl_loss = window.token_share(divergence, tokens.mask, config.loss_agg_mode)
        loss = loss + config.kl_loss_coef * kl_loss
        metrics |= {"kl_loss": WindowMetric.share(kl_loss), "kl_coef": config.kl_loss_coef}
    return loss, metrics


def _made_here(padded: TensorDict, log_prob: Tensor, orders: Orders) -> dict[str, Tensor]:
    """The fields that verl's trainer makes from an old-policy pass, where there was none."""
    made = {} if orders.old_policy is OldPolicy.COMPUTED else {"old_log_probs": log_prob}
    if orders.weighting and "rollout_log_probs" in padded and (mask := padded["response_mask"]).any():
        gap = made.get("old_log_probs", padded["old_log_probs"]) - padded["rollout_log_probs"]
        made["rollout_is_weights"], _ = compute_rollout_correction_weights(gap, mask, *orders.weighting)
    return made


def _without_old_policy(values: dict[str, Tensor], source: OldPolicy, hooked: bool) -> dict[str, Tensor]:
    """Leave out what only the skipped pass could tell. The first window alone would always say r = 1."""
    unknown = _NEED_THE_RATIO | (set() if hooked else {"probs_ratio_clamped"})
    unknown |= _NEED_THE_OLD_POLICY if source is OldPolicy.UNUSED else set()
    return {name: value for name, value in values.items() if _stem(name) not in unknown}


def _stem(name: str) -> str:
    return name.removeprefix("actor/").removesuffix("_min").removesuffix("_max")


def _over_tokens(values: Mapping[str, Tensor], tokens: Tokens) -> dict[str, Any]:
    kept, given = tokens.lengths.sum(), tokens.response_mask.sum()
    return {
        name: WindowMetric.over_tokens(name, value, given if name == "actor/nonfinite_frac" else kept)
        for name, value in values.items()
    }


@torch.no_grad()
def _corrected_metrics(stock_metrics: dict[str, Any], tokens: Tokens, config: ActorConfig) -> dict[str, Any]:
    """Weigh a foreign loss's micro-batch means by their tokens, and add the metrics that it lacks."""
    name = config.policy_loss.get("loss_mode", "vanilla")
    twin = OBJECTIVES.get(_SAME_CLIP.get(name, name.removeprefix("verl_")))
    terms = None if twin is None else twin.terms(tokens, settings_of(twin, config))
    added = token_metrics(tokens, terms, thresholds_of(config))
    metrics = _over_tokens({f"actor/{key}": value for key, value in added.items()}, tokens)
    count = tokens.response_mask.sum()
    for key, metric in stock_metrics.items():
        is_mean = getattr(metric, "aggregation", None) is AggregationType.MEAN
        metrics[key] = WindowMetric.over_tokens(key, metric.aggregate(), count) if is_mean else metric
    return metrics
