format_version: 1
versions:
  python: 3.11.7
  ray: 2.61.0
  torch: 2.13.0+cpu
  transferqueue: 0.1.11
  transformers: 5.10.4
  verl: 0.9.1
  verl-ext: 0.1.0
origin:
  groups:
  - algorithm=grpo
  - backend=fsdp2
  - engine=cpu
  - hardware=cpu
  - mode=sync
  - task=file
  chosen:
  - actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype
  - actor_rollout_ref.actor.optim.lr
  - actor_rollout_ref.actor.policy_loss._target_
  - actor_rollout_ref.actor.policy_loss.loss_mode
  - actor_rollout_ref.actor.policy_loss.module
  - actor_rollout_ref.actor.policy_loss.width
  - actor_rollout_ref.model.path
  - actor_rollout_ref.ref.fsdp_config.mixed_precision.param_dtype
  - actor_rollout_ref.ref.fsdp_config.model_dtype
  - actor_rollout_ref.rollout.dtype
  - actor_rollout_ref.rollout.n_gpus_per_node
  - actor_rollout_ref.rollout.prometheus.served_model_name
  - actor_rollout_ref.rollout.prompt_length
  - actor_rollout_ref.rollout.response_length
  - actor_rollout_ref.rollout.tensor_model_parallel_size
  - data.max_prompt_length
  - data.max_response_length
  - data.train_files
  - data.val_files
  - distillation.teacher_models.teacher_model.inference.dtype
  - distillation.teacher_models.teacher_model.inference.prompt_length
  - distillation.teacher_models.teacher_model.inference.response_length
  - ray_kwargs.ray_init.address
  - ray_kwargs.ray_init.include_dashboard
  - ray_kwargs.ray_init.num_cpus
  - ray_kwargs.ray_init.num_gpus
  - ray_kwargs.ray_init.object_store_memory
  - ray_kwargs.ray_init.runtime_env.env_vars.DO_NOT_TRACK
  - ray_kwargs.ray_init.runtime_env.env_vars.HF_HUB_DISABLE_TELEMETRY
  - ray_kwargs.ray_init.runtime_env.env_vars.HF_UPDATE_DOWNLOAD_COUNTS
  - ray_kwargs.ray_init.runtime_env.env_vars.OMP_NUM_THREADS
  - ray_kwargs.ray_init.runtime_env.env_vars.RAY_USAGE_STATS_ENABLED
  - ray_kwargs.ray_init.runtime_env.env_vars.VLLM_NO_USAGE_STATS
  - trainer.n_gpus_per_node
  - trainer.total_training_steps
  - verl_ext.dtype
  prompt_template: null
  grader_by_data: true
