# @package _global_
actor_rollout_ref:
  rollout:
    name: cpu
    load_format: auto
    max_num_seqs: 128
    agent:
      agent_loop_manager_class: verl_ext.integration.rollout_manager.CountingAgentLoopManager
