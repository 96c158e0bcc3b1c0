# What the studies in this folder share. Their arms differ in the loss alone.
format_version: 1
primary: final_accuracy
seeds: 3

# From NeMo-RL's published comparison of GRPO and CISPO: no KL term, and a leave-one-out baseline.
base:
  algorithm: grpo
  overrides:
    algorithm.leave_one_out: true
    actor_rollout_ref.actor:
      use_kl_loss: false
      kl_loss_coef: 0.0
      loss_agg_mode: token-mean
      optim.weight_decay: 0.01
      optim.clip_grad: 1.0

scales:
  # Its model, sizes and schedule too. 32 sequences make an update, so a rollout has 16.
  cluster:
    seeds: [42, 43, 44]
    variables:
      DEVICE: gpu
      MODEL_PATH: Qwen/Qwen3-30B-A3B
      TRAIN_BACKEND: megatron
      INFER_BACKEND: vllm
      NNODES: 2
      NGPUS_PER_NODE: 8
      TRAIN_TP: 2
      TRAIN_EP: 8
      ROLLOUT_TP: 4
    overrides:
      task: deepscaler
      data.train_batch_size: 32
      data.max_prompt_length: 512
      data.max_response_length: 3584
      actor_rollout_ref.rollout.n: 16
      # With FlashInfer's kernels for experts, the sampler writes nonsense after a weight update.
      +actor_rollout_ref.rollout.engine_kwargs.vllm.moe_backend: triton
      actor_rollout_ref.actor:
        ppo_mini_batch_size: 2
        optim.lr: 3e-7
        optim.lr_warmup_init: 3e-8
        optim.lr_warmup_steps: 10
        megatron.expert_tensor_parallel_size: 1
        # A router that moves, or rounds, sends a token to other experts than the sampler did.
        +megatron.override_mcore_model_config.moe_config.freeze_moe_router: true
        +megatron.override_transformer_config.moe_router_dtype: fp64
        megatron.param_offload: true
        megatron.optimizer_offload: true
      trainer.total_training_steps: 100
      trainer.test_freq: 20

  # The default CPU job's model and task. 8 updates a rollout.
  cpu:
    variables:
      DEVICE: cpu
    overrides:
      # The same on every CPU, so that a study can be finished on another machine.
      verl_ext.dtype: float32
      data.train_batch_size: 16
      actor_rollout_ref.rollout.n: 4
      actor_rollout_ref.actor:
        ppo_mini_batch_size: 2
        optim.lr: 5e-6
      data.val_max_samples: 100
      trainer.total_training_steps: 6
      trainer.test_freq: 3
      # A run takes minutes, and its checkpoint 1.6 GB.
      trainer.save_freq: -1
