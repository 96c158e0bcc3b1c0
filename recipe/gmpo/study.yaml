format_version: 1
extends: ../common.yaml
description: Does GMPO's geometric mean beat GRPO's arithmetic one?

base:
  overrides:
    # GMPO always averages within a sequence first, so here GRPO does too.
    actor_rollout_ref.actor.loss_agg_mode: seq-mean-token-mean

arms:
  grpo:
  gmpo:
    algorithm: gmpo
