"""Note how each generated group fared, for the run's record of problems, its metrics and its selection."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from statistics import fmean
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_ext.algorithms.prompt_selection import uniform_reward
from verl_ext.common.wording import one_line
from verl_ext.integration.batch import group_of, split_key, trajectory_of
from verl_ext.integration.config.facts import filtered_by
from verl_ext.integration.config.prompt_selection import signal_keys
from verl_ext.integration.trainer import queue
from verl_ext.integration.trainer.observers import Observer, Step
from verl_ext.integration.trainer.selection import UNIFORM, Selection
from verl_ext.rewards.result import OUTAGE_KEY
from verl_ext.rewards.thinking import ANSWER, after_thinking
from verl_ext.rewards.votes import graded_vote
from verl_ext.runs.curves import BEST_REWARD, GENERATED_TOKENS, SIGNAL_SHARE, UNIFORM_REWARD
from verl_ext.runs.problems import Outcome, ProblemRecord, ground_truth, problem_id, turns_of

Fields = Mapping[str, Any]
# Reading an answer takes time, so it is sought only at the end of a few of a group's responses.
_VOTERS, _LAST_TOKENS, _LAST_CHARACTERS = 8, 256, 1000
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 300, 80


class OutcomeObserver(Observer):
    selection: Selection | None = None

    def __init__(self, config: DictConfig, record: ProblemRecord, tokenizer: Any) -> None:
        self._record, self._signal_keys = record, signal_keys(config)
        self._decode = partial(tokenizer.decode, skip_special_tokens=True)
        self._filters = filtered_by(config) is not None
        self._outcomes: dict[str, Outcome] = {}
        self._best_rewards: dict[str, float] = {}
        self._tokens = 0

    def on_rewards(self, step: Step, batch: KVBatchMeta) -> None:
        self.add(batch)

    def add(self, batch: KVBatchMeta) -> None:
        """Take whole groups, whether they will be trained on or dropped."""
        stored = queue.read(
            batch, ["rm_scores", "loss_mask", "extra_fields"], sorted(batch.keys, key=split_key)
        )
        self._tokens += sum(int(fields["loss_mask"].sum()) for fields in stored.values())
        groups: dict[str, dict[str, Fields]] = defaultdict(dict)
        # A trajectory's last turn has its answer.
        for key in {trajectory_of(key): key for key in stored}.values():
            if _has_score(stored[key]):
                groups[group_of(key)][key] = stored[key]
        firsts = [next(iter(members)) for members in groups.values()]
        rows = queue.read(batch, ["raw_prompt", "reward_model", "extra_info"], firsts)
        unsolved = [members for members in groups.values() if not any(map(_is_solved, members.values()))]
        texts = self._answer_texts(batch, {key: x[key] for x in unsolved for key in list(x)[:_VOTERS]})
        for (uid, members), row in zip(groups.items(), rows.values(), strict=True):
            self._outcomes[uid] = self._outcome(row, members, texts)
            self._best_rewards[uid] = max(map(_score, members.values()))

    def on_step_end(self, step: Step, batch: KVBatchMeta) -> None:
        outcomes, self._outcomes = dict(sorted(self._outcomes.items())), {}
        step.metrics[GENERATED_TOKENS], self._tokens = self._tokens, 0
        if not outcomes:
            return
        self._record.write(step.number, list(outcomes.values()))
        step.metrics[SIGNAL_SHARE] = fmean(outcome.signal for outcome in outcomes.values())
        draws = self.selection.observe(outcomes) if self.selection else [UNIFORM] * len(outcomes)
        step.metrics[BEST_REWARD] = uniform_reward(draws, [self._best_rewards.pop(uid) for uid in outcomes])
        if self.selection or self._filters:
            step.metrics[UNIFORM_REWARD] = uniform_reward(draws, [one.reward for one in outcomes.values()])

    def _answer_texts(self, batch: KVBatchMeta, voters: Mapping[str, Fields]) -> dict[str, str]:
        texts = {key: fields["extra_fields"].get(ANSWER) for key, fields in voters.items()}
        # Under a user's own script, the rollout keeps no answer.
        missing = queue.read(batch, ["responses"], [key for key, text in texts.items() if text is None])
        for key, fields in missing.items():
            texts[key] = after_thinking(self._decode(fields["responses"][-_LAST_TOKENS:]))
        return {key: text[-_LAST_CHARACTERS:] for key, text in texts.items()}

    def _outcome(self, row: Fields, members: Mapping[str, Fields], texts: Mapping[str, str]) -> Outcome:
        truth, turns = ground_truth(row), turns_of(row)
        questions = [text for role, text in turns if role == "user"] or [""]
        scores = [_score(fields) for fields in members.values()]
        results = [_returned(fields) for fields in members.values()]
        components = [[result.get(name) for result in results] for name in self._signal_keys]
        # The truth only tells what kind of answer to seek, and that of a coding problem can take megabytes.
        kind = truth if len(str(truth)) <= _LAST_CHARACTERS else str(truth)[:_LAST_CHARACTERS]
        votes = [
            graded_vote(texts[key], result, kind, row.get("extra_info") or {})
            for key, result in zip(members, results, strict=True)
            if key in texts
        ]
        return Outcome(
            problem=problem_id(turns, truth),
            attempts=len(members),
            solved=sum(map(_is_solved, members.values())),
            reward=float(f"{fmean(scores):.6g}"),
            signal=any(map(_differ, components)) if components else _differ(scores),
            answers=Counter(one_line(vote, _ANSWER_CHARACTERS) for vote in votes if vote),
            prompt=one_line(questions[-1], _PROMPT_CHARACTERS),
            ground_truth=None
            if truth is None
            else one_line(str(truth)[:_LAST_CHARACTERS], _ANSWER_CHARACTERS),
        )


def _returned(fields: Fields) -> Fields:
    return fields["extra_fields"].get("reward_extra_info") or {}


def _score(fields: Fields) -> float:
    return float(fields["rm_scores"].sum())


def _has_score(fields: Fields) -> bool:
    """A reward model on the actor's GPUs has not scored the groups that are dropped."""
    return "rm_scores" in fields and math.isfinite(_score(fields)) and not _returned(fields).get(OUTAGE_KEY)


def _is_solved(fields: Fields) -> bool:
    accuracy = _returned(fields).get("acc")
    return bool((float(accuracy) if isinstance(accuracy, Real) else _score(fields)) > 0.5)


def _differ(values: Sequence[Any]) -> bool:
    """A component that is missing or NaN does not apply to its response."""
    return len({float(value) for value in values if value is not None and value == value}) > 1
