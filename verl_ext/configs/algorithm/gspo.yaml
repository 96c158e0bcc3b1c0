# @package _global_
hydra:
  help:
    header: "GSPO, arXiv 2507.18071. The clip is on the sequence's ratio."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: gspo
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 3.0e-4
    clip_ratio_high: 4.0e-4
