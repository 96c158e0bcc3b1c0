# @package _global_
verl_ext:
  overlong_buffer: 700

data:
  train_files: task:deepscaler/train
  val_files: task:deepscaler/val
  task_options:
    deepscaler_source: agentica-org/DeepScaleR-Preview-Dataset
  max_prompt_length: 512
  max_response_length: 3584

reward:
  custom_reward_function:
    name: math_reward
