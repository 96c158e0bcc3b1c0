"""One of our estimators behind verl's signature."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from verl_ext.algorithms.estimators import Estimator


@torch.no_grad()
def estimate(
    estimator: Estimator,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Iterable[Hashable],
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    settings = {} if config is None else config
    numbers: dict[Hashable, int] = {}
    uids = index.tolist() if hasattr(index, "tolist") else index
    groups = [numbers.setdefault(uid, len(numbers)) for uid in uids]
    dtype = torch.promote_types(token_level_rewards.dtype, torch.float32)
    rewards = token_level_rewards.sum(-1, dtype=dtype)
    # The reward sits on the last token even where a rollout correction masked it, so masked places count
    # too, unless they hold no number. Only the rare rows in doubt are read a second time.
    doubtful = ~rewards.isfinite()
    rows = token_level_rewards[doubtful]
    counted = response_mask[doubtful].bool() | rows.isfinite()
    rewards[doubtful] = torch.where(counted, rows, 0).sum(-1, dtype=dtype)
    per_token = response_mask.to(dtype, copy=True)
    advantages = estimator(
        rewards,
        torch.tensor(groups, dtype=torch.long, device=rewards.device),
        _has_tokens(per_token),
        divide_by_std=settings.get("norm_adv_by_std_in_grpo", True),
        leave_one_out=settings.get("leave_one_out", False),
    )
    per_token *= advantages.unsqueeze(-1)
    return per_token, per_token


def our_estimator(registered: object) -> Estimator | None:
    """The one behind an entry of verl's registry. A user's may have taken its name."""
    return registered.args[0] if isinstance(registered, partial) and registered.func is estimate else None


def _has_tokens(mask: Tensor) -> Tensor:
    """Nearly every row's first token settles it."""
    present = mask[:, 0] != 0
    present[~present] = mask[~present].any(-1)
    return present
