"""An objective's typed settings, read from its formula's signature."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args, get_type_hints

from verl_ext.errors import UsageError

_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Setting:
    name: str
    types: tuple[type, ...]
    default: object

    def check(self, value: object) -> object:
        if value is None:
            return self.default
        if type(value) is int and float in self.types:
            return float(value)
        if type(value) not in self.types or (isinstance(value, float) and math.isnan(value)):
            raise UsageError(f"{self.name}={value!r} must be of type {self.types[0].__name__}.")
        return value


def declared_settings(formula: Callable[..., object]) -> dict[str, Setting]:
    """Every parameter after the first is a setting."""
    hints = get_type_hints(formula)
    settings = {}
    for name, parameter in list(inspect.signature(formula).parameters.items())[1:]:
        types = get_args(hints.get(name)) or (hints.get(name, object),)
        if parameter.default is parameter.empty or any(kind not in _TYPES for kind in types):
            raise UsageError(
                f"The setting {name} of {formula.__name__} needs a type (bool, int, float or str) "
                f"and a default, as in `{name}: float = 0.2`."
            )
        settings[name] = Setting(name, types, parameter.default)
    return settings
