# @package _global_
hydra:
  help:
    header: "REINFORCE with a group baseline."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: reinforce
    loss_agg_mode: token-mean

algorithm:
  adv_estimator: reinforce
