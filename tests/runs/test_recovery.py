"""Which checkpoint a run keeps and goes back to, on made-up logs. tests/slow/test_recovery.py trains."""

import itertools
import os
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from support.smoke import REPO
from support.studies import ACCURACY, REWARD
from verl_ext.errors import UsageError
from verl_ext.integration.trainer.recorder import Recorder, ScriptRecorder
from verl_ext.runs.curves import ACCURACY as ANY_ACCURACY
from verl_ext.runs.curves import GENERATED_TOKENS, STEP_SECONDS, curve
from verl_ext.runs.folder import SAVED, RunFolder
from verl_ext.runs.follower import Follower
from verl_ext.runs.health import COLLAPSES, findings
from verl_ext.runs.record import TABLE, read_table, record_run
from verl_ext.runs.recovery import Collapsed, due_rollback, last_healthy, ongoing_collapse, roll_back
from verl_ext.runs.resume import Origin, check_resumable
from verl_ext.runs.settings import RATE, ROLLBACKS, current_rates, settings_of_run
from verl_ext.studies.comparison import compare_paths
from verl_ext.studies.comparison.loading import Run

GOOD, BAD = 0.8, 0.1


def new_run(path, steps=100, origin=None, **ours):
    defaults = {"run_dir": str(path), "on_collapse": "warn", "max_rollbacks": 2, "rollback_lr_factor": 0.1}
    config = {
        "origin": {"given": []} if origin is None else origin,
        "data": {"train_batch_size": 128},
        "actor_rollout_ref": {"actor": {"optim": {"lr": 1.0, "min_lr": 0.5, "lr_warmup_init": None}}},
        "trainer": {"total_training_steps": steps, "resume_mode": "auto"},
        "verl_ext": defaults | ours,
    }
    RunFolder(path).write_config(config, {})
    return RunFolder(path)


def settings(folder):
    return settings_of_run(folder.read_config())


def train(folder, rewards, every=10, accuracies=None, recorder=None):
    """Log the rewards as the run's next steps, and return the most checkpoints that it held at once."""
    recorder, most = recorder or Recorder(folder, 1, lambda: None), 0
    for step, reward in enumerate(rewards, start=max(folder.read_metrics(), default=0) + 1):
        data = {REWARD: reward, "critic/score/min": 0, "critic/score/max": 1}
        data |= {GENERATED_TOKENS: 100, STEP_SECONDS: 2}
        if step % every == 0:
            (folder.checkpoint(step) / "actor").mkdir(parents=True)
            (folder.checkpoint(step) / "data.pt").write_text(str(step))
            folder.validation.mkdir(exist_ok=True)
            folder.validation_file(step).write_text("{}")
            data |= {SAVED: 1.0} | ({ACCURACY: accuracies[step]} if accuracies else {})
        most = max(most, len(folder.saved_steps()))
        recorder.log(data, step)
    return most


def collapse(folder, good_steps, **more):
    with pytest.raises(Collapsed) as stopped:
        train(folder, [GOOD] * good_steps + [BAD] * 5, **more)
    return str(stopped.value)


@pytest.mark.parametrize(
    ("rewards", "every", "lag", "healthy"),
    [
        ([GOOD] * 27 + [BAD] * 23, 10, 0, 20),
        # The reward of step 21 is the first that the checkpoint of step 20 earns.
        ([GOOD] * 20 + [BAD] * 30, 10, 0, 10),
        ([GOOD] * 23 + [BAD] * 27, 10, 0, 10),
        ([GOOD] * 25 + [BAD] * 25, 10, 0, 20),
        ([GOOD] * 25 + [BAD] * 25, 10, 1, 10),
        # This loses a hundredth a step from step 30, so no warning comes before step 50.
        ([GOOD] * 30 + [GOOD - step / 100 for step in range(50)], 10, 0, 30),
        # One checkpoint at a time waits for its rewards: those of steps 1, 5, 9, 13, 17 and 21.
        ([GOOD] * 23 + [BAD] * 10, 1, 0, 17),
        ([GOOD] * 12 + [BAD] * 18, 10, 0, 10),
        ([GOOD] * 8 + [BAD] * 22, 10, 0, None),
    ],
)
def test_the_checkpoint_from_before_a_collapse_outlasts_the_later_ones(
    tmp_path, rewards, every, lag, healthy
):
    folder = new_run(tmp_path, steps=len(rewards), max_lag=lag)
    train(folder, rewards, every)
    assert last_healthy(folder, folder.read_metrics(), settings(folder)) == healthy
    assert folder.complete_checkpoints() == list(filter(None, [healthy, len(rewards)]))


