"""An objective behind verl's signature for a policy loss."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import Tensor

from verl_ext.algorithms.diagnostics import Thresholds, token_metrics
from verl_ext.algorithms.objectives import Objective
from verl_ext.algorithms.tokens import Tokens
from verl_ext.algorithms.window import Window

Result = tuple[Tensor, dict[str, Tensor]]

# Where verl keeps a setting on the actor, it stays there. All others live under `policy_loss`.
ACTOR_SETTINGS = ("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c", "tau_pos", "tau_neg")


def setting(actor: Any, name: str) -> Any:
    """A setting's value in an actor's config, or None."""
    if name not in ACTOR_SETTINGS:
        return (actor.get("policy_loss") or {}).get(name)
    value = actor.get(name)
    is_side = name in ("clip_ratio_low", "clip_ratio_high")
    return actor.get("clip_ratio") if value is None and is_side else value


def settings_of(objective: Objective, actor: Any) -> dict[str, Any]:
    return objective.resolve(partial(setting, actor))


def thresholds_of(actor: Any) -> Thresholds:
    given = {field.name: setting(actor, field.name) for field in fields(Thresholds)}
    return Thresholds(**{name: value for name, value in given.items() if value is not None})


def window_of(actor: Any) -> Window:
    info: Mapping[str, Any] = actor.get("global_batch_info") or {}
    return Window(
        tokens=info.get("batch_num_tokens"),
        sequences=info.get("global_batch_size"),
        ranks=info.get("dp_size", 1),
        length_scale=info.get("loss_scale_factor") or actor.get("loss_scale_factor"),
    )


@dataclass(frozen=True)
class PolicyLoss:
    """Returns the micro-batch's share of the loss and, as verl's losses do, the micro-batch's own metrics."""

    objective: Objective

    def __call__(
        self,
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str = "token-mean",
        config: Any = None,
        rollout_is_weights: Tensor | None = None,
        rollout_log_prob: Tensor | None = None,
    ) -> Result:
        actor = {} if config is None else config
        tokens = Tokens.clean(
            log_prob, old_log_prob, advantages, response_mask, rollout_is_weights, rollout_log_prob
        )
        return self.evaluate(tokens, actor, window_of(actor), loss_agg_mode)

    def evaluate(self, tokens: Tokens, actor: Any, window: Window, aggregation: str) -> Result:
        terms = self.objective.terms(tokens, settings_of(self.objective, actor))
        loss = self.objective.share(tokens, terms, window, aggregation)
        metrics = token_metrics(tokens, terms, thresholds_of(actor))
        return loss, {f"actor/{name}": value for name, value in metrics.items()}
