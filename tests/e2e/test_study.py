"""A tiny study, from its file to its report. It is killed on the way, and given another seed later."""

import json
import subprocess
import sys

import pytest

from support.live import started
from support.smoke import run_command
from support.studies import tiny_study
from verl_ext.runs.folder import RunFolder


@pytest.fixture(scope="module")
def study(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("study")
    folder, first = home / "my study, a=$b", home / "my study, a=$b" / "grpo" / "seed_0"
    command = [sys.executable, "-m", "verl_ext", "study", str(tiny_study(tiny, home)), "--record", "kept"]
    with started([*command, "--seeds", "1"], folder, tiny.environment(folder)) as live:
        live.wait_until((folder / "cispo [é]" / "seed_0" / "train.log").exists, pause=0.1)
        live.children()
        live.process.kill()
        assert live.left_behind() == []
    before = RunFolder(first).log_file.read_bytes()
    run = run_command(command, folder, tiny.environment(folder)).ok()
    assert RunFolder(first).log_file.read_bytes() == before
    return run


def test_it_goes_on_and_shows_progress(study):
    for text in ("1 of 4 finished", "cispo [é], seed 1: step 3/3", " left]", "Verdict"):
        assert text in study.output


def test_arms_begin_alike_and_then_part_ways(study):
    def first_step(arm, seed):
        data = RunFolder(study.folder / arm / f"seed_{seed}").read_metrics()[1]
        return [data[name] for name in ("critic/score/mean", "response_length/mean", "prompt_length/mean")]

    assert (
        first_step("grpo", 0)
        == first_step("cispo [é]", 0)
        != first_step("grpo", 1)
        == first_step("cispo [é]", 1)
    )
    report = json.loads((study.folder / "report.json").read_text())
    assert report["unmatched"] == report["seeds_with_different_first_rollouts"] == []
    assert {key.rpartition(".")[2] for key in report["config_differences"]} == {
        "loss_mode",
        "clip_ratio_low",
        "clip_ratio_high",
    }
    clamped = report["rows"]["probs_ratio_clamped_max"]["arms"]
    assert clamped["grpo"]["max"] == pytest.approx(1.2)
    assert 1.21 < clamped["cispo [é]"]["max"] <= 6
    assert report["rows"]["validation_response_length"]["arms"]["grpo"]["mean"] <= 4
    assert report["rows"][report["primary"]]["differences"]["cispo [é]"]["seeds"] == 2
    assert "Responses before and after" in (study.folder / "report.html").read_text()


def test_the_records_alone_give_the_same_report_and_hold_no_path_of_the_runs(study):
    kept = study.folder.with_name("kept")
    printed = subprocess.check_output([sys.executable, "-m", "verl_ext", "compare", kept, "--format", "json"])
    assert json.loads(printed) == json.loads((study.folder / "report.json").read_text())
    assert not [file for file in kept.rglob("*.*") if study.folder.name in file.read_text()]
