"""Which groups of a step are recorded, and a record of each from what the queue and the ranks hold."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from verl_ext.common.secrets import redact
from verl_ext.configs.settings import Recording
from verl_ext.integration.keys import group_of, parts_of
from verl_ext.integration.orders import TOOL_ERRORS
from verl_ext.integration.trainer.pieces import Pieces
from verl_ext.rewards.result import ERROR_KEY, OUTAGE_KEY
from verl_ext.runs.rollouts import Group, Rollouts

FIELDS = ["prompts", "responses", "loss_mask", "response_mask", "rm_scores", "advantages"]
FIELDS += ["rollout_log_probs", "extra_fields", "reward_model"]
_DIGITS = ".4g"


class StepRecord:
    def __init__(self, settings: Recording, store: Rollouts) -> None:
        self._settings, self._store = settings, store
        self._groups: list[Group] = []
        self._tokens = self._chosen = 0
        self._kinds: set[str] = set()

    def is_due(self, step: int, last: int) -> bool:
        every = self._settings.every
        return bool(every) and (step in (1, last) or step % every == 0)

    def choose(
        self, lengths: Mapping[str, int], taught: Collection[str], failed: Collection[str], share: float
    ) -> list[str]:
        """The keys of whole groups, from rows in the order of their updates.

        An asynchronous step comes in parts, and `share` of it has come with this one.
        """
        groups: dict[str, list[str]] = defaultdict(list)
        for key in lengths:
            groups[group_of(key)].append(key)
        room, chosen = math.floor(self._settings.groups * share) - self._chosen, []
        teaching, failing = set(map(group_of, taught)), set(map(group_of, failed))
        kinds = {
            # From the last update back, where the clips act.
            "teaching": [group for group in reversed(groups) if group in teaching],
            "failed": [group for group in groups if group in failing],
            "silent": [group for group in groups if group not in teaching],
        }
        for group in self._by_interest(kinds, room):
            tokens = sum(lengths[key] for key in groups[group])
            if not self._chosen or self._tokens + tokens <= self._settings.max_tokens:
                self._tokens, self._chosen = self._tokens + tokens, self._chosen + 1
                self._kinds |= {kind for kind, members in kinds.items() if group in members}
                chosen += groups[group]
        return sorted(chosen, key=parts_of)

    def add(
        self, rows: Mapping[str, Mapping[str, Any]], pieces: Pieces, decode: Callable[[Tensor], str]
    ) -> None:
        """A row has the `FIELDS`, `truncated`, and what the update's note and the old policy tell of it."""
        groups: dict[str, dict[str, Any]] = {}
        for key, row in rows.items():
            prompt = decode(row["prompts"])
            answer = (row.get("reward_model") or {}).get("ground_truth")
            shown = None if answer is None else str(answer)
            group = groups.setdefault(group_of(key), {"prompt": prompt, "answer": shown, "responses": []})
            _, trajectory, turn = parts_of(key)
            place: dict[str, object] = {"trajectory": trajectory, "turn": turn}
            place |= {} if prompt == group["prompt"] else {"prompt": prompt}
            group["responses"].append(place | _outcome(row) | _by_token(row, pieces))
        self._groups += groups.values()

    def end_step(self, step: int) -> None:
        groups, self._groups, self._tokens, self._chosen = self._groups, [], 0, 0
        self._kinds = set()
        if groups:
            self._store.write(step, groups, self._settings.max_megabytes * 1e6)

    def _by_interest(self, kinds: Mapping[str, Sequence[str]], room: int) -> list[str]:
        """One of each kind that the step lacks, and then those that teach, spread over the updates."""
        firsts = {kind: members[0] for kind, members in kinds.items() if members and kind not in self._kinds}
        teaching, wanted = kinds["teaching"], room - len(firsts.keys() - {"teaching"})
        spread = [teaching[n * len(teaching) // wanted] for n in range(wanted)] if teaching else []
        return list(dict.fromkeys([*firsts.values(), *spread, *teaching, *kinds["silent"]]))[: max(room, 0)]


def _outcome(row: Mapping[str, Any]) -> dict[str, object]:
    returned = row["extra_fields"].get("reward_extra_info") or {}
    error = returned.get(ERROR_KEY)
    return {
        "reward": None if returned.get(OUTAGE_KEY) else _number(float(row["rm_scores"].sum()), ".6g"),
        "components": {n: _number(float(x), ".6g") for n, x in returned.items() if isinstance(x, Real)},
        "errors": [redact(text) for text in (error, *row["extra_fields"].get(TOOL_ERRORS, ())) if text],
        "truncated": row["truncated"],
        "update": row.get("update"),
    }


def _by_token(row: Mapping[str, Any], pieces: Pieces) -> dict[str, object]:
    by_model = row["loss_mask"].bool()
    counted = row["counted"].bool() if "counted" in row else row["response_mask"].bool()
    old = row.get("old_log_prob")
    drawn = row.get("rollout_log_probs", row.get("log_prob")) if old is None else old
    return {
        "tokens": pieces(row["responses"].tolist()),
        "by_model": by_model.int().tolist(),
        "masked": (by_model & ~counted).int().tolist(),
        "clipped": row["clipped"].int().tolist() if "clipped" in row else None,
        "advantage": _numbers(row["advantages"]),
        "probability": None if drawn is None else _numbers(drawn.exp()),
        "ratio": None if old is None else _numbers((row["log_prob"] - old).exp()),
        "entropy": _numbers(row["entropy"]) if "entropy" in row else None,
        "weight": _numbers(row["weight"]) if "weight" in row else None,
    }


def _numbers(values: Tensor) -> list[float | None]:
    return [_number(value, _DIGITS) for value in values.tolist()]


def _number(value: float, digits: str) -> float | None:
    """JSON has no NaN or infinity."""
    return float(format(value, digits)) + 0.0 if math.isfinite(value) else None
