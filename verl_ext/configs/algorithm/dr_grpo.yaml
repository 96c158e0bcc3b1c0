# @package _global_
hydra:
  help:
    header: "Dr. GRPO, arXiv 2503.20783: no division by the response's length or the group's deviation."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: ppo_clip
    loss_agg_mode: seq-mean-token-sum-norm
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    loss_scale_factor: ${data.max_response_length}

algorithm:
  norm_adv_by_std_in_grpo: false
