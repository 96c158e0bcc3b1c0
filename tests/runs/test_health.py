import numpy as np
import pytest

from support.studies import LOSS, REWARD
from verl_ext.runs.health import findings


def found(series, settings=None, ended=True):
    steps = range(len(next(iter(series.values()))))
    metrics = {step + 1: {name: values[step] for name, values in series.items()} for step in steps}
    return [(finding.kind, finding.step) for finding in findings(metrics, settings or {}, ended)]


@pytest.mark.parametrize(
    ("kind", "step", "name", "ill", "well"),
    [
        ("entropy collapse", 3, "actor/entropy", [2, 1, 0.1, 0.1, 0.05], [2, 0.1, 0.1, 1, 0.5]),
        ("entropy explosion", 2, "actor/entropy", [1, 2.9, 4, 3], [1, 2.2, 1.6, 1]),
        ("reward collapse", 4, REWARD, [0.7, 0.8, 0.9, 0.2, 0.1, 0], [0.7, 0.8, 0.9, 0.2, 0.7, 0.8]),
        ("reward collapse", 4, REWARD, [-2, -1, -1, -9, -9, -8], [-9, -8, -6, -3, -2, -1]),
        ("ratio outliers", 2, "actor/probs_ratio_max", [2, 90, 3], [2, 9, 3]),
        ("sampler mismatch", 3, "actor/token_mult_prob_error", [1, 1, 2295], [1, 1.02, 1.05]),
        ("sampler mismatch", 1, "rollout_corr/k3_kl", [0.5, 0], [0.004, 0]),
        (
            "most groups without signal",
            2,
            "reward/no_signal_frac",
            [0, *[1, 0.75, 0.9] * 2],
            [1, 1, 1, 0.5, 1, 1, 1],
        ),
        ("most groups without signal", 1, "critic/advantages/max", [0, 0, 0], [0, 1, 0]),
        ("most responses truncated", 1, "response_length/truncated_frac", [0.9, 0.8, 0.6], [0.9, 0.8, 0.1]),
        ("nothing is learned", 2, "rollout_corr/rollout_rs_masked_fraction", [0.5, 1], [0.5, 0.9]),
        ("nothing is learned", 1, "actor/nonfinite_frac", [1], [0.1]),
        ("a clip that never fired", 1, "actor/pg_clipfrac", [0, 0, 0], [0, 0.001, 0]),
    ],
)
def test_each_finding_has_the_step_where_it_began(kind, step, name, ill, well):
    assert found({name: ill}) == [(kind, step)]
    assert found({name: well}) == []


@pytest.mark.parametrize("setting", [{"top_p": 0.9}, {"top_k": 20}])
def test_a_sampler_that_truncates_is_not_blamed(setting):
    settings = {f"actor_rollout_ref.rollout.{key}": value for key, value in setting.items()}
    assert found({"actor/token_mult_prob_error": [3]}, settings) == []


def test_a_rare_reward_that_flickers_has_not_collapsed():
    assert found({REWARD: [0.05, 0.06, 0.05, 0, 0.01, 0], "critic/score/max": [1] * 6}) == []


def found_in_draws(chances, prompts, seed):
    """Each step's reward from 4 samples of prompts that differ widely in how hard they are."""
    random, mean = np.random.default_rng(seed), np.array(chances)[:, None]
    solved = random.binomial(4, random.beta(mean, 1 - mean, (len(chances), prompts)))
    series = {REWARD: (solved.mean(1) / 4).tolist(), "critic/score/max": [1] * len(chances)}
    return found(series, {"data.train_batch_size": prompts})


@pytest.mark.parametrize("chance", [0.15, 0.3, 0.5])
def test_the_draw_of_8_prompts_is_no_collapse_in_100_steps(chance):
    assert sum(bool(found_in_draws([chance] * 100, 8, seed)) for seed in range(100)) <= 5


@pytest.mark.parametrize(("prompts", "steps"), [(8, 10), (128, 1)])
def test_a_true_fall_is_found_the_sooner_the_larger_the_batch(prompts, steps):
    runs = (dict(found_in_draws([0.3] * 100 + [1e-6] * steps, prompts, seed)) for seed in range(100))
    assert sum(run.get("reward collapse") in range(96, 102) for run in runs) >= 95


def test_a_fall_in_the_last_step_counts_once_the_run_has_ended_and_its_batch_is_known():
    series, batch = {REWARD: [0.6, 0.6, 0.6, 0], "critic/score/max": [1] * 4}, {"data.train_batch_size": 16}
    assert found(series, batch) == [("reward collapse", 4)]
    assert found(series, batch, ended=False) == found(series) == []


def test_verls_clip_ratio_counts_only_at_the_length_limit():
    series = {"response_length/clip_ratio": [1, 1, 1], "response_length/max": [7, 7, 7]}
    assert found(series, {"data.max_response_length": 14}) == []
    assert found(series, {"data.max_response_length": 7}) == [("most responses truncated", 1)]


def test_only_a_loss_with_a_clip_can_have_an_idle_one_and_only_at_the_end():
    idle = {"actor/pg_clipfrac": [0, 0]}
    assert found(idle, {LOSS: "reinforce"}) == found(idle, ended=False) == []
    assert found(idle, {LOSS: "a_users_own"}) == []
    series = {"actor/pg_clipfrac": [0.1], "actor/pg_clipfrac_lower": [0]}
    assert (len(found(series, {LOSS: "dual_clip"})), len(found(series, {LOSS: "ppo_clip"}))) == (1, 0)


