# @package _global_
verl_ext:
  overlong_buffer: 200

data:
  train_files: task:gsm8k/train
  val_files: task:gsm8k/val
  task_options:
    gsm8k_source: openai/gsm8k
  max_prompt_length: 512
  max_response_length: 1024