model_engine: dp
actor_rollout_ref:
  actor:
    optim:
      _target_: verl.workers.config.FSDPOptimizerConfig
      optimizer: AdamW
      optimizer_impl: torch.optim
      lr: 0.004
      lr_warmup_steps_ratio: 0.0
      total_training_steps: -1
      weight_decay: 0.01
      lr_warmup_steps: -1
      betas:
      - 0.9
      - 0.999
      clip_grad: 1.0
      min_lr_ratio: 0.0
      num_cycles: 0.5
      lr_scheduler_type: constant
      zero_indexed_step: true
      warmup_style: null
      override_optimizer_config:
        fused: true
    fsdp_config:
      _target_: verl.workers.config.FSDPEngineConfig
      wrap_policy:
        min_num_params: 0
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      reshard_after_forward: false
      fsdp_size: -1
      forward_prefetch: false
      model_dtype: fp32
      use_orig_params: false
      seed: 42
      full_determinism: false
      ulysses_sequence_parallel_size: 1
      entropy_from_logits_with_chunking: false
      entropy_from_logits_chunk_size: 2048
      use_torch_compile: false
      entropy_checkpointing: false
      use_no_sync_for_gradient_accumulation: false
      pad_to_length: false
      pad_to_length_bucket: 1024
      forward_only: false
      strategy: fsdp
      dtype: bfloat16
      qat:
        _target_: verl.workers.config.QATEngineConfig
        enable: false
        mode: w4a16
        group_size: 16
        ignore_patterns:
        - lm_head
        - embed_tokens
        - re:.*mlp.gate$
        activation_observer: static_minmax
        quantization_config_path: null
      turbo_config:
        distributed:
          fully_shard_parallel_size: 16
          tensor_parallel_size: 1
          expert_parallel_size: 1
          expert_fully_shard_parallel_size: 1
          ulysses_parallel_size: 1
          fsdp_plan:
            param_dtype: bf16
            reduce_dtype: fp32
            output_dtype: bf16
            fsdp_implementation: native
            num_to_forward_prefetch: 1
            num_to_backward_prefetch: 1
      mixed_precision:
        param_dtype: float32
    _target_: verl.workers.config.FSDPActorConfig
    rollout_n: 8
    strategy: fsdp2
    ppo_mini_batch_size: 4
    ppo_micro_batch_size: null
    ppo_micro_batch_size_per_gpu: null
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 1024
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    tau_pos: 1.0
    tau_neg: 1.05
    freeze_vision_tower: false
    policy_loss:
      _target_: verl_ext.integration.loss.config.OpenPolicyLossConfig
      loss_mode: soft_clip
      clip_cov_ratio: 0.0002
      clip_cov_lb: 1.0
      clip_cov_ub: 5.0
      kl_cov_ratio: 0.0002
      ppo_kl_coef: 0.1
      dro_beta: null
      module: /the/users/folder/soft_clip.py
      width: 0.1
    clip_ratio_c: 3.0
    loss_agg_mode: seq-mean-token-mean
    loss_scale_factor: null
    entropy_coeff: 0
    calculate_entropy: false
    calculate_sum_pi_squared: false
    use_kl_loss: true
    use_prefix_grouper: false
    use_torch_compile: false
    kl_loss_coef: 0.04
    kl_loss_type: low_var_kl
    ppo_epochs: 1
    shuffle: false
    data_loader_seed: 0
    checkpoint:
      _target_: verl.trainer.config.CheckpointConfig
      save_contents:
      - model
      - optimizer
      - extra
      load_contents:
      - model
      - optimizer
      - extra
      async_save: false
      strict: true
    use_fused_kernels: false
    profiler:
      _target_: verl.utils.profiler.ProfilerConfig
      tool: null
      enable: false
      all_ranks: false
      ranks: []
      save_path: outputs/profile
      relocate_results: false
      finish_hook_cmd: null
      finish_hook_all_ranks: false
      finish_hook_ranks: []
      tool_config:
        nsys:
          _target_: verl.utils.profiler.config.NsightToolConfig
          discrete: false
        npu:
          _target_: verl.utils.profiler.config.NPUToolConfig
          contents: []
          level: level0
          analysis: true
          discrete: false
        torch:
          _target_: verl.utils.profiler.config.TorchProfilerToolConfig
          contents: []
          discrete: false
          schedule:
            _target_: verl.utils.profiler.config.TorchProfilerScheduleConfig
            skip_first: 0
            wait: 0
            warmup: 0
            active: 0
            repeat: 0
        torch_memory:
          _target_: verl.utils.profiler.config.TorchMemoryToolConfig
          trace_alloc_max_entries: 100000
          stack_depth: 32
          memory_snapshot_num_steps: 1
        precision_debugger:
          _target_: verl.utils.profiler.config.PrecisionDebuggerToolConfig
          config_path: null
          steps: null
          stages: null
          strict: false
    qat:
      enable: false
      mode: w4a16
      group_size: 16
      ignore_patterns:
      - lm_head
      - embed_tokens
      - re:.*mlp.gate$
      activation_observer: static_minmax
      quantization_config_path: null
    grad_clip: 1.0
    ulysses_sequence_parallel_size: 1
    entropy_from_logits_with_chunking: false
    entropy_from_logits_chunk_size: 2048
    entropy_checkpointing: false
    pad_to_length: false
    use_remove_padding: false
  ref:
    rollout_n: 8
    strategy: fsdp2
    use_torch_compile: false
    log_prob_micro_batch_size: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 1024
    profiler:
      _target_: verl.utils.profiler.ProfilerConfig
      tool: null
      enable: false
      all_ranks: false
      ranks: []
      save_path: outputs/profile
      relocate_results: false
      finish_hook_cmd: null
      finish_hook_all_ranks: false
      finish_hook_ranks: []
      tool_config:
        nsys:
          _target_: verl.utils.profiler.config.NsightToolConfig
          discrete: false
        npu:
          _target_: verl.utils.profiler.config.NPUToolConfig
          contents: []
          level: level0
          analysis: true
          discrete: false
        torch:
          _target_: verl.utils.profiler.config.TorchProfilerToolConfig
          contents: []
          discrete: false
          schedule:
            _target_: verl.utils.profiler.config.TorchProfilerScheduleConfig
            skip_first: 0
            wait: 0
            warmup: 0
            active: 0
            repeat: 0
        torch_memory:
          _target_: verl.utils.profiler.config.TorchMemoryToolConfig
          trace_alloc_max_entries: 100000
          stack_depth: 32
          memory_snapshot_num_steps: 1
        precision_debugger:
          _target_: verl.utils.profiler.config.PrecisionDebuggerToolConfig
          config_path: null
          steps: null
          stages: null
          strict: false
    fsdp_config:
      _target_: verl.workers.config.FSDPEngineConfig
      wrap_policy:
        min_num_params: 0
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      reshard_after_forward: false
      fsdp_size: -1
      forward_prefetch: false
      model_dtype: float32
      use_orig_params: false
      seed: 42
      full_determinism: false
      ulysses_sequence_parallel_size: 1
      entropy_from_logits_with_chunking: false
      entropy_from_logits_chunk_size: 2048
      use_torch_compile: false
      entropy_checkpointing: false
      use_no_sync_for_gradient_accumulation: false
      pad_to_length: false
      pad_to_length_bucket: 1024
      forward_only: true
      strategy: fsdp
      dtype: bfloat16
      qat:
        _target_: verl.workers.config.QATEngineConfig
        enable: false
        mode: w4a16
        group_size: 16
        ignore_patterns:
        - lm_head
        - embed_tokens
        - re:.*mlp.gate$
        activation_observer: static_minmax
        quantization_config_path: null
      turbo_config:
        distributed:
          fully_shard_parallel_size: 16
          tensor_parallel_size: 1
          expert_parallel_size: 1
          expert_fully_shard_parallel_size: 1
          ulysses_parallel_size: 1
          fsdp_plan:
            param_dtype: bf16
            reduce_dtype: fp32
            output_dtype: bf16
            fsdp_implementation: native
            num_to_forward_prefetch: 1
            num_to_backward_prefetch: 1
      mixed_precision:
        param_dtype: float32
    _target_: verl.workers.config.FSDPActorConfig
    ulysses_sequence_parallel_size: 1
    entropy_from_logits_with_chunking: false
    entropy_from_logits_chunk_size: 2048
    entropy_checkpointing: false
    pad_to_length: false
  rollout:
    _target_: verl.workers.config.RolloutConfig
    name: cpu
    mode: async
    nnodes: 0
    n_gpus_per_node: 1
    temperature: 1.0
    top_k: -1
    top_p: 1
    full_determinism: false
    seed: 0
    prompt_length: 16
    response_length: 4
    dtype: float32
    gpu_memory_utilization: 0.5
    ignore_eos: false
    enforce_eager: false
    cudagraph_capture_sizes: null
    free_cache_engine: true
    tensor_model_parallel_size: 1
    data_parallel_size: 1
    expert_parallel_size: 1
    pipeline_model_parallel_size: 1
    max_num_batched_tokens: 8192
    max_model_len: null
    max_num_seqs: 128
    enable_chunked_prefill: true
    enable_prefix_caching: true
    logprobs_mode: processed_logprobs
    scheduling_policy: fcfs
    load_format: auto
    layered_summon: false
    log_prob_micro_batch_size: null
    log_prob_micro_batch_size_per_gpu: null
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 1024
    disable_log_stats: true
    do_sample: true
    n: 8
    over_sample_rate: 0
    multi_stage_wake_up: false
    engine_kwargs:
      vllm: {}
      sglang: {}
      trtllm: {}
    val_kwargs:
      _target_: verl.workers.config.SamplingConfig
      top_k: -1
      top_p: 1.0
      temperature: 0
      n: 1
      do_sample: false
    router_config_path: null
    multi_turn:
      _target_: verl.workers.config.MultiTurnConfig
      enable: false
      max_assistant_turns: null
      tool_config_path: null
      function_tool_path: null
      max_user_turns: null
      max_parallel_calls: 1
      max_tool_response_length: 256
      tool_response_truncate_side: middle
      use_inference_chat_template: false
      tokenization_sanity_check_mode: strict
      format: hermes
      num_repeat_rollouts: null
    calculate_log_probs: true
    agent:
      _target_: verl.workers.config.AgentLoopConfig
      num_workers: 1
      default_agent_loop: seeded_single_turn
      agent_loop_config_path: null
      custom_async_server:
        _target_: verl.workers.config.CustomAsyncServerConfig
        path: null
        name: null
      agent_loop_manager_class: verl_ext.integration.rollout.manager.CountingAgentLoopManager
    checkpoint_engine:
      _target_: verl.workers.config.CheckpointEngineConfig
      backend: naive
      update_weights_bucket_megabytes: 2048
      engine_kwargs: {}
      custom_backend_module: null
    trace:
      _target_: verl.workers.config.TraceConfig
      project_name: verl_ext
      experiment_name: grpo
      backend: null
      token2text: false
      max_samples_per_step_per_worker: null
    skip_tokenizer_init: true
    enable_rollout_routing_replay: false
    moe_load_balance_metrics_interval: 0
    profiler:
      _target_: verl.utils.profiler.ProfilerConfig
      tool: null
      enable: false
      all_ranks: false
      ranks: []
      save_path: outputs/profile
      relocate_results: false
      finish_hook_cmd: null
      finish_hook_all_ranks: false
      finish_hook_ranks: []
      tool_config:
        npu:
          _target_: verl.utils.profiler.config.NPUToolConfig
          contents: []
          level: level0
          analysis: true
          discrete: false
          profile_token_start: null
          profile_token_end: null
        torch:
          _target_: verl.utils.profiler.config.TorchProfilerToolConfig
          contents: []
          discrete: false
          profile_token_start: null
          profile_token_end: null
        precision_debugger:
          _target_: verl.utils.profiler.config.PrecisionDebuggerToolConfig
          config_path: null
          steps: null
          stages: null
          strict: false
    prometheus:
      _target_: verl.workers.config.PrometheusConfig
      enable: false
      port: 9090
      file: /tmp/ray/session_latest/metrics/prometheus/prometheus.yml
      served_model_name: /the/users/folder/model
    quantization: null
    quantization_config_file: null
    mtp:
      _target_: verl.workers.config.MtpConfig
      enable: false
      enable_train: false
      enable_rollout: false
      detach_encoder: false
      mtp_loss_scaling_factor: 0.1
      speculative_algorithm: EAGLE
      speculative_num_steps: 3
      speculative_eagle_topk: 1
      speculative_num_draft_tokens: 4
      method: mtp
      num_speculative_tokens: 1
    qat:
      _target_: verl.workers.config.QATEngineConfig
      enable: false
      mode: w4a16
      group_size: 16
      ignore_patterns:
      - lm_head
      - embed_tokens
      - re:.*mlp.gate$
      activation_observer: static_minmax
      quantization_config_path: null
    disaggregation:
      enabled: false
      prefill_replicas: 1
      decode_replicas: 1
      decode_tensor_model_parallel_size: null
      transfer_backend: nixl
      bootstrap_port: null
      ib_device: null
  model:
    _target_: verl.workers.config.HFModelConfig
    path: /the/users/folder/model
    hf_config_path: null
    tokenizer_path: null
    use_shm: false
    trust_remote_code: false
    custom_chat_template: null
    external_lib: null
    override_config:
      attn_implementation: sdpa
    enable_gradient_checkpointing: false
    enable_activation_offload: false
    use_remove_padding: false
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    use_liger: false
    use_fused_kernels: false
    fused_kernel_options:
      impl_backend: torch
    tiled_mlp:
      enabled: false
      num_shards: 4
    mtp:
      _target_: verl.workers.config.MtpConfig
      enable: false
      enable_train: false
      enable_rollout: false
      detach_encoder: false
      mtp_loss_scaling_factor: 0.1
      speculative_algorithm: EAGLE
      speculative_num_steps: 3
      speculative_eagle_topk: 1
      speculative_num_draft_tokens: 4
      method: mtp
      num_speculative_tokens: 1
    lora:
      type: lora
      merge: false
      rank: 0
      alpha: 32
      dropout: 0.0
      target_modules:
      - linear_qkv
      - linear_proj
      - linear_fc1
      - linear_fc2
      exclude_modules: []
      dropout_position: pre
      lora_A_init_method: xavier
      lora_B_init_method: zero
      a2a_experimental: false
      dtype: null
      adapter_path: null
      freeze_vision_model: true
      freeze_vision_projection: true
      freeze_language_model: true
  hybrid_engine: true
  nccl_timeout: 600
