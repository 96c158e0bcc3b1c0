# @package _global_
hydra:
  help:
    header: "GRPO, arXiv 2402.03300, with its KL term to the reference policy."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: ppo_clip
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    use_kl_loss: true
    kl_loss_coef: 0.04
    kl_loss_type: low_var_kl
