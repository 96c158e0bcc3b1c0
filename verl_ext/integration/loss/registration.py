"""Put our objectives and estimators into verl's `core_algos`."""

from functools import partial

from verl.trainer.ppo import core_algos

from verl_ext.algorithms.estimators import ESTIMATORS
from verl_ext.algorithms.objectives import Objective, watch_objectives
from verl_ext.integration.loss.estimator import estimate
from verl_ext.integration.loss.policy import PolicyLoss


def _register(objective: Objective) -> None:
    displaced = core_algos.POLICY_LOSS_REGISTRY.get(objective.name)
    if displaced is not None and not isinstance(displaced, PolicyLoss):
        core_algos.register_policy_loss(f"verl_{objective.name}")(displaced)
    core_algos.register_policy_loss(objective.name)(PolicyLoss(objective))


watch_objectives(_register)
for _name, _estimator in ESTIMATORS.items():
    core_algos.register_adv_est(_name)(partial(estimate, _estimator))
