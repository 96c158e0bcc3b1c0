# verl's own config, then ours on top. Later groups win, and the command line wins over all.
hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_
  - hardware: cpu
  - backend: fsdp2
  - engine: cpu
  - task: largest
  - mode: sync
  - algorithm: gmpo

seed: 0

verl_ext:
  run_dir: runs/${trainer.experiment_name}
  # With group filtering, a step that has drawn this many batches without filling one stops the run.
  max_batches_per_step: 50
  # This many updates in a row with a loss or gradient that is not finite stop the run.
  max_skipped_updates: 3
  # Refuse a local run whose model cannot fit.
  check_memory: true
  reward:
    timeout_seconds: 60
    # For each of verl's reward workers. They start as they are needed.
    processes: 4
    # The reward is tried on this many rows before Ray starts.
    trial_rows: 3
  # How often the trainer looks whether the rollout has ended. verl's 2 s can be longer than a whole step.
  poll_seconds: 0.1
  # Work that cannot change the gradient is left out. docs/speed.md says when each applies.
  savings:
    old_policy_pass: true
    zero_advantage_rows: true
    shared_prompt: true
    response_logits: true

data:
  seed: ${seed}
  custom_cls:
    path: pkg://verl_ext.integration.dataset
    name: TaskDataset
  filter_overlong_prompts: true
  dataloader_num_workers: 0

algorithm:
  adv_estimator: group
  leave_one_out: false

actor_rollout_ref:
  actor:
    data_loader_seed: ${seed}
    use_dynamic_bsz: true
  rollout:
    seed: ${seed}
    n: 8
    tensor_model_parallel_size: 1
    agent:
      default_agent_loop: seeded_single_turn

reward:
  custom_reward_function:
    path: pkg://verl_ext.data.grading
    name: numeric_reward

trainer:
  project_name: verl_ext
  logger: [console]
  # The run's length is set by its steps.
  total_epochs: 1000000
  default_local_dir: ${verl_ext.run_dir}/checkpoints
  validation_data_dir: ${verl_ext.run_dir}/validation
  max_actor_ckpt_to_keep: 1

ray_kwargs:
  ray_init:
    runtime_env:
      env_vars:
        # Selects the FSDP engine that applies the savings.
        VERL_ENGINE_VENDOR: verl_ext
        # Or two runs on one Ray cluster would share one queue of rollouts.
        VERL_EXT_PRIVATE_QUEUE: "1"
