# @package _global_
trainer:
  v1:
    trainer_mode: verl_ext_sync
