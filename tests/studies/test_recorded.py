"""From the records in recipe/, today's report gives what docs/results.md says of each study."""

from functools import cache

import pytest

from support.smoke import REPO
from support.studies import RECORDS
from verl_ext.studies.comparison import compare
from verl_ext.studies.comparison.loading import load_runs


@cache
def report_of(study):
    return compare(load_runs([str(RECORDS[study])]), "final_accuracy")


def by_seed(study, arm, row):
    values = list(report_of(study)["rows"][row]["arms"][arm]["by_seed"].values())
    assert len(values) >= 3
    return values


def findings(study, kind):
    return [(found["arm"], found["seed"]) for found in report_of(study)["health"] if found["kind"] == kind]


@pytest.mark.parametrize("study", ["cispo/cispo_sync", "cispo/cispo_async"])
def test_it_shows_grpos_weight_stop_at_its_clip_and_cispos_go_past_it(study):
    assert all(top == pytest.approx(1.2) for top in by_seed(study, "grpo", "probs_ratio_clamped_max"))
    assert all(1.21 < top <= 6 for top in by_seed(study, "cispo", "probs_ratio_clamped_max"))
    assert all(min(by_seed(study, arm, "grpo_would_clip_frac")) > 0 for arm in ("grpo", "cispo"))


def test_it_warns_of_the_sampler_at_a_lag_of_1_and_not_without():
    lags = {
        max(
            data.get("training/off_policy/trajectory_staleness_worst/max", 0) for data in run.metrics.values()
        )
        for run in load_runs([str(RECORDS["cispo/cispo_async"])])
    }
    assert lags == {1}
    assert [arm for arm, _ in findings("cispo/cispo_async", "sampler mismatch")] == ["cispo"] * 2
    assert findings("cispo/cispo_sync", "sampler mismatch") == []


def test_it_finds_the_dual_clip_at_work_in_every_seed():
    assert min(by_seed("dual_clip/study", "dual_clip", "pg_clipfrac_lower")) > 0
    assert findings("dual_clip/study", "a clip that never fired") == []


def test_it_says_that_reinforce_coincides_with_cispo_with_the_hook_and_not_without():
    assert ["coincide" in verdict["text"] for verdict in report_of("reinforce/study")["verdicts"]] == [
        True,
        False,
    ]
    for row in ("grad_norm", "average_reward"):
        cispo, hooked, plain = (by_seed("reinforce/study", arm, row) for arm in ("cispo", "hooked", "plain"))
        assert hooked == cispo != plain


@pytest.mark.parametrize("study", RECORDS)
def test_the_docs_give_the_figures_that_the_records_give(study):
    report = report_of(study)
    assert report["unmatched"] == []
    row = report["rows"]["final_accuracy"]
    baseline = row["arms"][next(iter(report["arms"]))]["mean"]
    assert row["differences"]
    for arm, gap in row["differences"].items():
        interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format(**gap).replace("-", "−")
        cells = f"| {baseline:.3f} | {row['arms'][arm]['mean']:.3f} | {interval} |"
        assert cells in (REPO / "docs" / "results.md").read_text(encoding="utf-8")
