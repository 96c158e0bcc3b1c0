"""LUSPO, as in TRL: GSPO's sequence loss times the sequence's length, averaged over sequences."""

from verl_ext.algorithms.objectives.clipping import ratio_bounds
from verl_ext.algorithms.objectives.definition import Terms, objective
from verl_ext.algorithms.objectives.gspo import gspo
from verl_ext.algorithms.tokens import Tokens


@objective("luspo", aggregation="seq-mean-token-sum", describe=ratio_bounds, zero_without_advantage=True)
def luspo(tokens: Tokens, *, clip_ratio_low: float = 2e-3, clip_ratio_high: float = 2.5e-3) -> Terms:
    return gspo(tokens, clip_ratio_low=clip_ratio_low, clip_ratio_high=clip_ratio_high)
