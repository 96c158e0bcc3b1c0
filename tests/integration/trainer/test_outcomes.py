"""What the trainer notes of each group, from a stand-in for verl's queue."""

from types import SimpleNamespace

import pytest
import torch
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from support.planning import configured
from verl_ext.integration.trainer import queue
from verl_ext.integration.trainer.buffer import show_dropped_groups
from verl_ext.integration.trainer.observers import Step
from verl_ext.integration.trainer.outcomes import OutcomeObserver
from verl_ext.rewards.result import OUTAGE_KEY
from verl_ext.rewards.thinking import ANSWER
from verl_ext.runs.problems import ProblemRecord, problem_id

TOKENIZER = SimpleNamespace(decode=lambda tokens, **_: f"<think>5</think>It is {int(tokens[-1])}.")


def sequence(score, answer="It is 3.", mask=(1, 1), content="How many?", **returned):
    return {
        "rm_scores": torch.tensor([0, score]),
        "loss_mask": torch.tensor(mask),
        "responses": torch.tensor([1, 9]),
        "extra_fields": {ANSWER: answer, "reward_extra_info": returned},
        "raw_prompt": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}],
        "reward_model": {"ground_truth": "7"},
        "extra_info": {},
    }


@pytest.fixture
def observe(monkeypatch, tmp_path):
    def one_step(stored, **values):
        def read(_batch, fields, keys):
            return {key: {name: stored[key][name] for name in fields} for key in keys}

        monkeypatch.setattr(queue, "read", read)
        observer = OutcomeObserver(configured(values), record := ProblemRecord(tmp_path), TOKENIZER)
        step, batch = Step(1, 1, 1.0, {}, {}), KVBatchMeta(list(stored), [{}] * len(stored), "train")
        observer.on_rewards(step, batch)
        observer.on_step_end(step, batch)
        return step.metrics, [outcome for _, outcome in record.read()]

    return one_step


def test_a_trajectory_counts_once_and_only_the_models_tokens_were_generated(observe):
    stored = {"a_0_0": sequence(1.0), "a_0_1": sequence(1.0, mask=(0, 1)), "a_1_0": sequence(0.0)}
    stored |= {"a_2_0": sequence(0.0, **{OUTAGE_KEY: True}), "a_3_0": sequence(float("nan"))}
    stored |= {"b_0_0": sequence(0.7, acc=0.0), "b_1_0": sequence(0.7, acc=0.0)}
    metrics, outcomes = observe(stored)
    best = pytest.approx((1 + 0.7) / 2)
    assert metrics == {
        "rollout/generated_tokens": 13,
        "rollout/signal_frac": 0.5,
        "rollout/best_reward": best,
    }
    assert [(x.attempts, x.solved, x.reward, x.signal) for x in outcomes] == [
        (2, 1, 0.5, True),
        (2, 0, 0.7, False),
    ]
    assert (outcomes[0].prompt, outcomes[0].ground_truth, outcomes[0].answers) == ("How many?", "7", {})


def test_a_failed_group_keeps_its_answers_as_the_reward_or_else_a_grader_reads_them(observe):
    wrong = [
        sequence(0.0),
        sequence(0.0, "3"),
        sequence(0.0, pred="x"),
        sequence(0.0, None),
        sequence(0.0, ""),
    ]
    _, (outcome,) = observe({f"a_{n}_0": one for n, one in enumerate(wrong)})
    assert outcome.answers == {"3": 2, "x": 1, "9": 1}


def test_a_prompt_with_a_picture_has_the_id_of_its_row_in_the_file(observe):
    content = [{"type": "image", "image": object()}, {"type": "text", "text": "How many?"}]
    _, (outcome,) = observe({"a_0_0": sequence(1.0, content=content)})
    assert outcome.problem == problem_id([("system", "Be brief."), ("user", "<image>How many?")], "7")


@pytest.mark.parametrize(
    ("values", "share"),
    [
        ({}, 0.5),
        ({"algorithm.adv_estimator": "gdpo", "algorithm.gdpo_reward_keys": ["acc", "format"]}, 1),
        ({"algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": "acc"}, 0),
    ],
)
def test_signal_is_a_difference_in_what_the_run_learns_from(observe, values, share):
    scores = {"a_0_0": 1.0, "a_1_0": 0.5, "b_0_0": 0.0, "b_1_0": 0.0}
    stored = {key: sequence(x, acc=0.0, format=float(key[2])) for key, x in scores.items()}
    metrics, _ = observe(stored, **values)
    assert metrics["rollout/signal_frac"] == share
    assert metrics.get("rollout/uniform_reward") == (None if share else 0.375)


def test_verls_buffer_shows_the_groups_that_it_evicts_before_they_are_gone(monkeypatch):
    events, buffer = [], ReplayBuffer("sync", {}, None, "drop", {})
    monkeypatch.setattr("transfer_queue.kv_clear", lambda **given: events.append(sorted(given["keys"])))
    buffer.partitions["train"] = {"a_0_0": {}, "a_1_0": {}, "b_0_0": {}}
    show_dropped_groups(buffer, lambda batch: events.append(batch.keys))
    buffer._evict_terminal_groups(1, "train", (set(), {"a"}, set(), {}))
    assert events == [["a_0_0", "a_1_0"], ["a", "a_0_0", "a_1_0"]]
