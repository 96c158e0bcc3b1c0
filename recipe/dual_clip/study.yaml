format_version: 1
extends: ../common.yaml
description: Does a second clip, on large ratios with a negative advantage, help PPO's?

arms:
  single_clip:
  dual_clip:
    algorithm: dual_clip

# It fires only at a ratio of 3, so the policy has to move far within a rollout.
scales:
  cluster:
    overrides:
      actor_rollout_ref.actor.ppo_epochs: 2
      actor_rollout_ref.actor.optim.lr: 1e-6
  cpu:
    overrides:
      actor_rollout_ref.actor.optim.lr: 6e-5
