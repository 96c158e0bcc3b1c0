# @package _global_
defaults:
  - override /model_engine: megatron

actor_rollout_ref:
  actor:
    megatron:
      # mbridge is on PyPI. verl's default, megatron-bridge, is not.
      vanilla_mbridge: true
