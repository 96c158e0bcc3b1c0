"""The studies recorded in recipe/: they still open, show each mechanism, and are what the docs report."""

from functools import cache

import pytest

from support.smoke import REPO
from support.studies import RECORDS
from verl_ext.runs.comparison import compare
from verl_ext.runs.curves import curve
from verl_ext.runs.loading import load_runs


@cache
def runs(study):
    return load_runs([str(RECORDS[study])])


def by_seed(study, arm, metric):
    found = [list(curve(run.metrics, metric).values()) for run in runs(study) if run.arm == arm]
    assert len(found) >= 3
    assert all(found)
    return found


@pytest.mark.parametrize("study", ["cispo/cispo_sync", "cispo/cispo_async"])
def test_grpos_weight_stops_at_its_clip_and_cispos_goes_past_it(study):
    for ratios in by_seed(study, "grpo", "actor/probs_ratio_clamped_max"):
        assert max(ratios) == pytest.approx(1.2)
    for ratios in by_seed(study, "cispo", "actor/probs_ratio_clamped_max"):
        assert 1.21 < max(ratios) <= 6
    for arm in ("grpo", "cispo"):
        assert all(max(shares) > 0 for shares in by_seed(study, arm, "actor/grpo_would_clip_frac"))


def test_the_asynchronous_sampler_is_one_step_behind():
    for arm in ("grpo", "cispo"):
        ages = by_seed("cispo/cispo_async", arm, "training/off_policy/trajectory_staleness_worst/max")
        assert {max(seed) for seed in ages} == {1}


def test_the_dual_clip_fires_in_every_seed():
    assert all(map(any, by_seed("dual_clip/study", "dual_clip", "actor/pg_clipfrac_lower")))


@pytest.mark.parametrize("metric", ["actor/grad_norm", "actor/pg_loss", "critic/score/mean"])
def test_reinforce_with_the_hook_is_cispo_and_without_it_is_not(metric):
    cispo, hooked, plain = (by_seed("reinforce/study", arm, metric) for arm in ("cispo", "hooked", "plain"))
    assert hooked == cispo != plain


@pytest.mark.parametrize("study", RECORDS)
def test_the_docs_give_the_figures_that_the_records_give(study):
    report = compare(runs(study), "final_accuracy")
    assert report["unmatched"] == []
    row = report["rows"]["final_accuracy"]
    baseline = row["arms"][next(iter(report["arms"]))]["mean"]
    assert row["differences"]
    for arm, gap in row["differences"].items():
        interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format(**gap).replace("-", "−")
        cells = f"| {baseline:.3f} | {row['arms'][arm]['mean']:.3f} | {interval} |"
        assert cells in (REPO / "docs" / "results.md").read_text(encoding="utf-8")
