"""Comparing arms that choose or filter their prompts."""

import pytest

import verl_ext
from support.smoke import REPO
from support.studies import ACCURACY, REWARD, made_up_run
from verl_ext.launch.variables import VARIABLES
from verl_ext.runs.curves import GENERATED_TOKENS, UNIFORM_REWARD
from verl_ext.runs.folder import RunFolder
from verl_ext.studies.file import read_study


def run_with(path, seed, tokens, accuracies, reward=0.5, **algorithm):
    """The run's arm is its folder's name. It generates that many tokens in a step."""
    folder = RunFolder(path / str(seed))
    made_up_run(folder.path, path.name, seed, accuracies)
    folder.write_config(folder.read_config() | {"algorithm": algorithm}, {})
    trained = {GENERATED_TOKENS: tokens, REWARD: reward}
    folder.write_metrics(
        {n: ({} if x is None else {ACCURACY: x}) | (trained if n else {}) for n, x in enumerate(accuracies)}
    )
    return folder


def test_tokens_are_counted_to_where_the_accuracy_first_crosses_in_runs_of_any_length(tmp_path):
    run_with(tmp_path / "a", 0, 100, [0.2, None, 0.4, None, 0.8, None, 0.3])
    run_with(tmp_path / "a", 1, 100, [0.5, None, 0.4, None, 0.8, None, 0.9])
    run_with(tmp_path / "b", 0, 60, [0.2, 0.5])
    run_with(tmp_path / "b", 1, 60, [0.2, 0.4])
    result = verl_ext.compare(tmp_path, primary="tokens_to_target", target_accuracy=0.5)
    cells = result["rows"]["tokens_to_target"]["arms"]
    assert list(cells["a"]["by_seed"].values()) == [pytest.approx(250), 0]
    assert list(cells["b"]["by_seed"].values()) == [60]
    assert "1 run of b" in result["verdicts"][0]["text"]
    assert result["rows"]["generated_tokens"]["arms"]["a"]["mean"] == 100
    with pytest.raises(verl_ext.UsageError, match="--target-accuracy"):
        verl_ext.compare(tmp_path, primary="tokens_to_target")


@pytest.mark.parametrize(
    ("algorithm", "differing"),
    [
        ({"prompt_selection": "skip"}, [0]),
        ({"prompt_selection": "skip", "prompt_selection_prior": "runs/old"}, []),
        ({"filter_groups": {"enable": True}}, []),
    ],
)
def test_a_first_rollout_may_differ_only_by_a_prior_or_a_filter(tmp_path, algorithm, differing):
    run_with(tmp_path / "a", 0, 1, [0.1, 0.2], reward=0.3)
    run_with(tmp_path / "b", 0, 1, [0.1, 0.2], reward=0.5, **algorithm)
    result = verl_ext.compare(tmp_path)
    assert (result["unmatched"], result["seeds_with_different_first_rollouts"]) == ([], differing)


def test_health_and_the_reward_rows_follow_the_estimate_for_all_prompts(tmp_path):
    folder = run_with(tmp_path / "a", 0, 1, [0.5] * 41)
    estimates = {step: 0.8 + 0.01 * (step % 2) if step <= 30 else 0.1 for step in range(1, 41)}
    folder.write_metrics({step: {REWARD: 0.5, UNIFORM_REWARD: x} for step, x in estimates.items()})
    result = verl_ext.compare(tmp_path)
    assert [(found["kind"], found["step"]) for found in result["health"]] == [("reward collapse", 31)]
    assert result["rows"]["last_10_reward"]["arms"]["a"]["mean"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "Add `target_accuracy"), ("target_accuracy: 60%", "line 4: a number is needed")],
)
def test_a_study_of_tokens_needs_a_target(tmp_path, line, message):
    (file := tmp_path / "study.yaml").write_text(
        f"primary: tokens_to_target\nseeds: 2\narms: {{a: , b: }}\n{line}"
    )
    with pytest.raises(verl_ext.UsageError, match=message):
        read_study(file, "cpu", VARIABLES)


@pytest.mark.parametrize("pool", ["sparse", "dense"])
def test_the_recipes_plan_has_the_settings_of_its_files(pool):
    study = read_study(REPO / "recipe" / "prompt_selection" / f"{pool}.yaml", "cpu", VARIABLES)
    assert list(study.arms) == ["uniform", "filter_groups", "skip", "unbiased"]
    assert (study.primary, study.target_accuracy, study.seeds) == ("tokens_to_target", 0.7, list(range(8)))