data:
  tokenizer: null
  use_shm: false
  train_files: /the/users/folder/run/data/train-67fed004b68c.parquet
  val_files: /the/users/folder/run/data/val-369c6953446e.parquet
  train_max_samples: -1
  val_max_samples: -1
  prompt_key: prompt
  reward_fn_key: data_source
  max_prompt_length: 16
  max_response_length: 4
  train_batch_size: 8
  gen_batch_size: null
  val_batch_size: null
  tool_config_path: null
  function_tool_path: null
  return_raw_input_ids: false
  return_raw_chat: true
  return_full_prompt: false
  shuffle: true
  seed: 0
  dataloader_num_workers: 0
  image_patch_size: 14
  validation_shuffle: false
  filter_overlong_prompts: true
  filter_overlong_prompts_workers: 1
  truncation: error
  image_key: images
  video_key: videos
  audio_key: audios
  trust_remote_code: false
  custom_cls:
    path: pkg://verl_ext.integration.rollout.dataset
    name: TaskDataset
  return_multi_modal_inputs: true
  apply_chat_template_kwargs:
    enable_thinking: false
  mm_processor_kwargs: {}
critic:
  optim:
    _target_: verl.workers.config.FSDPOptimizerConfig
    optimizer: AdamW
    optimizer_impl: torch.optim
    lr: 1.0e-05
    lr_warmup_steps_ratio: 0.0
    total_training_steps: -1
    weight_decay: 0.01
    lr_warmup_steps: -1
    betas:
    - 0.9
    - 0.999
    clip_grad: 1.0
    min_lr_ratio: 0.0
    num_cycles: 0.5
    lr_scheduler_type: constant
    zero_indexed_step: true
    warmup_style: null
    override_optimizer_config: null
  fsdp:
    _target_: verl.workers.config.FSDPEngineConfig
    wrap_policy:
      min_num_params: 0
    param_offload: false
    optimizer_offload: false
    offload_policy: false
    reshard_after_forward: true
    fsdp_size: -1
    forward_prefetch: false
    model_dtype: fp32
    use_orig_params: false
    seed: 42
    full_determinism: false
    ulysses_sequence_parallel_size: 1
    entropy_from_logits_with_chunking: false
    entropy_from_logits_chunk_size: 2048
    use_torch_compile: true
    entropy_checkpointing: false
    use_no_sync_for_gradient_accumulation: false
    pad_to_length: false
    pad_to_length_bucket: 1024
    forward_only: false
    strategy: fsdp
    dtype: bfloat16
    qat:
      _target_: verl.workers.config.QATEngineConfig
      enable: false
      mode: w4a16
      group_size: 16
      ignore_patterns:
      - lm_head
      - embed_tokens
      - re:.*mlp.gate$
      activation_observer: static_minmax
      quantization_config_path: null
    turbo_config:
      distributed:
        fully_shard_parallel_size: 16
        tensor_parallel_size: 1
        expert_parallel_size: 1
        expert_fully_shard_parallel_size: 1
        ulysses_parallel_size: 1
        fsdp_plan:
          param_dtype: bf16
          reduce_dtype: fp32
          output_dtype: bf16
          fsdp_implementation: native
          num_to_forward_prefetch: 1
          num_to_backward_prefetch: 1
  _target_: verl.workers.config.FSDPCriticConfig
  rollout_n: 8
  strategy: fsdp
  enable: null
  ppo_mini_batch_size: 4
  ppo_micro_batch_size: null
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: 32768
  forward_max_token_len_per_gpu: 32768
  ppo_epochs: 1
  shuffle: false
  data_loader_seed: 42
  cliprange_value: 0.5
  loss_agg_mode: seq-mean-token-mean
  loss_scale_factor: null
  checkpoint:
    _target_: verl.trainer.config.CheckpointConfig
    save_contents:
    - model
    - optimizer
    - extra
    load_contents:
    - model
    - optimizer
    - extra
    async_save: false
  profiler:
    _target_: verl.utils.profiler.ProfilerConfig
    tool: null
    enable: false
    all_ranks: false
    ranks: []
    save_path: outputs/profile
    relocate_results: false
    finish_hook_cmd: null
    finish_hook_all_ranks: false
    finish_hook_ranks: []
    tool_config:
      nsys:
        _target_: verl.utils.profiler.config.NsightToolConfig
        discrete: false
      npu:
        _target_: verl.utils.profiler.config.NPUToolConfig
        contents: []
        level: level0
        analysis: true
        discrete: false
      torch:
        _target_: verl.utils.profiler.config.TorchProfilerToolConfig
        contents: []
        discrete: false
        schedule:
          _target_: verl.utils.profiler.config.TorchProfilerScheduleConfig
          skip_first: 0
          wait: 0
          warmup: 0
          active: 0
          repeat: 0
      torch_memory:
        _target_: verl.utils.profiler.config.TorchMemoryToolConfig
        trace_alloc_max_entries: 100000
        stack_depth: 32
        memory_snapshot_num_steps: 1
      precision_debugger:
        _target_: verl.utils.profiler.config.PrecisionDebuggerToolConfig
        config_path: null
        steps: null
        stages: null
        strict: false
  forward_micro_batch_size: null
  forward_micro_batch_size_per_gpu: null
  ulysses_sequence_parallel_size: 1
  grad_clip: 1.0
  model:
    _target_: verl.workers.config.HFModelConfig
    path: ~/models/deepseek-llm-7b-chat
    hf_config_path: null
    tokenizer_path: null
    use_shm: false
    trust_remote_code: false
    custom_chat_template: null
    external_lib: null
    override_config: {}
    enable_gradient_checkpointing: true
    enable_activation_offload: false
    use_remove_padding: true
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
    use_liger: false
    use_fused_kernels: false
    fused_kernel_options:
      impl_backend: torch
    tiled_mlp:
      enabled: false
      num_shards: 4
    mtp:
      _target_: verl.workers.config.MtpConfig
      enable: false
      enable_train: false
      enable_rollout: false
      detach_encoder: false
      mtp_loss_scaling_factor: 0.1
      speculative_algorithm: EAGLE
      speculative_num_steps: 3
      speculative_eagle_topk: 1
      speculative_num_draft_tokens: 4
      method: mtp
      num_speculative_tokens: 1
    lora:
      type: lora
      merge: false
      rank: 0
      alpha: 32
      dropout: 0.0
      target_modules:
      - linear_qkv
      - linear_proj
      - linear_fc1
      - linear_fc2
      exclude_modules: []
      dropout_position: pre
      lora_A_init_method: xavier
      lora_B_init_method: zero
      a2a_experimental: false
      dtype: null
      adapter_path: null
      freeze_vision_model: true
      freeze_vision_projection: true
      freeze_language_model: true
