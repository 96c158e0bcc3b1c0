"""`verl-ext contrast` on a job that is not the default one."""

import json
import sys
from statistics import fmean

import pytest

from support.smoke import ACTOR, run_command
from support.studies import OFF_POLICY
from verl_ext.runs.folder import RunFolder

CORRECTION = "algorithm.rollout_correction"


def test_from_a_checkpoint_on_2_ranks_under_verls_grpo_with_a_kl_term_it_has_the_next_steps_norms(
    tiny, tmp_path
):
    settings = (*OFF_POLICY, "algorithm.adv_estimator=grpo", "trainer.save_freq=1")
    settings += ("trainer.max_actor_ckpt_to_keep=2", "actor_rollout_ref.rollout.top_k=12")
    settings += (f"{CORRECTION}.rollout_is=sequence", f"{CORRECTION}.rollout_rs=token_k1")
    settings += (f"{CORRECTION}.rollout_rs_threshold='0.83_1.2'", "verl_ext.dtype=float32")
    # The warm-up keeps the initial weights for one step. In 4 bits, they put a few tokens out of bounds.
    settings += (f"{ACTOR}.optim.lr_warmup_steps=1", "actor_rollout_ref.rollout.quantization=int4")
    run = tiny.launch("grpo", tmp_path / "run", *settings, steps=2, NGPUS_PER_NODE="2").ok()
    assert 0 < run.series("rollout_corr/rollout_rs_masked_fraction")[1] < 1
    rows = [row for group in RunFolder(run.folder).rollouts.groups(2) for row in group["responses"]]
    rejected = {x for row in rows for x, masked in zip(row["ratio"], row["masked"], strict=True) if masked}
    # The loss sees a ratio of 1 there, and the record has the true one.
    assert rejected - {1}
    checkpoint = run.folder / "checkpoints" / "global_step_1"
    command = [sys.executable, "-m", "verl_ext", "contrast", "grpo", "vanilla", "gmpo", "--out", "out"]
    command += [*tiny.overrides(2), *settings, f"vanilla:{ACTOR}.clip_ratio_c=1e6"]
    command += ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"]
    run_command(command, tmp_path / "out", tiny.environment(tmp_path / "out", NGPUS_PER_NODE="2")).ok()
    updates = json.loads((tmp_path / "out" / "report.json").read_text())["updates"]
    norm = fmean(update["grad_norm"]["grpo"] for update in updates)
    assert norm == pytest.approx(run.series("actor/grad_norm")[1], rel=1e-5)
    assert [update["cosine"]["vanilla"] for update in updates] == pytest.approx([1] * 4, abs=1e-6)
    assert updates[-1]["cosine"]["gmpo"] < 0.9999


def test_a_checkpoint_of_the_last_epochs_end_still_gets_a_rollout(tiny, tmp_path):
    settings = (*OFF_POLICY, "data.train_max_samples=8", "trainer.total_epochs=1")
    run = tiny.launch("grpo", tmp_path / "run", *settings, steps=1).ok()
    command = [sys.executable, "-m", "verl_ext", "contrast", "grpo", "gmpo", "--out", "out"]
    command += [*tiny.overrides(1), *settings, "trainer.resume_mode=resume_path"]
    command += [f"trainer.resume_from_path={run.folder / 'checkpoints' / 'global_step_1'}"]
    run_command(command, tmp_path / "out", tiny.environment(tmp_path / "out")).ok()
    updates = json.loads((tmp_path / "out" / "report.json").read_text())["updates"]
    assert [update["update"] for update in updates] == [1, 2, 3, 4]
    assert max(update["grad_norm"]["grpo"] for update in updates) > 0
