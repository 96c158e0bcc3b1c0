# @package _global_
hydra:
  help:
    header: "VESPO, as in TRL. (k, lambda) keep their defaults: (2, 3) where A >= 0, else (3, 2)."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vespo
    loss_agg_mode: token-mean
