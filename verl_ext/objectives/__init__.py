"""Policy objectives, one to a file. Every file in this package is loaded, so a new one needs no listing."""

import pkgutil
from importlib import import_module

from verl_ext.objectives.definition import OBJECTIVES, Objective, Terms, objective, watch_objectives

__all__ = ["OBJECTIVES", "Objective", "Terms", "objective", "watch_objectives"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