custom_reward_function:
  path: null
  name: null
reward_model:
  num_workers: null
  reward_manager: null
  enable: null
  enable_resource_pool: null
  n_gpus_per_node: null
  nnodes: null
  reward_loop_source: null
  reward_loop_module_path: null
  reward_loop_class_name: null
  model:
    path: null
    external_lib: null
    trust_remote_code: null
  rollout:
    name: null
    dtype: null
    gpu_memory_utilization: null
    enforce_eager: null
    cudagraph_capture_sizes: null
    free_cache_engine: null
    data_parallel_size: null
    expert_parallel_size: null
    tensor_model_parallel_size: null
    max_num_batched_tokens: null
    max_model_len: null
    max_num_seqs: null
    load_format: null
    engine_kwargs: null
    limit_images: null
    enable_chunked_prefill: null
    enable_prefix_caching: null
    disable_log_stats: null
    skip_tokenizer_init: null
    prompt_length: null
    response_length: null
sandbox_fusion:
  url: null
  max_concurrent: null
  memory_limit_mb: null
reward:
  _target_: verl.workers.config.RewardConfig
  num_workers: 1
  custom_reward_function:
    path: pkg://verl_ext.rewards.graders
    name: numeric_reward
  reward_manager:
    _target_: verl.workers.config.reward.RewardManagerConfig
    source: register
    name: naive
    module:
      _target_: verl.trainer.config.config.ModuleConfig
      path: null
      name: custom_reward_manager
  reward_model:
    _target_: verl.workers.config.RewardModelConfig
    enable: false
    enable_resource_pool: false
    n_gpus_per_node: 8
    nnodes: 0
    model_path: null
    rollout:
      _target_: verl.workers.config.RolloutConfig
      name: ???
      dtype: bfloat16
      gpu_memory_utilization: 0.5
      enforce_eager: true
      cudagraph_capture_sizes: null
      free_cache_engine: true
      data_parallel_size: 1
      expert_parallel_size: 1
      tensor_model_parallel_size: 2
      pipeline_model_parallel_size: 1
      max_num_batched_tokens: 8192
      max_model_len: null
      max_num_seqs: 1024
      load_format: auto
      layered_summon: false
      scheduling_policy: fcfs
      full_determinism: false
      seed: 42
      multi_stage_wake_up: false
      engine_kwargs: {}
      limit_images: null
      enable_chunked_prefill: true
      enable_prefix_caching: true
      disable_log_stats: true
      skip_tokenizer_init: false
      ignore_eos: false
      temperature: 1.0
      top_k: -1
      top_p: 1
      do_sample: true
      n: 1
      prompt_length: 2048
      response_length: 2048
      quantization: null
      quantization_config_file: null
      mtp: null
      disaggregation:
        enabled: false
        prefill_replicas: 1
        decode_replicas: 1
        decode_tensor_model_parallel_size: null
        transfer_backend: nixl
        bootstrap_port: null
        ib_device: null
  sandbox_fusion:
    _target_: verl.workers.config.SandboxFusionConfig
    url: null
    max_concurrent: 64
    memory_limit_mb: 1024
