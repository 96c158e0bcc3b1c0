"""Put our objectives and estimators into verl's `core_algos`."""

from verl.trainer.ppo import core_algos

from verl_ext.integration.estimator import ESTIMATOR_NAMES, estimate_group_advantages
from verl_ext.integration.policy_loss import PolicyLoss
from verl_ext.objectives import Objective, watch_objectives


def _register(objective: Objective) -> None:
    displaced = core_algos.POLICY_LOSS_REGISTRY.get(objective.name)
    if displaced is not None and not isinstance(displaced, PolicyLoss):
        core_algos.register_policy_loss(f"verl_{objective.name}")(displaced)
    core_algos.register_policy_loss(objective.name)(PolicyLoss(objective))


watch_objectives(_register)
for _name in ESTIMATOR_NAMES:
    core_algos.register_adv_est(_name)(estimate_group_advantages)
