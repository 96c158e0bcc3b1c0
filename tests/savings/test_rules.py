"""Each saving turns itself off, with a reason, where it would not be exact."""

from dataclasses import asdict

import pytest
from transformers import AutoConfig

from support.smoke import ACTOR
from verl_ext.integration.compose import compose_config
from verl_ext.integration.savings import OldPolicy, Savings, allowed_savings, old_policy_sources

OLD, ZERO, SHARED, LOGITS = asdict(Savings())


def configured(*overrides, algorithm="gmpo"):
    return compose_config(algorithm, overrides, "float32")


@pytest.mark.parametrize(
    ("overrides", "model", "off"),
    [
        ([], {}, set()),
        ([f"{ACTOR}.use_kl_loss=true"], {}, {ZERO}),
        ([f"{ACTOR}.entropy_coeff=0.01"], {}, {ZERO}),
        (["algorithm.use_kl_in_reward=true"], {}, {OLD, ZERO}),
        (["algorithm.rollout_correction.rollout_is=token"], {}, {OLD}),
        ([f"{ACTOR}.policy_loss.loss_mode=kl_cov"], {}, {OLD, ZERO}),
        ([f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size=2"], {}, {ZERO, SHARED, LOGITS}),
        (["actor_rollout_ref.model.target_modules=[q_proj,lm_head]"], {}, {SHARED, LOGITS}),
        (["hardware=gpu", "backend=megatron"], {}, {ZERO, SHARED, LOGITS}),
        ([], {"attention_dropout": 0.1}, {OLD, ZERO, SHARED, LOGITS}),
        ([], {"model_type": "gemma2"}, {SHARED, LOGITS}),
        ([], {"model_type": "mistral", "sliding_window": 64}, {SHARED, LOGITS}),
        ([], {"model_type": "qwen3_moe", "output_router_logits": True}, {ZERO, SHARED, LOGITS}),
    ],
)
def test_what_is_ruled_out(overrides, model, off):
    savings, reasons = allowed_savings(
        configured(*overrides), AutoConfig.for_model(**({"model_type": "llama"} | model))
    )
    assert {name for name, on in asdict(savings).items() if not on} == reasons.keys() == off


def test_sharing_builds_on_response_logits():
    savings, reasons = allowed_savings(
        configured(f"verl_ext.savings.{LOGITS}=false"), AutoConfig.for_model("llama")
    )
    assert (savings, list(reasons)) == (Savings(True, True, False, False), [SHARED])


def test_a_switch_that_is_off_needs_no_reason():
    result = allowed_savings(configured(f"verl_ext.savings.{SHARED}=false"), AutoConfig.for_model("llama"))
    assert result == (Savings(True, True, False, True), {})


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected"),
    [
        ("gmpo", [], ["current", "computed"]),
        ("gmpo", [f"{ACTOR}.ppo_epochs=2"], ["computed", "computed"]),
        ("gmpo", [f"{ACTOR}.shuffle=true"], ["computed", "computed"]),
        ("reinforce", [], ["current", "unused"]),
        ("reinforce", [f"+{ACTOR}.policy_loss.weight_hook=sampler"], ["current", "unused"]),
        ("reinforce", [f"+{ACTOR}.policy_loss.weight_hook=old"], ["current", "computed"]),
    ],
)
def test_which_windows_need_the_old_policy(algorithm, overrides, expected):
    config = configured(*overrides, algorithm=algorithm)
    assert old_policy_sources(config, Savings(old_policy_pass=True), 2, 1, first=True) == list(
        map(OldPolicy, expected)
    )