algorithm:
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
    rollout_rs: null
    rollout_rs_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
    rollout_is_batch_normalize: false
  _target_: verl.trainer.config.AlgoConfig
  gamma: 1.0
  lam: 1.0
  adv_estimator: group
  norm_adv_by_std_in_grpo: true
  filter_groups:
    _target_: verl.trainer.config.FilterGroupsConfig
    enable: false
    metric: reward
    max_num_gen_batches: 0
    max_inflight_gen_batches: 1
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    _target_: verl.trainer.config.KLControlConfig
    type: fixed
    kl_coef: 0.001
    horizon: 10000
    target_kl: 0.1
  use_pf_ppo: false
  pf_ppo:
    reweight_method: pow
    weight_pow: 2.0
  leave_one_out: false
distillation:
  _target_: verl.workers.config.DistillationConfig
  enabled: false
  distillation_loss:
    _target_: verl.workers.config.DistillationLossConfig
    loss_mode: k3
    topk: 32
    use_task_rewards: true
    distillation_loss_coef: 1.0
    loss_max_clamp: null
    log_prob_min_clamp: null
    use_policy_gradient: false
    policy_loss_mode: vanilla
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
  n_gpus_per_node: 8
  nnodes: 0
  teacher_models:
    teacher_model:
      _target_: verl.workers.config.DistillationTeacherModelConfig
      key: null
      model_path: null
      num_replicas: 0
      inference:
        _target_: verl.workers.config.RolloutConfig
        name: cpu
        dtype: float32
        gpu_memory_utilization: 0.5
        enforce_eager: true
        cudagraph_capture_sizes: null
        free_cache_engine: true
        data_parallel_size: 1
        expert_parallel_size: 1
        tensor_model_parallel_size: 2
        max_num_batched_tokens: 8192
        max_model_len: null
        max_num_seqs: 1024
        load_format: auto
        engine_kwargs: {}
        limit_images: null
        enable_chunked_prefill: true
        enable_prefix_caching: true
        disable_log_stats: true
        skip_tokenizer_init: true
        prompt_length: 16
        response_length: 4
        temperature: 1.0
  teacher_key: data_source
