"""Importance weights: the current-policy hook, and rollout-correction weights for whole sequences."""

import torch
from torch import Tensor

from verl_ext.algorithms.tokens import Tokens, bounded_exp
from verl_ext.common.user_code import load_function
from verl_ext.errors import UsageError

BUILT_IN_HOOKS = ("sampler", "old")


def hook_weights(tokens: Tokens, hook: str, low: float, high: float) -> tuple[Tensor, Tensor | None]:
    """The hook's weight for each token, without a gradient, and which of them were clipped.

    The built-in hooks are w = clip(exp(ℓ − b), low, high), and the same with o in place of b.
    Any other name is a user's `module:function`, which takes the tokens and returns the weights.
    """
    if hook not in BUILT_IN_HOOKS:
        weights = load_function(hook)(tokens)
        if not isinstance(weights, Tensor) or weights.shape != tokens.mask.shape:
            raise UsageError(f"weight_hook={hook} must return one weight per token, shape (rows, width).")
        return torch.where(tokens.mask, weights.detach(), 0), None
    reference = tokens.sampler_log_prob if hook == "sampler" else tokens.old_log_prob
    if reference is None:
        raise UsageError(
            "weight_hook=sampler needs the sampler's log-probabilities. "
            "Set actor_rollout_ref.rollout.calculate_log_probs=true, or use weight_hook=old."
        )
    ratio = bounded_exp(tokens.log_prob.detach() - reference)
    weights = ratio.clamp(low, high)
    return weights, weights != ratio


def log_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithms of the weights, 0 where a correction zeroed a token, and which tokens it kept."""
    kept = weights > 0
    return torch.where(kept, weights, 1).log(), kept


def sequence_weights(weights: Tensor) -> Tensor:
    """Each row's geometric mean over the tokens that are kept; 0 for a row that keeps none."""
    logs, kept = log_weights(weights)
    count = kept.sum(-1)
    return (logs.sum(-1) / count.clamp(min=1)).exp() * (count > 0)
