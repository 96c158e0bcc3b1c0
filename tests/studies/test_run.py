"""A study's plan, its checks and its schedule."""

import io
import json
import re
import shutil
from types import SimpleNamespace

import pytest

from support.planning import check
from support.smoke import ACTOR, REPO
from support.studies import RECORDS, tiny_study
from verl_ext.errors import RunFailed, UsageError
from verl_ext.launch.terminal import plain_console
from verl_ext.launch.variables import VARIABLES
from verl_ext.runs.record import record_run
from verl_ext.studies import planning, runners
from verl_ext.studies.comparison import compare_paths
from verl_ext.studies.file import Recipe, read_study
from verl_ext.studies.run import Options, run_study

# A study that pretrains a model of its own has one scale, and tests of its own.
RECIPES = sorted(file for file in REPO.glob("recipe/*/*.yaml") if not file.with_name("prepare.py").exists())


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    # It sets variables for Ray, which would outlive the test.
    monkeypatch.setattr(planning, "prepare_environment", lambda launch: None)
    monkeypatch.setattr(runners, "_POLL_SECONDS", 0)

    def study(file, **options):
        study.output = io.StringIO()
        run_study(file, Options(**options), plain_console(study.output))
        return study.output.getvalue()

    return study


def test_the_cluster_scale_has_the_published_router_and_kernel(run):
    arm = read_study(RECIPES[1], "cluster", VARIABLES).base
    roles = check(*arm.overrides, algorithm="cispo", **arm.variables).config.actor_rollout_ref
    assert roles.actor.megatron.override_mcore_model_config.moe_config.freeze_moe_router is True
    assert roles.actor.megatron.override_transformer_config.moe_router_dtype == "fp64"
    assert roles.rollout.engine_kwargs.vllm.moe_backend == "triton"


def test_a_finished_run_is_refused_once_its_data_has_changed(run, tiny, tmp_path):
    shutil.copy(tiny.task / "train.jsonl", data := tmp_path / "train.jsonl")
    (file := tmp_path / "study.yaml").write_text(
        "seeds: 1\narms: {grpo: {algorithm: grpo}, cispo: {algorithm: cispo}}"
    )
    overrides = (*tiny.overrides(1), f"data.train_files={data}", f"actor_rollout_ref.model.path={tiny.model}")
    recipe = Recipe(None, {}, overrides)
    job, _ = planning.list_jobs(read_study(file, "cpu", VARIABLES), recipe, tmp_path / "out")
    arms = planning.check_arms([job], {}, 0, dry_run=True)
    job.folder.write_config(arms["grpo"].record, {})
    job.folder.append_metrics(1, {})
    assert planning.find_finished([job], arms, None) == {job: job.folder.path}
    data.write_text(data.read_text().replace("red", "blue"))
    with pytest.raises(UsageError, match=r"other content in data\.train_files\."):
        run(file, overrides=overrides, out=tmp_path / "out", dry_run=True)


@pytest.mark.parametrize(("action", "is_finished"), [("warn", True), ("rollback", False)])
def test_a_run_whose_last_step_awaits_a_rollback_is_not_finished(run, tiny, tmp_path, action, is_finished):
    (file := tmp_path / "study.yaml").write_text(
        "seeds: 1\narms: {grpo: {algorithm: grpo}, cispo: {algorithm: cispo}}"
    )
    own = f"actor_rollout_ref.model.path={tiny.model}", f"verl_ext.on_collapse={action}"
    recipe = Recipe(None, {}, (*tiny.overrides(30), *own))
    job, _ = planning.list_jobs(read_study(file, "cpu", VARIABLES), recipe, tmp_path / "out")
    arms = planning.check_arms([job], {}, 0, dry_run=True)
    job.folder.write_config(arms["grpo"].record, {})
    job.folder.write_metrics(
        {step: {"critic/score/mean": 0.8 if step < 27 else 0.0} for step in range(1, 31)}
    )
    assert planning.has_finished(job, job.folder, arms) == is_finished
    record_run(job.folder, tmp_path / "kept")
    assert (job in planning.find_finished([job], arms, tmp_path / "kept")) == is_finished


def test_a_dry_run_refuses_local_runs_that_would_share_gpus(run):
    with pytest.raises(UsageError, match="same GPUs"):
        run(RECIPES[0], scale="cluster", dry_run=True, at_once=2)


def test_every_recipe_is_here():
    folders = ["cispo", "cispo", "dual_clip", "gmpo", "off_policy", "off_policy", "reinforce"]
    assert [file.parent.name for file in RECIPES] == folders


