# @package _global_
defaults:
  - override /model_engine: megatron

actor_rollout_ref:
  actor:
    megatron:
      # mbridge needs megatron-core older than 0.17, and ignores RoPE scaling such as Llama 3's.
      # Where Megatron-Bridge is installed, which needs Python 3.12, the launcher uses that instead.
      vanilla_mbridge: true
      override_transformer_config:
        # What model.enable_gradient_checkpointing gives FSDP. Megatron does not read that key.
        recompute_granularity: full
        recompute_method: uniform
        recompute_num_layers: 1
      override_ddp_config:
        # It would stop the run, where our engine skips the update.
        check_for_nan_in_grad: false
    optim:
      # Or a resumed run starts its learning-rate schedule again. Our engine takes only the step from it.
      use_checkpoint_opt_param_scheduler: true
      # verl does not hand optim.betas to Megatron.
      override_optimizer_config:
        adam_beta1: ${actor_rollout_ref.actor.optim.betas[0]}
        adam_beta2: ${actor_rollout_ref.actor.optim.betas[1]}
