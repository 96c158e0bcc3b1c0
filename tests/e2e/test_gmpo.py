"""The GMPO launcher, start to finish, on real verl, Ray and FSDP."""

import json

import pytest
import yaml

from support.smoke import WITH_KL, assert_lag_reaches, assert_reward_rises, smoke
from support.weights import assert_export_scores_the_same


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    return smoke(tiny, "gmpo", tmp_path_factory.mktemp("gmpo") / "run")


def test_the_terminal_shows_plan_progress_and_result_and_no_chatter(run):
    for text in (
        "2 updates per rollout",
        "step 12/12  reward",
        " left",
        "accuracy",
        "answer found",
        "before",
        "after",
    ):
        assert text in run.output
    assert len(run.output.splitlines()) < 34
    assert "pid=" in (run.folder / "train.log").read_text()


def test_the_run_folder(run):
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (config["format_version"], config["versions"]["verl"]) == (1, "0.9.1")
    assert "${" not in json.dumps(config)
    assert (run.folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [path.name for path in (run.folder / "checkpoints").glob("global_step_*")] == ["global_step_12"]
    assert "zero_advantage_rows is off: the KL term needs every row" in (run.folder / "train.log").read_text()


def test_another_run_on_the_same_folder_is_refused_and_changes_nothing(run, tiny):
    before = run.records
    refused = tiny.launch("cispo", run.folder, *WITH_KL, steps=20)
    assert refused.code == 2
    assert "loss_mode: geo_mean there, cispo now" in refused.output
    assert "Traceback" not in refused.output
    assert run.records == before


def test_the_exported_model_scores_what_the_last_validation_scored(run, tiny, tmp_path):
    assert_export_scores_the_same(run, tiny, tmp_path / "model")


def test_asynchronous_training_lags_by_one_version_and_no_more(run, tiny, tmp_path):
    lagging = tiny.launch("gmpo", tmp_path / "run", steps=10, MODE="async").ok()
    assert_lag_reaches(lagging, 1)
    assert_lag_reaches(run, 0)
    # The first step has no lag, so there the sampler is the old policy.
    assert lagging.series("training/rollout_probs_diff_max")[0] < 1e-4
    assert min(lagging.series("actor/gen_kl_error")[1:]) > 100 * max(run.series("actor/gen_kl_error"))
    assert_reward_rises(lagging)
