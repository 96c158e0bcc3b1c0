"""Our group advantage, behind verl's signature for an estimator."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from verl_ext.advantages import group_advantages

# The same estimator twice: `reinforce` also selects the loss of that name, and `group` selects nothing.
ESTIMATOR_NAMES = ("reinforce", "group")


@torch.no_grad()
def estimate_group_advantages(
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
    mask = response_mask.bool()
    # The reward sits on the last token even where a rollout correction masked it, so masked places count
    # too, unless they hold no number.
    rewards = torch.where(mask | token_level_rewards.isfinite(), token_level_rewards, 0)
    advantages = group_advantages(
        rewards.sum(-1, dtype=torch.promote_types(rewards.dtype, torch.float32)),
        torch.tensor(groups, dtype=torch.long, device=mask.device),
        mask.any(-1),
        divide_by_std=settings.get("norm_adv_by_std_in_grpo", True),
        leave_one_out=settings.get("leave_one_out", False),
    )
    per_token = advantages.unsqueeze(-1) * mask
    return per_token, per_token