transfer_queue:
  enable: false
  metrics:
    enabled: false
    port: 0
  backend:
    storage_backend: SimpleStorage
    SimpleStorage:
      total_storage_size: 100000
      num_data_storage_units: 1
    MooncakeStore:
      auto_init: false
      metadata_server: localhost:50123
      master_server_address: localhost:50124
      local_hostname: localhost
      protocol: tcp
      global_segment_size: 4294967296
      local_buffer_size: 1073741824
      device_name: ''
trainer:
  balance_batch: true
  total_epochs: 1000000
  total_training_steps: 2
  project_name: verl_ext
  experiment_name: grpo
  logger:
  - console
  log_val_generations: 0
  rollout_data_dir: null
  validation_data_dir: /the/users/folder/run/validation
  nnodes: 1
  n_gpus_per_node: 1
  save_freq: 10
  esi_redundant_time: 0
  resume_mode: auto
  resume_from_path: null
  checkpoint_callback_class: null
  val_before_train: true
  val_only: false
  test_freq: 10
  critic_warmup: 0
  default_hdfs_dir: null
  del_local_ckpt_after_load: false
  default_local_dir: /the/users/folder/run/checkpoints
  max_actor_ckpt_to_keep: 1
  max_critic_ckpt_to_keep: null
  ray_wait_register_center_timeout: 300
  device: cpu
  use_v1: true
  v1:
    trainer_mode: verl_ext_sync
    sync: {}
    colocate_async:
      num_warmup_batches: 1
    separate_async:
      num_warmup_batches: 1
      parameter_sync_step: 4
      hybrid_rollout:
        _target_: verl.trainer.config.HybridRolloutSwitchConfig
        enable_switch: false
        switch_threshold_ratio: 0.4
        adaptive_switch_threshold: true
        switch_threshold_step_up: 0.05
        switch_threshold_step_down: 0.03
        switch_threshold_release_steps: 2
        switch_cost_window_size: 3
    sampler:
      max_off_policy_threshold: 8
      max_off_policy_strategy: drop
      sync_refill_failed_groups: false
      custom_sampler:
        path: null
        name: null
      sampler_kwargs: {}
