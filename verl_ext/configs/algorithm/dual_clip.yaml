# @package _global_
hydra:
  help:
    header: "Dual-clip PPO, arXiv 1912.09729."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: dual_clip
    loss_agg_mode: token-mean
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
