format_version: 1
extends: ../common.yaml
description: Does CISPO beat GRPO, with 16 updates a rollout?

arms:
  grpo:
  cispo:
    algorithm: cispo

scales:
  cpu:
    seeds: 6
    overrides:
      actor_rollout_ref.actor.ppo_mini_batch_size: 1
