# @package _global_
# VESPO, as in TRL. Its settings are the defaults of the objective.
actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: vespo
    loss_agg_mode: token-mean