global_profiler:
  _target_: verl.utils.profiler.ProfilerConfig
  tool: null
  steps: null
  profile_continuous_steps: false
  save_path: outputs/profile
  relocate_results: false
  finish_hook_cmd: null
  finish_hook_all_ranks: false
  finish_hook_ranks: []
  global_tool_config:
    nsys:
      _target_: verl.utils.profiler.config.NsightToolConfig
      discrete: false
      controller_nsight_options:
        trace: cuda,nvtx,cublas,ucx
        cuda-memory-usage: 'true'
        cuda-graph-trace: graph
      worker_nsight_options:
        trace: cuda,nvtx,cublas,ucx
        cuda-memory-usage: 'true'
        cuda-graph-trace: graph
        capture-range: cudaProfilerApi
        capture-range-end: null
        kill: none
    torch_memory:
      trace_alloc_max_entries: 100000
      stack_depth: 32
      memory_snapshot_num_steps: 1
      context: all
      stacks: all
      kw_args: {}
    precision_debugger:
      _target_: verl.utils.profiler.config.PrecisionDebuggerToolConfig
      config_path: null
      steps: null
      stages: null
      strict: false
skip:
  _target_: verl.utils.skip.SkipManagerConfig
  rollout:
    enable: false
    dump_dir: ~/.verl/rollout_dump
    steps: []
    action: cache
  rollout_tq:
    enable: false
    dump_dir: ~/.verl/rollout_dump
    steps: []
    action: cache
  async_rollout:
    enable: false
    dump_dir: ~/.verl/rollout_dump
    steps: []
    action: cache
