# @package _global_
hydra:
  help:
    header: "LUSPO, as in TRL: GSPO without its bias against long responses."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: luspo
    loss_agg_mode: seq-mean-token-sum
    clip_ratio_low: 2.0e-3
    clip_ratio_high: 2.5e-3
