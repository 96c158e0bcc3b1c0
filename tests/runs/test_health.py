"""The health rules on made-up logs. benchmarks/health.py measures their error rates on more runs."""

import runpy

import pytest

from support.smoke import ACTOR, REPO
from support.studies import LOSS, REWARD
from verl_ext.runs.health import findings

ROLLOUT, NO_SIGNAL = "actor_rollout_ref.rollout", "reward/no_signal_frac"
ENTROPY, TRUNCATED = "actor/entropy", "response_length/truncated_frac"
SEEDS = range(20)


def log_of(series):
    steps = range(len(next(iter(series.values()))))
    return {step + 1: {name: values[step] for name, values in series.items()} for step in steps}


def found(series, settings=None):
    return [(one.kind, one.step, one.end) for one in findings(log_of(series), settings or {})]


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REPO / "benchmarks")
        return runpy.run_path(str(REPO / "benchmarks" / "health.py"))


@pytest.mark.parametrize(
    ("kind", "name", "healthy", "faulty"),
    [
        ("reward collapse", REWARD, 0.8, 0.1),
        ("reward collapse", REWARD, -1, -9),
        ("entropy collapse", ENTROPY, 2, 0.1),
        ("entropy explosion", ENTROPY, 1, 4),
        ("sampler mismatch", "rollout_corr/k3_kl", 0.004, 0.5),
        ("most groups without signal", NO_SIGNAL, 0.5, 1),
        ("most groups without signal", "critic/advantages/max", 1, 0),
        ("most responses truncated", TRUNCATED, 0.2, 0.78),
        ("nothing is learned", "rollout_corr/rollout_rs_masked_fraction", 0.9, 1),
        ("nothing is learned", "actor/nonfinite_frac", 0.1, 1),
    ],
)
def test_a_finding_has_the_steps_at_which_it_began_and_ended(kind, name, healthy, faulty):
    assert found({name: [healthy] * 60}) == []
    assert found({name: [healthy] * 20 + [faulty] * 20}) == [(kind, 21, None)]
    assert found({name: [healthy] * 20 + [faulty] * 20 + [healthy] * 20}) == [(kind, 21, 40)]


def test_truncation_that_falls_from_78_to_20_percent_is_reported_with_its_end():
    # It is above a half up to step 49.
    shares = [0.78 - 0.58 * step / 100 for step in range(101)]
    (finding,) = findings(log_of({TRUNCATED: shares}), {})
    assert str(finding).startswith("most responses truncated, from step 1 to 49: ")


@pytest.mark.parametrize("name", ["8 prompts, 0.1 to 0.6 in 100 steps", "TRL, 2 prompts, reward 0.2 to 1.5"])
def test_at_most_1_in_20_healthy_runs_gets_a_finding(benchmark, name):
    assert len(benchmark["false_alarms"](benchmark["HEALTHY"][name], SEEDS)) <= 1


def test_a_fall_from_1_to_guessing_is_found_with_8_prompts(benchmark):
    scenario, kind, _ = benchmark["FAULTS"]["1.0 at step 14, then 0.5, 8 prompts"]
    runs = (findings(*benchmark["simulate"](scenario, seed)) for seed in SEEDS)
    assert sum(kind in [finding.kind for finding in run] for run in runs) >= 17


@pytest.mark.parametrize("settings", [{}, {"data.train_batch_size": 8}])
def test_a_reward_that_halves_is_a_collapse_with_or_without_a_batch_size(settings):
    rewards = [0.5 + step / 26 for step in range(14)] + [0.75] + [0.44, 0.56, 0.5] * 10
    ((kind, step, end),) = found({REWARD: rewards, "critic/score/max": [1] * 45}, settings)
    assert (kind, step in (15, 16), end) == ("reward collapse", True, None)


def test_a_rare_reward_that_is_earned_once_has_not_collapsed():
    series = {REWARD: [0] * 20 + [0.25] + [0] * 200, "critic/score/max": [1] * 221}
    assert found(series) == found(series, {"data.train_batch_size": 8}) == []


def test_advice_names_a_key_only_if_the_run_has_it():
    log = log_of({REWARD: [0.8] * 20 + [0.1] * 10})
    assert findings(log, {})[0].detail.endswith("Try a lower learning rate.")
    assert findings(log, {f"{ACTOR}.optim.lr": 0.1})[0].detail.endswith(f"Try {ACTOR}.optim.lr=0.01.")


def test_a_clip_that_counts_no_token_and_a_single_large_ratio_are_no_faults():
    series = {"actor/pg_clipfrac": [0] * 20, "actor/pg_clipfrac_lower": [0.01] * 20}
    assert found(series | {"actor/probs_ratio_max": [50] * 20}, {LOSS: "geo_mean"}) == []