def test_a_healthy_run_needs_no_more_room_than_before_and_ends_with_its_last_checkpoint(tmp_path):
    folder = new_run(tmp_path, steps=40)
    assert train(folder, [GOOD] * 34) == 2
    assert folder.complete_checkpoints() == [20, 30]
    train(folder, [GOOD])
    assert folder.complete_checkpoints() == [30]
    train(folder, [GOOD] * 5)
    assert folder.complete_checkpoints() == [40]


def test_an_entropy_explosion_is_a_collapse_too(tmp_path):
    metrics = {step: {"actor/entropy": 1 if step <= 20 else 4} for step in range(1, 30)}
    assert ongoing_collapse(metrics, {}).kind == "entropy explosion"
    assert ongoing_collapse(metrics | {step: {"actor/entropy": 1} for step in range(30, 40)}, {}) is None


def test_the_warning_has_the_command_that_branches(tmp_path):
    folder = new_run(tmp_path / "it's mine")
    follower = Follower(folder, settings(folder))
    train(folder, [GOOD] * 27 + [BAD] * 3)
    follower.new_steps()
    (warning,) = follower.new_warnings()
    command = shlex.split(warning.partition("run: ")[2])
    assert command == ["verl-ext", "train", "--from", f"{folder.path}@20", f"{RATE}=0.1"]


def test_a_script_stops_and_is_told_which_of_its_checkpoints_to_continue_from(tmp_path):
    folder = new_run(tmp_path / "run", origin={}, on_collapse="stop")
    message = collapse(folder, 27, recorder=ScriptRecorder(folder, 0))
    assert "The run stopped at step 28: reward collapse, from step 28." in message
    assert f"trainer.resume_from_path={folder.checkpoint(20)} " in message
    assert folder.complete_checkpoints() == [10, 20]


def test_a_collapse_in_the_last_step_stops_nothing_but_is_rolled_back(tmp_path):
    for action, is_due in (("stop", False), ("rollback", True)):
        folder = new_run(tmp_path / action, steps=28, on_collapse=action)
        train(folder, [GOOD] * 27 + [BAD])
        assert bool(due_rollback(folder, settings(folder))) == is_due


def test_each_rollback_lowers_the_rate_and_keeps_the_abandoned_steps_until_none_is_left(tmp_path):
    folder = new_run(tmp_path / "arm" / "seed_0", on_collapse="rollback")
    follower, shown = Follower(folder, settings(folder)), []
    for number, good_steps in ((1, 27), (2, 6)):
        collapse(folder, good_steps)
        log = folder.read_metrics()
        roll_back(folder, due_rollback(folder, settings(folder)))
        assert folder.abandoned(number).read_metrics() == log
        assert (max(folder.read_metrics()), folder.complete_checkpoints()) == (20, [20])
        assert current_rates(settings(folder))[RATE] == pytest.approx(0.1**number)
        assert current_rates(settings(folder))[RATE.replace(".lr", ".min_lr")] == pytest.approx(
            0.1**number / 2
        )
        assert (follower.new_steps(), follower.step) == ({}, 20)
        shown += follower.new_warnings()
    assert "at step 28, after 2 rollbacks" in collapse(folder, 7)
    assert due_rollback(folder, settings(folder)) is None

    sentence = (
        "after the reward collapse, the run went back from step {} to step 20, with a learning rate of {}."
    )
    details = [sentence.format(28, 0.1), sentence.format(27, 0.01)]
    assert [text.partition(": ")[2] for text in shown] == details
    record_run(folder, tmp_path / "record")
    for place in (folder.path, tmp_path / "record"):
        health = compare_paths([str(place)], None, None)["health"]
        assert [found["detail"] for found in health if found["kind"] == "rollback"] == details
    (recorded,) = read_table(tmp_path / "record" / TABLE)
    assert [(max(log), log[max(log)]) for log in recorded.abandoned_rewards] == [(28, BAD), (27, BAD)]


