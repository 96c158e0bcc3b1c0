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
        ("reward collapse", 4, REWARD, [0.7, 0.8, 0.9, 0.2, 0.1, 0], [0.7, 0.8, 0.9, 0.2, 0.7, 0.8]),
        ("reward collapse", 4, REWARD, [-2, -1, -1, -9, -9, -8], [-9, -8, -6, -3, -2, -1]),
        ("ratio outliers", 2, "actor/probs_ratio_max", [2, 90, 3], [2, 9, 3]),
        ("sampler mismatch", 3, "actor/token_mult_prob_error", [1, 1, 2295], [1, 1.02, 1.05]),
        ("sampler mismatch", 1, "rollout_corr/k3_kl", [0.5, 0], [0.004, 0]),
        ("most groups without signal", 2, "reward/no_signal_frac", [0, 1, 0.6, 0.9], [1, 1, 0.5, 1]),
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
