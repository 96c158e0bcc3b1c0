# @package _global_
actor_rollout_ref:
  rollout:
    name: cpu
    load_format: auto
    enable_prefix_caching: ${verl_ext.savings.shared_prompt}
    max_num_seqs: 128
    agent:
      agent_loop_manager_class: verl_ext.integration.rollout.manager.CountingAgentLoopManager