@pytest.mark.parametrize("file", RECIPES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_every_recipe_dry_runs_at_both_scales_and_differs_in_the_loss_alone(run, file, tmp_path):
    cluster, cpu = (run(file, scale=scale, dry_run=True) for scale in ("cluster", "cpu"))
    for text in (
        "Qwen/Qwen3-30B-A3B",
        "32 prompts × 16 samples",
        "megatron ranks",
        "vllm rollout",
        "leave-one-out",
        "task:deepscaler/train",
    ):
        assert text in cluster
    if file.parent.name == "cispo":
        assert "16 updates per rollout" in cluster
        assert "16 updates per rollout" in cpu
        assert ("on 8 more ranks, lag at most 1" if "async" in file.name else "16 megatron ranks") in cluster
    differences = [line.strip() for line in (cluster + cpu).splitlines() if re.match(r"  \S+=", line)]
    allowed = (f"{ACTOR}.policy_loss.", f"{ACTOR}.clip_ratio", "algorithm.adv_estimator")
    assert differences
    assert [line for line in differences if not line.startswith(allowed)] == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("study", RECORDS)
def test_every_cpu_run_is_recorded_with_the_settings_of_todays_recipe(run, study):
    plan = run(REPO / "recipe" / f"{study}.yaml", scale="cpu", dry_run=True, record=RECORDS[study])
    assert re.search(r" (\d+) of \1 finished", plan)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor_rollout_ref.rollout.temperature=0.5", "arms differ in actor_rollout_ref.rollout.temperature"),
        ("data.shuffle=false", "arms differ in data.shuffle"),
        ("trainer.total_training_steps=9", "arms differ in trainer.total_training_steps"),
        ("reward.custom_reward_function.name=exact_reward", "arms differ in reward.custom_reward_function"),
        ("data.seed=1", "The study sets data.seed"),
        ("clip_ratio_low=1", "In the arm b: The config has no key"),
    ],
)
def test_arms_that_would_not_be_matched_are_refused(run, tmp_path, override, message):
    (tmp_path / "s.yaml").write_text(
        f"seeds: 1\nbase: {{algorithm: gmpo}}\narms: {{a: , b: {{overrides: [{override}]}}}}"
    )
    with pytest.raises(UsageError, match=message):
        run(tmp_path / "s.yaml", dry_run=True)


def test_a_study_outlives_an_arms_failure_tries_it_again_and_refuses_changed_settings(
    run, tiny, tmp_path, monkeypatch
):
    """The runs are stand-ins. tests/slow/test_study.py has real ones."""
    begun, broken = [], {"grpo"}

    def start(job, environ):
        begun.append(str(job))
        job.folder.path.mkdir(parents=True, exist_ok=True)
        job.folder.write_config(planning.check_arms([job], environ, 0, True)[job.arm].record, {})
        for step in () if job.arm in broken else (1, 2, 3):
            job.folder.append_metrics(step, {"critic/score/mean": step, "actor/nonfinite_frac": 1})
            job.folder.warn("a row was dropped")
        return SimpleNamespace(ended=lambda: True, cause_of_failure=lambda: "The run failed: out of luck")

    monkeypatch.setattr("verl_ext.studies.run.LocalRun", start)
    file = tiny_study(tiny, tmp_path, seeds=1)
    with pytest.raises(RunFailed, match="1 run failed: grpo, seed 0"):
        run(file)
    assert "grpo, seed 0: failed. The run failed: out of luck" in run.output.getvalue()
    for warning in ("a row was dropped", "nothing is learned, from step 1"):
        assert run.output.getvalue().count(f"cispo [é], seed 0: warning: {warning}") == 1
    assert "failed before its first step" in (tmp_path / "runs" / "tiny" / "report.md").read_text()
    broken.clear()
    assert "coincide on average training reward, in all 2 paired seeds" in run(file, seeds=2)
    assert begun == ["grpo, seed 0", "cispo [é], seed 0", "grpo, seed 0", "grpo, seed 1", "cispo [é], seed 1"]
    with pytest.raises(UsageError, match=r"optim\.lr: 0\.004 there, 0\.1 now"):
        run(file, overrides=[f"{ACTOR}.optim.lr=0.1"])
    (log := next(tmp_path.glob("runs/tiny/grpo/*/metrics.jsonl"))).write_text("mine\n")
    with pytest.raises(UsageError, match=f"move {log.parent} away to train it again"):
        run(file, seeds=2)
    log.parent.rename(tmp_path / "away")
    assert "in all 2 paired seeds" in run(file, seeds=2)


@pytest.mark.parametrize("trained", [(), (1, 2)])
def test_an_arm_cannot_win_if_one_of_its_runs_failed(run, tiny, tmp_path, monkeypatch, trained):
    records, broken = {}, {"b, seed 3"}

    def start(job, environ):
        if job.arm not in records:
            records[job.arm] = planning.check_arms([job], environ, 0, True)[job.arm].record
        job.folder.write_config(records[job.arm] | {"seed": job.seed}, {})
        reward = 0.1 if job.arm == "a" else 0.9 + job.seed / 100
        for step in trained if str(job) in broken else (1, 2, 3):
            job.folder.append_metrics(step, {"critic/score/mean": reward})
        return SimpleNamespace(ended=lambda: True, cause_of_failure=lambda: "out of memory")

    monkeypatch.setattr("verl_ext.studies.run.LocalRun", start)
    file, out = (
        tiny_study(tiny, tmp_path, seeds=4, arms={"a": None, "b": {"algorithm": "cispo"}}),
        tmp_path / "out",
    )
    with pytest.raises(RunFailed, match="1 run failed: b, seed 3"):
        run(file, out=out, record=tmp_path / "kept")
    reports = [compare_paths([str(folder)], None, None) for folder in (out, tmp_path / "kept")]
    for report in (json.loads((out / "report.json").read_text()), *reports):
        (verdict,) = report["verdicts"]
        assert (verdict["winner"], "1 run of b stopped early" in verdict["text"]) == (None, True)
    broken.clear()
    shutil.copytree(tmp_path / "kept", tmp_path / "outdated")
    shutil.rmtree(out)
    output = run(file, out=out, record=tmp_path / "kept")
    assert "7 of 8 finished" in output
    assert "b is better than a" in output
    assert "8 of 8 finished" in run(file, out=out, record=tmp_path / "outdated")
    for folder in ("kept", "outdated"):
        assert compare_paths([str(tmp_path / folder)], None, None)["verdicts"][0]["winner"] == "b"
