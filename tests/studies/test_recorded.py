"""From the records in recipe/, today's report gives what docs/results.md says of each study."""

import json
import runpy
from functools import cache
from statistics import fmean

import pytest

from support.smoke import REPO
from support.studies import RECORDS
from verl_ext.runs.record import TABLE, read_table
from verl_ext.studies.comparison import compare
from verl_ext.studies.comparison.loading import load_runs
from verl_ext.studies.report import markdown

RESULTS = (REPO / "docs" / "results.md").read_text(encoding="utf-8")


@cache
def report_of(study, baseline=None):
    return compare(load_runs([str(RECORDS[study])]), "final_accuracy", baseline)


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


def test_the_asynchronous_runs_lag_by_1():
    lags = {
        max(
            data.get("training/off_policy/trajectory_staleness_worst/max", 0) for data in run.metrics.values()
        )
        for run in load_runs([str(RECORDS["cispo/cispo_async"])])
    }
    assert lags == {1}


def test_it_finds_the_dual_clip_at_work_in_every_seed():
    assert min(by_seed("dual_clip/study", "dual_clip", "pg_clipfrac_lower")) > 0


def test_it_says_that_reinforce_coincides_with_cispo_with_the_hook_and_not_without():
    assert ["coincide" in verdict["text"] for verdict in report_of("reinforce/study")["verdicts"]] == [
        True,
        False,
    ]
    for row in ("grad_norm", "average_reward"):
        cispo, hooked, plain = (by_seed("reinforce/study", arm, row) for arm in ("cispo", "hooked", "plain"))
        assert hooked == cispo != plain


def assert_in_the_docs(report, arms):
    assert report["unmatched"] == []
    row = report["rows"]["final_accuracy"]
    baseline = row["arms"][next(iter(report["arms"]))]["mean"]
    assert arms
    for arm in arms:
        interval = "{mean:+.3f} [{low:+.3f}, {high:+.3f}]".format(**row["differences"][arm]).replace("-", "−")
        assert f"| {baseline:.3f} | {row['arms'][arm]['mean']:.3f} | {interval} |" in RESULTS


@pytest.mark.parametrize("study", RECORDS)
def test_the_docs_give_the_figures_that_the_records_give(study):
    assert_in_the_docs(report_of(study), list(report_of(study)["arms"])[1:])


@pytest.mark.parametrize("study", RECORDS)
def test_the_committed_report_is_the_one_that_the_records_give(study):
    assert (RECORDS[study] / "report.md").read_text(encoding="utf-8") == markdown(report_of(study))


@pytest.mark.parametrize("setting", ["mild", "harsh"])
def test_the_docs_give_the_part_of_gmpos_mean(setting):
    assert_in_the_docs(report_of(f"off_policy/{setting}", "grpo_wide"), ["gmpo"])


def test_each_run_that_ends_at_0_is_found_to_have_collapsed():
    ends = report_of("off_policy/harsh")["rows"]["final_accuracy"]["arms"]
    at_0 = {(arm, int(seed)) for arm in ends for seed, value in ends[arm]["by_seed"].items() if value == 0}
    assert len(at_0) == 3
    assert at_0 <= set(findings("off_policy/harsh", "reward collapse"))


@pytest.mark.parametrize("study", [name for name in RECORDS if name != "off_policy/harsh"])
def test_no_other_study_has_a_finding(study):
    assert report_of(study)["health"] == []


@pytest.mark.parametrize("setting", ["mild", "harsh"])
def test_the_contrast_is_of_the_studys_first_rollout_and_the_docs_give_its_cosines(setting):
    records = RECORDS[f"off_policy/{setting}"]
    updates = json.loads((records.with_name(f"contrast_{setting}") / "report.json").read_text())["updates"]
    (run,) = load_runs([str(records / "grpo_wide" / "seed_10")])
    norm = fmean(update["grad_norm"]["grpo@wide"] for update in updates)
    assert norm == pytest.approx(run.metrics[1]["actor/grad_norm"], rel=1e-5)
    # The first update that has a gradient is on-policy.
    moved = [update["cosine"] for update in updates if update["grad_norm"]["grpo@wide"]][1:]
    columns = ([cosines[name] for cosines in moved] for name in ("grpo", "gmpo", "cispo"))
    assert " | ".join(f"{fmean(column):.2f} ({min(column):.2f})" for column in columns) in RESULTS


def test_the_docs_and_the_advice_follow_the_study_of_a_quantized_sampler():
    records = REPO / "recipe/score_centering/results"
    report, actors = (
        compare(load_runs([str(records)]), "final_accuracy"),
        json.loads((records / "actors.json").read_text()),
    )
    assert (records / "report.md").read_text(encoding="utf-8") == markdown(report)
    row = report["rows"]["final_accuracy"]
    for arm, result in row["arms"].items():
        assert len(result["by_seed"]) == len(actors[arm]) == 8
        assert f"| {result['mean']:.2f} | {fmean(actors[arm].values()):.2f} |" in RESULTS
    for difference in row["differences"].values():
        assert "{mean:+.2f} [{low:+.2f}, {high:+.2f}]".format(**difference) in RESULTS
    assert max(row["arms"], key=lambda arm: row["arms"][arm]["mean"]) == "tis"
    warned = [x for x in report["health"] if (x["arm"], x["kind"]) == ("uncorrected", "sampler mismatch")]
    assert {finding["detail"].rpartition(".rollout_correction.")[2] for finding in warned} == {
        "rollout_is=token."
    }


def test_the_docs_follow_the_study_of_rollback():
    records = REPO / "recipe/rollback/results"
    report, figures = compare(load_runs([str(records)])), runpy.run_path(str(records.with_name("figures.py")))
    assert (records / "report.md").read_text(encoding="utf-8") == markdown(report)
    for arm in ("warn", "rollback"):
        runs = [run for run in read_table(records / TABLE) if run.path.parent.name == arm]
        collapsed = sum(map(figures["has_collapsed"], runs))
        near_best = sum(figures["ends_near_its_best"](run, 10) for run in runs)
        reward, accuracy, tokens = (
            report["rows"][row]["arms"][arm]["mean"]
            for row in ("last_10_reward", "final_accuracy", "generated_tokens")
        )
        assert len(runs) == 10
        assert (
            f"| `{arm}` | {collapsed} | {near_best} | {reward:.2f} | {accuracy:.2f} | {tokens:,.0f} |"
            in RESULTS
        )


@pytest.mark.parametrize("pool", ["sparse", "dense"])
def test_the_docs_follow_the_study_of_prompt_selection(pool):
    records = REPO / "recipe/prompt_selection/results" / pool
    runs = load_runs([str(records)])
    report = compare(runs)
    assert (report["primary"], report["unmatched"]) == ("tokens_to_target", [])
    seeds = [sorted(run.seed for run in runs if run.arm == arm) for arm in report["arms"]]
    assert seeds == [list(range(8))] * 4
    assert (records / "report.md").read_text(encoding="utf-8") == markdown(report)
    row = report["rows"]["tokens_to_target"]
    uniform = row["arms"]["uniform"]["mean"]
    assert f"| {pool} | `uniform` | {uniform:,.0f} |" in RESULTS
    for arm in ("filter_groups", "skip", "unbiased"):
        tokens = row["arms"][arm]["mean"]
        interval = "{mean:+,.0f} [{low:+,.0f}, {high:+,.0f}]".format(**row["differences"][arm]).replace(
            "-", "−"
        )
        assert f"| {pool} | `{arm}` | {tokens:,.0f} | {tokens / uniform:.2f} | {interval} |" in RESULTS
