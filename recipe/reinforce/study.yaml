format_version: 1
extends: ../common.yaml
description: Does REINFORCE need a weight off-policy? With the hook on the old policy it must equal CISPO.

arms:
  cispo:
    algorithm: cispo
  hooked:
    algorithm: reinforce
    overrides:
      actor_rollout_ref.actor.policy_loss:
        +weight_hook: old
        +weight_hook_low: 0.0
        +weight_hook_high: 6.0
  plain:
    algorithm: reinforce