def test_a_comparison_counts_the_tokens_and_the_time_of_the_abandoned_steps(tmp_path):
    folder = new_run(tmp_path / "arm" / "seed_0", steps=30, on_collapse="rollback")
    collapse(folder, 27)
    roll_back(folder, due_rollback(folder, settings(folder)))
    train(folder, [GOOD] * 10)
    record_run(folder, tmp_path / "record")
    # Steps 21 to 28 were trained twice.
    trained = [*range(1, 21), *range(29, 39)]
    for place in (folder.path, tmp_path / "record"):
        result = compare_paths([str(place)], None, None)
        totals = result["runs"][0]["totals"]
        assert totals == {"tokens": [100 * n for n in trained], "seconds": [2 * n for n in trained]}
        assert [cell["mean"] for cell in result["rows"]["generated_tokens"]["arms"].values()] == [3800]


def test_a_rollback_that_goes_behind_an_earlier_one_takes_its_cost_along():
    rollbacks = [{"to_step": step, "tokens": tokens} for step, tokens in ((5, 1), (20, 10), (10, 100))]
    assert Run(Path(), settings={ROLLBACKS: rollbacks}).abandoned("tokens") == {6: 1, 11: 110}


def test_a_damaged_checkpoint_is_not_gone_back_to(tmp_path):
    folder = new_run(tmp_path, on_collapse="rollback")
    collapse(folder, 21)
    (folder.checkpoint(10) / "data.pt").write_text("other")
    with pytest.raises(UsageError, match="is not as it was saved"):
        roll_back(folder, due_rollback(folder, settings(folder)))
    assert folder.complete_checkpoints() == [10, 20]


class Killed(BaseException):
    pass


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file())
    return {file.relative_to(path): file.read_bytes() for file in files}


