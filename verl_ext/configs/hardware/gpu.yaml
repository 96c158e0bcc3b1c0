# @package _global_
data:
  train_batch_size: 128

actor_rollout_ref:
  model:
    # Its training state is about 10 GB, which leaves the rollout engine its half of a 24 GB card.
    path: Qwen/Qwen3-0.6B
  actor:
    ppo_mini_batch_size: 32
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr: 1.0e-6

trainer:
  total_training_steps: 200
  test_freq: 20
  save_freq: 20
