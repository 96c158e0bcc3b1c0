"""Advantage estimators, one to a file."""

from typing import Protocol

from torch import Tensor

from verl_ext.common.user_code import load_package


class Estimator(Protocol):
    def __call__(
        self, rewards: Tensor, groups: Tensor, present: Tensor, *, divide_by_std: bool, leave_one_out: bool
    ) -> Tensor:
        """An advantage for each row, and 0 for one that is not `present`. All tensors have shape (rows,)."""


ESTIMATORS: dict[str, Estimator] = {}

load_package(__name__)
