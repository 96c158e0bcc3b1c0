# @package _global_
hydra:
  help:
    header: "CISPO, arXiv 2506.13585. Ratio bounds are [1 - low, 1 + high], so [0, 6]."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: cispo
    loss_agg_mode: token-mean
    clip_ratio_low: 1.0
    clip_ratio_high: 5.0
