# @package _global_
hydra:
  help:
    header: "GMPO, arXiv 2507.20673. The clip is in log space."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: geo_mean
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 0.4
    clip_ratio_high: 0.4
