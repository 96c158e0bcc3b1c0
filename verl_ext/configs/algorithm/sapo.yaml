# @package _global_
hydra:
  help:
    header: "SAPO, as in verl and TRL: a smooth gate in place of the clip."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: sapo
    loss_agg_mode: seq-mean-token-mean
    tau_pos: 1.0
    tau_neg: 1.05
