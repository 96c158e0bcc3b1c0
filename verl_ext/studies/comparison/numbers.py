"""A step's metrics, in a tenth of the memory that a dict of them takes."""

import math
from array import array
from collections.abc import Iterator, Mapping
from functools import lru_cache

# Divergences between two computations of one policy. Below this, they are float32's rounding.
_DIVERGENCES = ("actor/gen_kl_error", "actor/policy_kl_error", "rollout_corr/k3_kl")
_ROUNDING = 1e-8


class Numbers(Mapping[str, float]):
    __slots__ = ("_places", "_values")

    def __init__(self, data: Mapping[str, object]) -> None:
        found = {name: v for name, v in data.items() if isinstance(v, int | float) and type(v) is not bool}
        found |= {name: math.nan for name, value in data.items() if value is None}
        found |= {name: 0.0 for name in _DIVERGENCES if abs(found.get(name, 1)) < _ROUNDING}
        self._places, self._values = _places_of(tuple(found)), array("d", found.values())

    def __getitem__(self, name: str) -> float:
        return self._values[self._places[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


@lru_cache
def _places_of(names: tuple[str, ...]) -> dict[str, int]:
    """Nearly all steps log the same names, and share this."""
    return {name: place for place, name in enumerate(names)}
