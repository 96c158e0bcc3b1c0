format_version: 1
description: Does CISPO beat GRPO on colours?
primary: average_reward
seeds: 2
base:
  algorithm: grpo
  variables: {TRAIN_FILE: prepared, MODEL_PATH: /the/users/folder/model}
  overrides:
    data: {max_prompt_length: 16, max_response_length: 4}
    actor_rollout_ref.actor: {optim.lr: 4e-3, use_kl_loss: no, kl_loss_coef: 0}
    trainer.total_training_steps: 2
scales:
  cpu:
    overrides: [verl_ext.dtype=float32]
arms:
  grpo:
  cispo: {algorithm: cispo}
