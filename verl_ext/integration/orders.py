"""The one record that travels with a batch, from the trainer through the engine to the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from verl_ext.configs.settings import NO_SAVINGS, Savings

_WHOLE_BATCH, _BY_ROW = "verl_ext_orders", "old_policy"
# The column with each row's key in verl's queue, under which a rank stores what an update found of it.
ROW_KEY = "verl_ext_key"
# The engine's survey of the window, for the loss.
SURVEY = "verl_ext_survey"
# The inputs of a recipe that travel as columns of a batch, and each one's column.
COLUMNS = {"old_log_prob": "old_log_probs", "advantages": "advantages", "mask": "response_mask"}
COLUMNS |= {"old_entropy": "entropy", "ref_log_prob": "ref_log_prob"}
COLUMNS |= {"groups": "verl_ext_group", "truncated": "verl_ext_truncated"}

# Stands for a `pred` of None on its way through verl's validation metrics.
NO_VOTE = "\0no vote"
# Among a trajectory's extra fields: how many tools it called, and the text of each call that failed.
TOOL_CALLS, TOOL_ERRORS = "tool_calls_made", "tool_errors"
# The engine's answer among an update's metrics: the tokens that a rank's passes took since the one before.
PASSED_TOKENS = "passed_tokens"
# And those of that update alone, where a token that only goes forward counts a third, as in verl's MFU.
UPDATE_TOKENS = "update_tokens"
# The partition of verl's queue in which ranks leave for the trainer what an update showed them.
NOTES = "verl_ext_notes"


class OldPolicy(str, Enum):
    """What a row's `old_log_probs` hold."""

    COMPUTED = "computed"
    CURRENT = "current"
    """A placeholder: the policy has not moved yet, so the current log-probabilities are the old ones."""
    UNUSED = "unused"
    """A placeholder: the objective does not look at them."""


@dataclass(frozen=True)
class Contender:
    """An algorithm of a contrast."""

    name: str
    actor: Mapping[str, object]
    """That section of its config."""
    advantages: str
    """The column that holds its own."""
    from_sampler: bool
    """It takes the sampler for its old policy, where the job does not."""
    keep_split: bool


@dataclass(frozen=True)
class Orders:
    """The defaults are those of a batch from another trainer, and change nothing."""

    savings: Savings = NO_SAVINGS
    old_policy: OldPolicy = OldPolicy.COMPUTED
    weighting: tuple[str, float | str] | None = None
    """`rollout_is` and its threshold, where the loss makes the weights, as the old policy came too late."""
    every_row: bool = False
    """Rows that are not trained go forward all the same, for their metrics."""
    keep_split: bool = False
    """The loss depends on which rows share a micro-batch, so verl cuts them."""
    ratios_known: bool = True
    """False if some window of the step has no old policy to form a ratio with."""
    step: int = 0
    """0 in the passes of the reference."""
    run_dir: Path | None = None
    """Where an update that is not finite is saved."""
    stores_entropy: bool = False
    """The update stores the entropy of each row that had no old-policy pass."""
    recorded: frozenset[str] = frozenset()
    """The keys of the rows of which the update leaves a note."""
    contenders: tuple[Contender, ...] = ()
    """Each one's gradient is taken at every update, and the first one's is applied."""
    silent: bool = False
    """From the engine: no rank has a row of this window to train on or to look at."""

    @classmethod
    def of(cls, data: TensorDict) -> "Orders":
        """Those for a window, or for a part of one."""
        orders: Orders = tu.get(data, _WHOLE_BATCH, cls())
        return replace(orders, old_policy=OldPolicy(tu.get(data, _BY_ROW, [orders.old_policy])[0]))

    def for_batch(self) -> dict[str, "Orders"]:
        return {_WHOLE_BATCH: self}

    @staticmethod
    def for_rows(sources: Sequence[OldPolicy]) -> dict[str, list[str]]:
        """verl's workers cut the windows, so this part goes with each row. As text: checkpoints hold rows."""
        return {_BY_ROW: [source.value for source in sources]}
