"""Which rows share an update, which rank gets them, and which of them each pass of the model needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

from omegaconf import DictConfig
from torch.nn.utils.rnn import pad_sequence

from verl_ext.configs.settings import Savings
from verl_ext.integration.config.facts import selected_estimator, selected_objective
from verl_ext.integration.loss.estimator import estimate
from verl_ext.integration.loss.policy import settings_of
from verl_ext.integration.orders import OldPolicy
from verl_ext.integration.trainer.rewards import ScoredRow
from verl_ext.packing.dealing import Row, deal_windows


@dataclass(frozen=True)
class Deal:
    rows_of_rank: list[list[int]]
    old_policy: dict[str, OldPolicy]
    """By key."""
    to_score: list[str]
    """The keys that the old-policy pass takes, rank after rank."""
    scores_all: bool
    metrics: dict[str, float]


class Windows:
    def __init__(self, config: DictConfig, savings: Savings, size: int) -> None:
        """`size` is the number of rows in an update."""
        self._savings, self._size, self._algorithm = savings, size, config.algorithm
        actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
        self._epochs, self._shuffled = actor.ppo_epochs, actor.shuffle
        fixed = rollout.log_prob_micro_batch_size_per_gpu
        self._micro_batch: int = 1 if rollout.log_prob_use_dynamic_bsz else fixed or 1
        self._estimator, objective = selected_estimator(config), selected_objective(config)
        reads_it = objective is None or objective.needs_old_policy(settings_of(objective, actor))
        self._later = OldPolicy.UNUSED if savings.old_policy_pass and not reads_it else OldPolicy.COMPUTED

    def trained(self, keys: Sequence[str], rows: Sequence[ScoredRow]) -> list[bool]:
        """For each key. One without a row is verl's padding."""
        if not self._savings.zero_advantage_rows or self._estimator is None:
            return [True] * len(keys)
        scores = pad_sequence([row.scores for row in rows], batch_first=True)
        masks = pad_sequence([row.mask for row in rows], batch_first=True)
        advantages, _ = estimate(self._estimator, scores, masks, [row.group for row in rows], self._algorithm)
        learning = {row.key for row, some in zip(rows, advantages.any(-1).tolist(), strict=True) if some}
        return [key in learning for key in keys]

    def row(self, key: str, prompt: int, length: int, trained: bool) -> Row:
        """verl's keys are GROUP_TRAJECTORY_TURN."""
        if not self._savings.shared_prompt:
            return Row(key, key, prompt, length, trained)
        return Row(key.rsplit("_", 2)[0], key.rpartition("_")[0], prompt, length, trained)

    def deal(self, rows: dict[str, Row], ranks: int, first: bool) -> Deal:
        """For rows by key, in prompt order. With `first`, their first window is the rollout's first update.

        verl deals before it cuts windows, so there the rows that share an update change with the rank count.
        """
        keys, trained = list(rows), [row.trained for row in rows.values()]
        saving, sources = self._savings.old_policy_pass, dict.fromkeys(keys, self._later)
        # With more epochs, or shuffled, the first window's rows also meet a policy that has moved.
        if saving and first and self._epochs == 1 and (len(keys) == self._size or not self._shuffled):
            sources |= dict.fromkeys(keys[: self._size], OldPolicy.CURRENT)
        wanted = compress(keys, trained) if saving else keys
        needed = [key for key in wanted if sources[key] is OldPolicy.COMPUTED]
        # As many others as make whole micro-batches on every rank.
        filling = sorted(set(keys) - set(needed))[: -len(needed) % (ranks * self._micro_batch)]
        metrics = {
            "savings/zero_advantage_frac": 1 - sum(trained) / len(keys),
            "savings/old_policy_frac": 1 - len(needed) / len(keys),
        }
        hands = dealt = deal_windows(list(rows.values()), self._size, ranks)
        scored, scores_all = needed + filling, len(needed) == len(keys)
        if scored and not scores_all:
            hands = deal_windows([replace(rows[key], trained=True) for key in scored], len(scored), ranks)
        to_score = [scored[row] for hand in hands for row in hand] if scored else []
        return Deal(dealt, sources, to_score, scores_all, metrics)

    def ratios_known(self, deal: Deal, deals_in_a_step: int) -> bool:
        """A step's first window alone would always say that the ratio is 1."""
        several = deals_in_a_step > 1 or OldPolicy.UNUSED in deal.old_policy.values()
        return self._later is OldPolicy.COMPUTED or not several
