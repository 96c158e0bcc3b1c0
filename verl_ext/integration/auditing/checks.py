"""The audit's checks. Each takes a trial and says what is wrong, or returns None."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from verl.trainer.ppo.core_algos import get_policy_loss_fn

from verl_ext.integration.auditing.trial import Split, Trial
from verl_ext.integration.loss.policy import PolicyLoss

_RELATIVE, _ABSOLUTE = 1e-4, 1e-6
# A gradient comes back in its input's type.
_BFLOAT16_ROUNDING = 2**-7

Result = tuple[Tensor, Tensor]


def _differs(change: str, actual: Result, expected: Result, tolerance: float = _RELATIVE) -> str | None:
    if not torch.isclose(actual[0], expected[0], rtol=_RELATIVE, atol=_ABSOLUTE):
        return f"{change}, the loss is {actual[0]:.6g} and should be {expected[0]:.6g}"
    if not torch.allclose(actual[1], expected[1], rtol=tolerance, atol=_ABSOLUTE):
        return f"{change}, the gradient is off by {(actual[1] - expected[1]).abs().max():.3g}"
    return None


def _one_by_one(trial: Trial) -> Split:
    return [[[row] for row in trial.rows]]


def _two_ranks(trial: Trial) -> Split:
    return [[trial.rows[::2]], [trial.rows[1::2]]]


def split(trial: Trial) -> str | None:
    return _differs("with a micro-batch for each row", trial.evaluate(_one_by_one(trial)), trial.evaluate())


def ranks(trial: Trial) -> str | None:
    return _differs("on 2 ranks", trial.evaluate(_two_ranks(trial)), trial.evaluate())


def padding(trial: Trial) -> str | None:
    wider = trial.changed(**{name: F.pad(x, (0, 3)) for name, x in trial.inputs.items()})
    loss, gradient = trial.evaluate()
    return _differs("with 3 more columns of padding", wider.evaluate(), (loss, F.pad(gradient, (0, 3))))


def order(trial: Trial) -> str | None:
    return _differs("with the rows reversed", trial.evaluate([[trial.rows[::-1]]]), trial.evaluate())


def poison(trial: Trial) -> str | None:
    expected = trial.evaluate()
    for value in (math.nan, math.inf, -math.inf):
        poisoned = trial.mapped(partial(torch.masked_fill, mask=~trial.mask, value=value))
        if problem := _differs(f"with {value} under the mask", poisoned.evaluate(), expected):
            return problem
    return None


def empty(trial: Trial) -> str | None:
    rows = len(trial.rows)
    one_more = partial(F.pad, pad=(0, 0, 0, 1))
    longer = trial.mapped(lambda x: torch.cat([x, x[:1]])).changed(response_mask=one_more(trial.mask))
    loss, gradient = trial.evaluate()
    expected, apart = (loss, one_more(gradient)), longer.evaluate([[trial.rows, [rows]]], rows)
    nothing = trial.changed(response_mask=torch.zeros_like(trial.mask))
    return (
        _differs("with a wholly masked copy of row 0 added", longer.evaluate(sequences=rows), expected)
        or _differs("with a wholly masked micro-batch added", apart, expected)
        or _differs("with every token masked", nothing.evaluate(), (loss * 0, gradient * 0))
    )


def extremes(trial: Trial) -> str | None:
    for name, sign in (("old_log_prob", "+"), ("log_prob", "-")):
        shifted = trial.inputs[name].clone()
        shifted[:, 0] -= 100
        if not all(x.isfinite().all() for x in trial.changed(**{name: shifted}).evaluate()):
            return f"with each row's first log-ratio moved by {sign}100, loss or gradient is not finite"
    return None


def bfloat16(trial: Trial) -> str | None:
    rounded = trial.mapped(Tensor.bfloat16)
    change = "with the inputs in bfloat16, against the same values in float32"
    return _differs(change, rounded.evaluate(), rounded.mapped(Tensor.float).evaluate(), _BFLOAT16_ROUNDING)


def metrics(trial: Trial) -> str | None:
    log_ratio = (trial.inputs["log_prob"] - trial.inputs["old_log_prob"])[trial.mask]
    expected = trial.logged([[trial.rows]])
    expected["actor/pg_loss"] = float(trial.evaluate()[0])
    expected["actor/probs_ratio"] = float(log_ratio.exp().mean())
    halves = [[[row] for row in rank[0]] for rank in _two_ranks(trial)]
    for change, parts in (("as one micro-batch", [[trial.rows]]), ("on 2 ranks, a row at a time", halves)):
        for name, value in trial.logged(parts).items():
            if not math.isclose(value, expected[name], rel_tol=_RELATIVE, abs_tol=_ABSOLUTE):
                return f"{change}, {name} is logged as {value:.6g} and should be {expected[name]:.6g}"
    return None


def savings(trial: Trial) -> str | None:
    """What an objective declares, so that work may be left out, must be true."""
    loss = get_policy_loss_fn(trial.name)
    if not isinstance(loss, PolicyLoss):
        return None
    objective, expected = loss.objective, trial.evaluate()
    if objective.zero_without_advantage:
        still = trial.changed(advantages=trial.inputs["advantages"] * 0).evaluate()
        nothing = expected[0] * 0, expected[1] * 0
        if problem := _differs("declared zero_without_advantage, but with A = 0", still, nothing):
            return problem
    if not objective.needs_old_policy(objective.resolve(trial.settings.get)):
        moved = trial.changed(old_log_prob=trial.inputs["old_log_prob"] - 0.5).evaluate()
        return _differs("declared not to use the old policy, but with another", moved, expected)
    return None


CHECKS: dict[str, Callable[[Trial], str | None]] = {
    check.__name__: check
    for check in (split, ranks, padding, order, poison, empty, extremes, bfloat16, metrics, savings)
}
