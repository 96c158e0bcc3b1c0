format_version: 1
extends: cispo_sync.yaml
description: Does CISPO beat GRPO, with 16 updates a rollout and a sampler that is one step behind?

base:
  variables:
    MODE: async
    MAX_LAG: 1
  overrides:
    # No truncation: this is above e^20, at which verl caps every weight.
    algorithm.rollout_correction.rollout_is_threshold: 1e9

scales:
  cluster:
    overrides:
      actor_rollout_ref.actor:
        # In this mode verl's schedule counts updates, so these are the same 10 steps.
        optim.lr_warmup_steps: 160
        # Training has only one node, whose GPUs cannot also hold Adam's state.
        +optim.override_optimizer_config.optimizer_cpu_offload: true
        +optim.override_optimizer_config.optimizer_offload_fraction: 1.0
        +optim.override_optimizer_config.use_precision_aware_optimizer: true
  cpu:
    seeds: 3
