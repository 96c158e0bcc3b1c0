"""The `objective` decorator: from a bare formula to a loss under the window rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from verl_ext.algorithms.objectives.settings import Setting, declared_settings
from verl_ext.algorithms.tokens import Tokens
from verl_ext.algorithms.weights import sequence_weights
from verl_ext.algorithms.window import AGGREGATIONS, Window
from verl_ext.errors import UsageError, unknown_name


@dataclass(frozen=True)
class Terms:
    """A formula's loss, with what the clip metrics need to know. All but `loss` are (rows, width)."""

    loss: Tensor
    """Per token, shape (rows, width), or per sequence, shape (rows,)."""
    clamped_ratio: Tensor | None = None
    """The ratio after the objective's own clip."""
    clipped: Tensor | None = None
    """The tokens that `pg_clipfrac` counts."""
    clipped_lower: Tensor | None = None
    """The tokens that `pg_clipfrac_lower` counts."""


Formula = TypeVar("Formula", bound=Callable[..., Tensor | Terms])


@dataclass(frozen=True)
class Objective:
    name: str
    formula: Callable[..., Tensor | Terms]
    settings: Mapping[str, Setting]
    aggregation: str | None
    applies_weights: bool
    describe: Callable[..., str | None] | None
    zero_without_advantage: bool
    uses_old_policy: Callable[..., bool] | None

    def needs_old_policy(self, settings: Mapping[str, object]) -> bool:
        return self.uses_old_policy is None or self.uses_old_policy(**settings)

    def resolve(self, lookup: Callable[[str], object]) -> dict[str, object]:
        """Each setting's checked value: what `lookup` gives, or the default where it gives None."""
        return {name: setting.check(lookup(name)) for name, setting in self.settings.items()}

    def terms(self, tokens: Tokens, settings: Mapping[str, object]) -> Terms:
        result = self.formula(tokens, **settings)
        terms = result if isinstance(result, Terms) else Terms(result)
        shapes = (tokens.mask.shape, tokens.mask.shape[:1])
        if not isinstance(terms.loss, Tensor) or terms.loss.shape not in shapes:
            raise UsageError(
                f"Objective {self.name} must return a loss per token, shape (rows, width), or per sequence, "
                "shape (rows,). Leave the masking and the averaging to verl_ext."
            )
        return terms

    def share(self, tokens: Tokens, terms: Terms, window: Window, aggregation: str) -> Tensor:
        """This micro-batch's share of the window's loss."""
        weights = None if self.applies_weights else tokens.weights
        if terms.loss.dim() == 1:
            losses = terms.loss if weights is None else terms.loss * sequence_weights(weights)
            return window.sequence_share(losses, tokens.mask)
        losses = terms.loss if weights is None else terms.loss * weights
        return window.token_share(losses, tokens.mask, self.aggregation or aggregation)


OBJECTIVES: dict[str, Objective] = {}
_watchers: list[Callable[[Objective], None]] = []


def objective(
    name: str,
    *,
    aggregation: str | None = None,
    applies_weights: bool = False,
    describe: Callable[..., str | None] | None = None,
    zero_without_advantage: bool = False,
    uses_old_policy: Callable[..., bool] | None = None,
) -> Callable[[Formula], Formula]:
    """Register `formula(tokens, *, setting: type = default, ...)` as the policy loss `name`.

    Args:
        name: the value of `policy_loss.loss_mode` that selects it.
        aggregation: a `loss_agg_mode` that is part of the objective, and so overrides the config's.
        applies_weights: the formula uses `tokens.weights` itself, so they are not multiplied in.
        describe: takes the settings, and words the bounds in force. It may refuse them with a ValueError.
        zero_without_advantage: a row with A = 0 throughout has no loss and no gradient, and may be left out.
        uses_old_policy: takes the settings, and says whether the formula reads the old policy at all.
    """
    if not isinstance(name, str):
        raise UsageError('The decorator needs a name: write @objective("my_loss").')
    if aggregation not in (None, *AGGREGATIONS):
        raise unknown_name("aggregation", str(aggregation), AGGREGATIONS)

    def register(formula: Formula) -> Formula:
        taken = OBJECTIVES.get(name)
        # One file may be loaded twice, by path and by import name.
        if taken is not None and taken.formula.__code__.co_filename != formula.__code__.co_filename:
            home = taken.formula.__module__
            raise UsageError(f"The objective {name} exists in {home}. Choose another name.")
        options = aggregation, applies_weights, describe, zero_without_advantage, uses_old_policy
        OBJECTIVES[name] = defined = Objective(name, formula, declared_settings(formula), *options)
        for watcher in _watchers:
            watcher(defined)
        return formula

    return register


def watch_objectives(watcher: Callable[[Objective], None]) -> None:
    """Call `watcher` with every objective, those defined so far and those to come."""
    _watchers.append(watcher)
    for defined in list(OBJECTIVES.values()):
        watcher(defined)
