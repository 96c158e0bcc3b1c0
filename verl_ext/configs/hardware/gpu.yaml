# @package _global_
data:
  train_batch_size: 128

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B
  actor:
    ppo_mini_batch_size: 32
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr: 1.0e-6

trainer:
  total_training_steps: 200
  test_freq: 20
  save_freq: 20
