"""The opening of a comparison, and the runs that it shows one by one."""

import io
import json
import math
from pathlib import Path

import pytest

from support.studies import ACCURACY, RECORDS, REWARD
from verl_ext.launch.terminal import plain_console
from verl_ext.studies.comparison import compare, compare_paths
from verl_ext.studies.comparison.loading import Run
from verl_ext.studies.report import markdown, print_report
from verl_ext.studies.report.lines import plot_data

BATCH = {"data.train_batch_size": 4, "actor_rollout_ref.rollout.n": 8}
STEP = {REWARD: 0.5, "response_length/mean": 2.5, "timing_s/step": 3}
LOW, MIDDLE, HIGH = [0.1, 0.2, 0.3], [0.31, 0.4, 0.49], [0.6, 0.71, 0.8]


def arms_of(grid=False, **finals):
    return [
        Run(
            Path(f"{arm}{seed}"),
            {1: {ACCURACY: final}},
            {"verl_ext.study.grid": grid and [f"x={arm}"]},
            arm,
            seed,
        )
        for arm, by_seed in finals.items()
        for seed, final in enumerate(by_seed)
    ]


@pytest.mark.parametrize(
    ("runs", "summary"),
    [
        (arms_of(a=MIDDLE, b=HIGH, c=LOW), "b beats a. a beats c. b is highest at 0.70."),
        (arms_of(a=LOW, b=HIGH, c=HIGH), "b and c beat a. b and c are highest at 0.70."),
        (arms_of(grid=True, a=LOW, b=HIGH, c=HIGH), "No winner. b and c are highest at 0.70."),
        (arms_of(grid=True, a=LOW, b=HIGH, c=MIDDLE), "b wins. b is highest at 0.70."),
        (
            arms_of(a=LOW, b=[0.9, 0.9, math.nan]),
            "No winner. b is highest at 0.90. b got no result in 1 of 3 seeds.",
        ),
        (
            arms_of(a=LOW, **{arm: [-0.9, -0.801, math.nan] for arm in "bcde"}),
            "a beats b, c, d and 1 more. a is highest at 0.20. 4 of 15 runs got no result, in 4 arms.",
        ),
        (arms_of(a=LOW), "There is only one arm, so there is nothing to compare."),
    ],
)
def test_the_summary(runs, summary):
    assert compare(runs)["summary"] == summary


def test_an_80_column_terminal_and_markdown_open_with_the_answer_and_cut_no_name():
    result, console = (
        compare_paths([str(RECORDS["off_policy/harsh"])], None, None),
        plain_console(io.StringIO()),
    )
    console.width = 80
    print_report(result, console)
    text = console.file.getvalue()
    answer = "No winner. gmpo is highest at 0.80. cispo collapsed in 4 of 10 seeds."
    assert text.splitlines()[2].startswith(answer)
    assert markdown(result).splitlines()[2].startswith(answer)
    assert "0 (seed 10, collapsed)" in text
    names = {*result["arms"], *result["config_differences"], "would_clip_and_low_prob_frac"}
    words = {word.rstrip(".,:") for word in text.split()}
    assert {word for word in words if any(name.startswith(word) for name in names) and "_" in word} <= names
    assert names <= words
    assert max(len(line) for line in text.splitlines() if "─" in line) <= 80
    assert text.index("accuracy (primary)") < text.index("average training") < text.index("pg_clipfrac")


@pytest.mark.parametrize(
    ("settings", "second_step", "tokens"),
    [
        (BATCH, {}, [0, 80, 160]),
        (BATCH, {"rollout/generated_tokens": 500}, [0, 80, 580]),
        ({}, {}, None),
        (BATCH | {"algorithm.filter_groups.enable": True}, {}, None),
        (BATCH, {"num_turns/max": 4}, None),
        (BATCH, {"training/off_policy/evicted_samples": 1}, None),
    ],
)
def test_tokens_are_derived_only_where_that_is_exact(settings, second_step, tokens):
    result = compare([Run(Path("a"), {0: {ACCURACY: 0}, 1: STEP, 2: STEP | second_step}, settings, "a")])
    assert result["runs"][0]["totals"] == {"seconds": [0, 3, 6]} | ({"tokens": tokens} if tokens else {})
    assert ("tokens" in plot_data(result)["axes"]) == bool(tokens)


def test_a_log_that_skips_steps_has_no_totals():
    assert compare([Run(Path("a"), {2: STEP, 4: STEP}, BATCH, "a")])["runs"][0]["totals"] == {}


def test_a_long_curve_is_averaged_and_a_seed_that_stopped_is_drawn_but_not_in_the_mean():
    def run(seed, steps):
        metrics = {step: STEP | {REWARD: step * (seed + 1)} for step in range(1, steps + 1)}
        return Run(Path(str(seed)), metrics, BATCH, "a", seed)

    result = compare([run(0, 400), run(1, 4)])
    whole, stopped, mean = (line["points"] for line in plot_data(result)["panels"]["training reward"])
    assert (whole[-1], len(whole), mean) == ([400, 400 * 80, 400 * 3 / 60, 399.5], 200, whole)
    assert stopped == [[2, 160, 0.1, 3], [4, 320, 0.2, 7]]
    assert result["summary"].endswith("a stopped early in 1 of 2 seeds.")


def test_trls_logs_get_one_note_and_no_list_of_verls_metrics(tmp_path):
    history = [{"step": step, "reward": 0.5, "eval_reward": 0.5} for step in (10, 20)]
    for seed in range(2):
        (tmp_path / f"trl_seed{seed}.json").write_text(json.dumps({"log_history": history}))
    (note,) = compare_paths([str(file) for file in tmp_path.iterdir()], None, None)["notes"]
    assert note.startswith("Every run: TRL counts updates as steps")
