"""REINFORCE: L = −w·A·ℓ, with w = 1 unless a weight hook is set."""

from verl_ext.algorithms.objectives.definition import Terms, objective
from verl_ext.algorithms.tokens import Tokens
from verl_ext.algorithms.weights import BUILT_IN_HOOKS, hook_weights
from verl_ext.common.user_code import load_function
from verl_ext.errors import UsageError


def _bounds(weight_hook: str | None, weight_hook_low: float, weight_hook_high: float) -> str:
    if weight_hook is None:
        return "no ratio, no clip"
    if weight_hook in BUILT_IN_HOOKS:
        if not 0 <= weight_hook_low <= weight_hook_high:
            raise UsageError(
                "weight_hook_low and weight_hook_high are the bounds themselves: 0 ≤ low ≤ high."
            )
        return f"weighted by current / {weight_hook} policy in [{weight_hook_low:g}, {weight_hook_high:g}]"
    if ":" not in weight_hook:
        raise UsageError(f"weight_hook={weight_hook} is not known. Use sampler, old or FILE.py:FUNCTION.")
    load_function(weight_hook)
    return f"weighted by {weight_hook}"


def _uses_old_policy(weight_hook: str | None, **_: float) -> bool:
    return weight_hook not in (None, "sampler")


@objective("reinforce", describe=_bounds, zero_without_advantage=True, uses_old_policy=_uses_old_policy)
def reinforce(
    tokens: Tokens,
    *,
    weight_hook: str | None = None,
    weight_hook_low: float = 0.0,
    weight_hook_high: float = 2.0,
) -> Terms:
    if weight_hook is None:
        return Terms(-tokens.advantages * tokens.log_prob)
    weights, clipped = hook_weights(tokens, weight_hook, weight_hook_low, weight_hook_high)
    return Terms(-weights * tokens.advantages * tokens.log_prob, weights, clipped)