@pytest.mark.parametrize(("good_steps", "every", "to_step"), [(21, 10, 10), (9, 10, 0)])
def test_a_rollback_that_is_killed_at_any_change_to_a_file_ends_the_same(
    tmp_path, monkeypatch, good_steps, every, to_step
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    folder = new_run(tmp_path / "run", on_collapse="rollback")
    collapse(folder, good_steps, every=every, accuracies={10: 0.5, 20: 0.9})
    best, log = folder.best_checkpoint(), folder.read_metrics()
    shutil.copytree(folder.path, tmp_path / "before")

    def start():
        check_resumable(folder, settings(folder), Origin([], [], ()))
        if rollback := due_rollback(folder, settings(folder)):
            roll_back(folder, rollback)

    start()
    expected, abandoned = contents(folder.path), RunFolder.open(folder.abandoned(1).path)
    assert (folder.last_checkpoint(), max(folder.read_metrics(), default=0)) == (to_step, to_step)
    assert (abandoned.read_metrics(), abandoned.chosen_checkpoint("best")) == (log, best)
    assert [abandoned.validation_file(best).exists(), folder.validation_file(best).exists()] == [True, False]
    for changes in itertools.count():
        shutil.rmtree(folder.path)
        shutil.copytree(tmp_path / "before", folder.path)
        if not is_killed_after(changes, start):
            break
        start()
        assert contents(folder.path) == expected, changes
    assert changes > 10


def is_killed_after(changes, work):
    """Do the work, and let only that many changes to the file system happen."""
    left = itertools.count(changes, -1)

    def mortal(change):
        def call(*args, **named):
            if next(left) <= 0:
                raise Killed
            return change(*args, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        # A draft of a single file is left out: a real kill leaves it, and nothing ever reads it.
        for owner, name in (
            (Path, "rename"),
            (Path, "replace"),
            (os, "link"),
            (os, "rmdir"),
            (shutil, "copyfile"),
        ):
            patch.setattr(owner, name, mortal(getattr(owner, name)))
        try:
            work()
        except Killed:
            return True
    return False


@pytest.mark.parametrize(("changed", "stops"), [([RATE], True), (["data.train_files"], False)])
def test_a_branch_is_judged_by_the_common_past_unless_its_rewards_mean_something_else(
    tmp_path, changed, stops
):
    metrics = {step: {REWARD: GOOD if step <= 20 else BAD} for step in range(1, 30)}
    branch = {"origin.parent.step": 20, "origin.parent.changed": changed}
    assert bool(ongoing_collapse(metrics, branch)) == stops


def test_a_branch_from_the_middle_of_a_collapse_may_try_to_recover():
    metrics = {step: {REWARD: GOOD if step <= 20 else BAD} for step in range(1, 40)}
    assert [found.kind for found in findings(metrics, {"origin.parent.step": 30})] == ["reward collapse"]
    assert ongoing_collapse(metrics, {"origin.parent.step": 30}) is None


def test_a_branch_without_a_healthy_checkpoint_does_not_start_from_nothing(tmp_path):
    folder = new_run(tmp_path, origin={"given": [], "parent": {"step": 10}}, on_collapse="rollback")
    assert "No checkpoint is from before the collapse." in collapse(folder, 10)
    assert due_rollback(folder, settings(folder)) is None


def would_roll_back(run):
    """The rules read a log in order, so each collapse in a whole log was ongoing at some step."""
    return any(found.kind in COLLAPSES for found in findings(run.metrics, run.settings))


def test_rollback_never_fires_on_a_healthy_run_of_the_recorded_studies():
    """A run is healthy if it ends at an accuracy of 0.7 or more, and its reward has never halved."""
    healthy, fired = [], []
    for table in sorted(REPO.glob(f"recipe/*/results/**/{TABLE}")):
        for run in read_table(table):
            rewards, accuracy = list(curve(run.metrics, REWARD).values()), curve(run.metrics, ANY_ACCURACY)
            steady = all(
                2 * now >= best for now, best in zip(rewards, itertools.accumulate(rewards, max), strict=True)
            )
            # The study of rollback makes its runs collapse, and has cut those steps from their logs.
            if steady and accuracy[max(accuracy)] >= 0.7 and not run.abandoned_rewards:
                healthy.append(run.path)
            if would_roll_back(run):
                fired.append(run.path)
    assert len(healthy) > 90
    assert len(fired) >= 3
    assert set(healthy) & set(fired) == set()


def test_the_studys_figure_counts_the_best_reward_of_abandoned_steps(tmp_path, capsys):
    folder = new_run(tmp_path / "rollback" / "seed_0", steps=30, on_collapse="rollback")
    collapse(folder, 22)
    roll_back(folder, due_rollback(folder, settings(folder)))
    folder.write_metrics({step: {REWARD: 0.7} for step in range(1, 31)})
    record_run(folder, tmp_path / "record")
    runpy.run_path(str(REPO / "recipe/rollback/figures.py"))["main"](tmp_path / "record")
    printed = capsys.readouterr().out
    assert "1 runs, of which 1 collapsed\n  0 ended within a tenth" in printed
    assert "seed_0: end 0.700, best 0.800, back from 23 to 10" in printed
