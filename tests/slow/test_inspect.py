"""Recorded rollouts of a job that is not the default one: long responses, 2 ranks, verl's grpo, a KL term."""

import sys

import torch
from selenium.webdriver.support.wait import WebDriverWait

from support.browser import opened, texts
from support.smoke import ACTOR, run_command
from support.tiny_model import make_tiny_model
from support.weights import final_weights, initial_weights
from verl_ext.runs.folder import RunFolder

TOKENS, STEPS = 2000, 2


def test_recording_long_responses_changes_no_weight_and_the_page_shows_them_whole(tiny, tmp_path):
    model = make_tiny_model(tmp_path / "model", context=2 * TOKENS)
    settings = [f"data.max_response_length={TOKENS}", "actor_rollout_ref.rollout.ignore_eos=true"]
    settings += ["data.train_batch_size=2", f"{ACTOR}.ppo_mini_batch_size=1", "data.val_max_samples=1"]
    settings += [f"{ACTOR}.ppo_max_token_len_per_gpu={2 * TOKENS}", "trainer.val_before_train=false"]
    settings += ["algorithm.adv_estimator=grpo", f"{ACTOR}.policy_loss.loss_mode=vanilla"]
    variables = {"steps": STEPS, "MODEL_PATH": str(model), "NGPUS_PER_NODE": "2"}
    on, off = (
        tiny.launch("grpo", tmp_path / n, *settings, f"verl_ext.rollouts.every={n}", **variables).ok()
        for n in "10"
    )
    print(*(f"{name}: {on.series(f'timing_s/{name}')} s" for name in ("record_rollouts", "step")))
    assert torch.equal(final_weights(on), final_weights(off))
    assert (final_weights(on) - initial_weights(tiny)).norm() > 0.1
    assert RunFolder(off.folder).rollouts.sizes() == {}
    rows = [row for group in RunFolder(on.folder).rollouts.groups(STEPS) for row in group["responses"]]
    assert len(rows) == 16
    assert {len(row[name]) for row in rows for name in ("tokens", "weight", "ratio", "entropy")} == {TOKENS}

    run_command([sys.executable, "-m", "verl_ext", "inspect", str(on.folder)], on.folder, None).ok()
    with opened(on.folder / "rollouts.html") as page:
        WebDriverWait(page, 60).until(lambda _: texts(page, "#status") != [""])
        assert page.get_log("browser") == []
