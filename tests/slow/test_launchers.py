"""The launchers and settings that the default tests only compose."""

import pytest

from support.smoke import ACTOR, assert_lag_reaches, assert_sampler_follows_actor
from support.weights import final_weights, initial_weights


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "dr_grpo", "gspo", "luspo", "sapo", "vespo"])
def test_it_trains(tiny, tmp_path, algorithm):
    run = tiny.launch(algorithm, tmp_path / "run", steps=2).ok()
    assert min(run.series("actor/grad_norm")) > 0
    assert_sampler_follows_actor(run)
    assert (final_weights(run) - initial_weights(tiny)).norm() > 0.5


def test_fsdp1(tiny, tmp_path):
    run = tiny.launch("grpo", tmp_path / "run", steps=2, TRAIN_BACKEND="fsdp", NGPUS_PER_NODE="2").ok()
    assert_sampler_follows_actor(run)


def test_a_lag_of_2_holds_across_a_resume(tiny, tmp_path):
    for steps in (4, 7):
        run = tiny.launch(
            "gmpo", tmp_path / "run", f"{ACTOR}.optim.lr=1e-3", steps=steps, MODE="async", MAX_LAG="2"
        ).ok()
        assert run.steps == list(range(steps + 1))
        assert_lag_reaches(run, 2)
