"""A checkpoint gives the optimizer its state, and the run gives it its settings."""

import copy

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from verl_ext.integration.engine.optimizer import keeping_settings


def built(warm_up, **settings):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], **settings)
    return optimizer, LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))


def test_the_state_and_the_step_are_the_checkpoints_and_the_settings_the_runs():
    first, schedule = built(1, lr=0.3)
    for _ in range(3):
        first.param_groups[0]["params"][0].grad = torch.ones(1)
        first.step()
        schedule.step()
    settings = {"betas": (0.5, 0.6), "weight_decay": 0.2, "eps": 1e-3}
    branch, its_schedule = built(8, lr=1e-4, **settings)
    with keeping_settings(branch, its_schedule):
        branch.load_state_dict(copy.deepcopy(first.state_dict()))
        its_schedule.load_state_dict(schedule.state_dict())
    (group,), (state,) = branch.param_groups, branch.state.values()
    assert {key: group[key] for key in settings} == settings
    assert [state["step"], state["exp_avg"].item()] == pytest.approx([3, 1 - 0.9**3])
    assert group["lr"] == its_schedule.get_last_lr()[0] == 1e-4 * 4 / 8
    branch.step()
    its_schedule.step()
    assert group["lr"] == 1e-4 * 5 / 8
