# @package _global_
hydra:
  help:
    header: "DAPO, arXiv 2503.14476: a higher upper clip, dynamic sampling and a soft length penalty."

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: ppo_clip
    loss_agg_mode: token-mean
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28

algorithm:
  filter_groups:
    enable: true
    metric: acc

reward:
  reward_manager:
    name: dapo
  reward_kwargs:
    max_resp_len: ${data.max_response_length}
    overlong_buffer_cfg:
      enable: true
      len: ${verl_ext.overlong_buffer}
      penalty_factor: 1.0
      log: false