@pytest.mark.parametrize("setting", [{f"{ROLLOUT}.top_p": 0.9}, {f"{ROLLOUT}.top_k": 20}])
def test_a_sampler_that_truncates_is_a_mismatch_only_if_that_is_replayed(setting):
    series = {"actor/gen_kl_error": [3] * 5}
    assert found(series, setting) == []
    assert found(series | {"actor/replay_kept_mass": [0.9] * 5}, setting) == [("sampler mismatch", 1, None)]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({f"{ROLLOUT}.quantization": "fp8"}, "rollout_is=token."),
        ({"verl_ext.max_lag": 2}, "rollout_is=token."),
        (
            {f"{ROLLOUT}.quantization": "fp8", f"{ACTOR}.policy_loss.score_centering": True},
            "quantization=null.",
        ),
        ({"verl_ext.max_lag": 2, "algorithm.rollout_correction.rollout_is": "token"}, "MAX_LAG=1."),
    ],
)
def test_a_mismatch_is_first_corrected_and_then_made_smaller(settings, remedy):
    (finding,) = findings(log_of({"actor/gen_kl_error": [3] * 5}), settings)
    assert finding.detail.endswith(remedy)


def test_verls_clip_ratio_counts_only_at_the_length_limit():
    series = {"response_length/clip_ratio": [1] * 15, "response_length/max": [7] * 15}
    assert found(series, {"data.max_response_length": 14}) == []
    assert found(series, {"data.max_response_length": 7}) == [("most responses truncated", 1, None)]


@pytest.mark.parametrize(
    ("series", "settings", "advice"),
    [
        ({REWARD: 1}, {}, "harder problems"),
        ({REWARD: 0}, {f"{ROLLOUT}.top_p": 0.95}, "easier problems"),
        ({REWARD: 1, "reward/acc/mean": 0}, {}, "easier problems"),
        ({REWARD: 0}, {f"{ROLLOUT}.top_k": 1}, "top_k=-1."),
        ({REWARD: 0.5}, {f"{ROLLOUT}.top_p": 0.1}, "top_p=1."),
        ({REWARD: 0.5}, {f"{ROLLOUT}.temperature": 0.1}, "temperature=1."),
    ],
)
def test_groups_without_signal_get_the_remedy_that_fits(series, settings, advice):
    (finding,) = findings(dict.fromkeys(range(1, 16), series | {NO_SIGNAL: 1}), settings)
    assert (finding.kind, advice in finding.detail) == ("most groups without signal", True)


def test_a_collapse_explains_the_wasted_rollouts_that_come_with_it():
    # The first 8 steps are those of a tiny model at a learning rate of 0.1.
    entropy = [2.72, 1.71, 1.38, 1.26, 1.18, 1.14, 1.11, *[1.08] * 13]
    series = {
        ENTROPY: entropy,
        NO_SIGNAL: [0.5, *[1] * 19],
        REWARD: [0.09, *[0] * 19],
        TRUNCATED: [0.97] * 20,
    }
    assert found(series) == [("entropy collapse", 4, None)]
    assert found({name: values[:8] for name, values in series.items()}) == [("entropy collapse", 4, None)]


def test_low_entropy_and_truncation_are_no_faults_once_the_reward_has_risen():
    series = {ENTROPY: [1.2] * 5 + [0.1] * 15, TRUNCATED: [0.8] * 20}
    assert found(series | {REWARD: [0.1] * 5 + [0.75] * 15}) == []
    assert found(series | {REWARD: [0.1] * 20}) == [("entropy collapse", 6, None)]


def test_an_entropy_that_is_summed_over_shorter_responses_has_not_collapsed():
    series = {ENTROPY: [900, *[50] * 5], "actor/approx_entropy": [1] * 6}
    assert found(series, {f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum"}) == []


def test_values_that_are_not_finite_are_ignored():
    rewards = [0.8] * 20 + [None, float("nan"), float("inf")] + [0.1] * 10
    assert found({REWARD: rewards}) == [("reward collapse", 24, None)]


@pytest.mark.parametrize(("reward", "found"), [(0.5, ["entropy collapse"]), (1.0, [])])
def test_a_policy_that_always_gives_one_answer_has_collapsed_though_its_reward_rose(reward, found):
    names = ("actor/entropy", "critic/score/mean", "reward/no_signal_frac")
    rows = [(2.7, 0.1, 0.0)] * 2 + [(0.01, reward, 1.0)] * 6
    metrics = {step: dict(zip(names, row, strict=True)) for step, row in enumerate(rows, start=1)}
    assert [finding.kind for finding in findings(metrics, {})] == found


@pytest.mark.parametrize(
    ("learning_steps", "reward", "kinds"),
    [(6, 0.6, []), (6, 0.45, ["entropy collapse"]), (2, 0.6, ["entropy collapse"])],
)
def test_a_policy_that_settles_on_its_best_responses_is_healthy_beside_problems_that_it_never_solves(
    learning_steps, reward, kinds
):
    names = (ENTROPY, REWARD, "rollout/best_reward", NO_SIGNAL)
    rows = [(1, 0.4, 0.6, 0.75)] * learning_steps + [(0.01, reward, reward, 1)] * 8
    assert [kind for kind, _, _ in found(dict(zip(names, zip(*rows, strict=True), strict=True)))] == kinds


def test_a_filtered_run_that_resumes_with_the_reward_of_all_its_groups_has_not_collapsed():
    filtered = {REWARD: 0.5, "training/filter_groups/evicted_samples": 9}
    log = {step: filtered | ({"rollout/uniform_reward": 0.15} if step > 20 else {}) for step in range(1, 41)}
    assert findings(log, {"data.train_batch_size": 64}) == []
