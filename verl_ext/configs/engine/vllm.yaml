# @package _global_
actor_rollout_ref:
  rollout:
    name: vllm
    engine_kwargs:
      vllm:
        # The longest that fits. verl asks for the model's whole context, and vLLM refuses to start unless
        # its cache can hold one such sequence: 4.4 GiB for Qwen3-1.7B, however short the run's are.
        max_model_len: -1