ray_kwargs:
  ray_init:
    num_cpus: 36
    runtime_env:
      py_executable: null
      env_vars:
        VERL_ENGINE_VENDOR: verl_ext
        VERL_EXT_PRIVATE_QUEUE: '1'
        VERL_PLATFORM: cpu
        RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES: '1'
        RAY_USAGE_STATS_ENABLED: '0'
        VLLM_NO_USAGE_STATS: '1'
        DO_NOT_TRACK: '1'
        HF_HUB_DISABLE_TELEMETRY: '1'
        HF_UPDATE_DOWNLOAD_COUNTS: '0'
        OMP_NUM_THREADS: '1'
    address: local
    include_dashboard: false
    num_gpus: 1
    object_store_memory: 536870912
  timeline_json_file: null
verl_ext:
  run_dir: /the/users/folder/run
  max_batches_per_step: 50
  max_skipped_updates: 3
  tool_timeout_seconds: 300
  check_memory: true
  poll_seconds: 0.1
  reward:
    timeout_seconds: 60
    processes: 2
    trial_rows: 3
  rollouts:
    every: 5
    groups: 4
    max_tokens: 100000
    max_megabytes: 50
  savings:
    old_policy_pass: true
    zero_advantage_rows: true
    shared_prompt: true
    response_logits: true
  dtype: float32
  fork_workers: true
  overlong_buffer: 25
seed: 0
