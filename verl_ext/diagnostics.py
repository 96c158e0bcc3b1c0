"""One micro-batch's metrics: token means, minima and maxima, left on the device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_ext.objectives import Terms
from verl_ext.tokens import LOG_RATIO_LIMIT, Tokens, bounded_exp


@dataclass(frozen=True)
class Thresholds:
    """Where GRPO would clip the ratio, and what counts as an unlikely token."""

    would_clip_low: float = 0.8
    would_clip_high: float = 1.2
    low_prob_threshold: float = 0.05


@torch.no_grad()
def token_metrics(tokens: Tokens, terms: Terms | None, thresholds: Thresholds) -> dict[str, Tensor]:
    """Every metric that the inputs define. The clip metrics need the objective's `terms`."""
    over = _Unmasked(tokens)
    ratio, advantages = tokens.ratio, tokens.advantages
    would_clip = torch.where(
        advantages > 0, ratio > thresholds.would_clip_high, ratio < thresholds.would_clip_low
    )
    would_clip &= advantages != 0
    unlikely = tokens.old_log_prob < math.log(thresholds.low_prob_threshold)
    given = tokens.response_mask.count_nonzero()
    metrics = {
        "ppo_kl": -over.mean(tokens.log_ratio),
        **over.spread("probs_ratio", ratio),
        "grpo_would_clip_frac": over.share(would_clip),
        "would_clip_and_low_prob_frac": over.share(would_clip & unlikely),
        "nonfinite_frac": (given - over.count) / given.clamp(min=1),
    }
    if terms is not None:
        metrics["pg_clipfrac"] = over.share(terms.clipped)
        metrics["pg_clipfrac_lower"] = over.share(terms.clipped_lower)
        metrics |= over.spread(
            "probs_ratio_clamped", ratio if terms.clamped_ratio is None else terms.clamped_ratio
        )
    if tokens.sampler_log_prob is not None:
        metrics |= {
            name: over.mean(values) for name, values in _mismatch(tokens, tokens.sampler_log_prob).items()
        }
    return metrics


def _mismatch(tokens: Tokens, sampler_log_prob: Tensor) -> dict[str, Tensor]:
    """Per token, how far the sampler is from the policy that it stood in for."""
    gap = (tokens.old_log_prob - sampler_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    # M − b, where M = log((eᵒ + eᵇ) / 2)
    mixture = (gap.expm1() / 2).log1p()
    return {
        "gen_kl_error": _k3(gap),
        "policy_kl_error": _k3(-gap),
        "js_divergence_error": (_k3(gap - mixture) + _k3(-mixture)) / 2,
        "token_mult_prob_error": gap.abs().exp(),
        "sampling_importance_ratio": gap.exp(),
        "approx_entropy": -bounded_exp(tokens.log_prob - sampler_log_prob) * tokens.log_prob,
    }


def _k3(x: Tensor) -> Tensor:
    return x.expm1() - x


class _Unmasked:
    """Reductions over the unmasked tokens. With none, a mean is 0 and an extreme ratio is 1."""

    def __init__(self, tokens: Tokens) -> None:
        self.mask = tokens.mask
        self.count = tokens.lengths.sum()
        self.divisor = self.count.clamp(min=1).to(tokens.log_prob.dtype)

    def mean(self, values: Tensor) -> Tensor:
        return torch.where(self.mask, values, 0).sum() / self.divisor

    def share(self, flags: Tensor | None) -> Tensor:
        if flags is None:
            return torch.zeros_like(self.divisor)
        return (flags & self.mask).count_nonzero() / self.divisor

    def spread(self, name: str, ratios: Tensor) -> dict[str, Tensor]:
        lowest = torch.where(self.mask, ratios, torch.inf).amin()
        highest = torch.where(self.mask, ratios, -torch.inf).amax()
        return {
            name: self.mean(ratios),
            f"{name}_min": torch.where(self.count > 0, lowest, 1),
            f"{name}_max": torch.where(self.count > 0, highest, 1),
        }