ROLLOUT, SILENT = "actor_rollout_ref.rollout", "reward/no_signal_frac"
RISING = [0.1, 0.1, 0.2, 0.3, 0.3, 0.5]


@pytest.mark.parametrize(
    ("entropy", "reward", "drawn", "settings", "kind", "advice"),
    [
        (0.01, 0, 0.01, {"actor_rollout_ref.actor.optim.lr": 0.1}, "entropy collapse", "optim.lr=0.01."),
        (0.01, 0.5, 0.01, {}, "entropy collapse", "a lower actor_rollout_ref.actor.optim.lr"),
        (0.25, 0, 0.25, {}, "entropy collapse", "a lower actor_rollout_ref.actor.optim.lr"),
        (2, 0, None, {f"{ROLLOUT}.top_p": 0.95}, "task too hard", "easier problems"),
        (2, 0, None, {f"{ROLLOUT}.top_k": 1}, "the sampler truncates", "top_k=-1."),
        (0.01, 1, 0.01, {}, "task solved", "harder problems"),
        (2, 0, 2, {}, "task too hard", "easier problems"),
        (2, 0.1, 1.8, {f"{ROLLOUT}.top_p": 0.95}, "task too hard", "easier problems"),
        (2, 0, 0, {f"{ROLLOUT}.top_k": 1}, "the sampler truncates", "top_k=-1."),
        (2, 0.5, 0.1, {f"{ROLLOUT}.top_p": 0.1}, "the sampler truncates", "top_p=1."),
        (2, 0.5, 2, {f"{ROLLOUT}.temperature": 0.1}, "the sampler is too cold", "temperature=1."),
        (2, 0.5, 2, {f"{ROLLOUT}.n": 2}, "most groups without signal", "rollout.n=4."),
    ],
)
def test_groups_without_signal_get_the_one_cause_that_the_numbers_show(
    entropy, reward, drawn, settings, kind, advice
):
    data = {"actor/entropy": entropy, REWARD: reward, SILENT: 1, "rollout_corr/rollout_log_ppl": drawn}
    # The estimate from the drawn tokens falls under a sampler that truncates, and the exact entropy does not.
    metrics = dict.fromkeys(range(2, 9), data | {"actor/approx_entropy": drawn})
    first = data | {"actor/entropy": 2, "actor/approx_entropy": 2, "critic/score/max": reward and 1}
    (finding,) = findings({1: first, **metrics}, settings, ended=False)
    assert (finding.kind, advice in finding.detail) == (kind, True)


@pytest.mark.parametrize(
    ("entropy", "silent_at_first", "kinds"),
    [
        # From a tiny model at a learning rate of 0.1.
        ([2.72, 1.71, 1.38, 1.26, 1.18, 1.14, 1.11, 1.08], 0.5, ["entropy collapse"]),
        ([2.72] * 8, 0.5, ["reward collapse"]),
        ([2.72] * 8, 0.875, ["task too hard", "most responses truncated"]),
    ],
)
def test_a_task_on_which_the_model_lost_its_signal_is_not_too_hard(entropy, silent_at_first, kinds):
    series = {"actor/entropy": entropy, SILENT: [silent_at_first, *[1] * 7], REWARD: [0.09, *[0] * 7]}
    series |= {"critic/score/max": [1, *[0] * 7], "response_length/truncated_frac": [0.97] * 8}
    assert [kind for kind, _ in found(series)] == kinds


def test_what_training_is_curing_is_no_fault():
    wasted = dict.fromkeys((SILENT, "response_length/truncated_frac"), [0.8] * 6) | {
        "critic/score/max": [1] * 6
    }
    assert found(wasted | {REWARD: RISING}) == []
    assert found(wasted | {REWARD: [0.1] * 6}) == [("task too hard", 1), ("most responses truncated", 1)]
    assert found({name: values[:5] for name, values in wasted.items()}, ended=False) == []


def test_an_entropy_that_is_summed_over_shorter_responses_has_not_collapsed():
    series = {"actor/entropy": [900, 50, 50, 50], "actor/approx_entropy": [1, 1, 1, 1]}
    assert found(series, {"actor_rollout_ref.actor.loss_agg_mode": "seq-mean-token-sum"}) == []


@pytest.mark.parametrize(
    "series",
    [{REWARD: [0] * 6, "critic/score/min": [-1] * 6}, {REWARD: [0.5] * 6, "reward/acc/mean": [0] * 6}],
    ids=["a penalty", "a reward for the format"],
)
def test_a_model_that_is_never_right_has_not_solved_its_task(series):
    ((kind, _),) = found(series | {SILENT: [1] * 6})
    assert kind in ("task too hard", "most groups without signal")


def test_a_slow_learner_and_one_that_grows_sure_of_right_answers_are_healthy():
    top = {"critic/score/max": [1] * 8}
    assert found(top | {REWARD: [0.55] * 8, SILENT: [0.55] * 8}) == []
    assert (
        found(top | {REWARD: [0.1, 0.1, 0.5, *[0.75] * 5], "actor/entropy": [1.2, 1, 0.5, *[0.1] * 5]}) == []
    )
