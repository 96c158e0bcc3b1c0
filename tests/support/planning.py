"""What a launcher does before Ray starts, in this process."""

from verl_ext.launch.train import checked_config
from verl_ext.launch.variables import read_launch


def check(*overrides, algorithm="gmpo", gpus=0, dry_run=True, **variables):
    return checked_config(read_launch(algorithm, overrides, variables, gpus), gpus, dry_run)
