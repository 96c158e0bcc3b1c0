"""The first promise: a program written against a release keeps working."""

import json
import pkgutil
from copy import deepcopy

import pytest

from support.planning import check
from support.samples import PLANS, launcher_variables, precision
from support.surface import broken_promises, overrides_of, surface
from verl_ext.integration.config.plain_command import plain_command

# Defaults that gave a wrong result: responses cut short without a word, and a run lost to one NaN.
CORRECTED = (".max_model_len", ".check_for_nan_in_grad")
of_the_release = pytest.mark.parametrize("home", ["32c614a"], indirect=True)


@pytest.fixture(scope="module")
def today():
    return surface()


@of_the_release
def test_names_signatures_commands_flags_and_registries(home, today):
    assert list(broken_promises(json.loads((home / "surface.json").read_text()), today)) == []


@pytest.mark.parametrize(
    ("kind", "name", "edit", "complaint"),
    [
        ("python", "verl_ext:audit", None, "verl_ext:audit is gone"),
        ("python", "verl_ext:audit", lambda facts: facts[:-1], "has lost settings at 2, default None"),
        ("python", "verl_ext:objective", lambda facts: [*facts, "new by name, required"], "needs new"),
        ("commands", "export", lambda facts: facts[:-1], "export has lost --trust"),
        ("registries", "trainers", lambda facts: facts[:-1], "trainers has lost verl_ext_sync"),
    ],
)
def test_a_break_is_noticed(today, kind, name, edit, complaint):
    broken = deepcopy(today)
    broken[kind][name] = edit and edit(today[kind][name])
    (found,) = broken_promises(today, broken)
    assert complaint in found


@of_the_release
@pytest.mark.parametrize("place", range(len(PLANS)))
def test_each_launchers_variables_config_keys_and_defaults(home, place):
    algorithm, variables = PLANS[place]
    config = check(*precision(variables), algorithm=algorithm, **launcher_variables(home, **variables)).config
    printed = plain_command(config)
    today = overrides_of(f"command\n\n{printed}")
    released = json.loads((home / "plans.json").read_text())[place]
    # Keys that verl lacks may be added. The variables for Ray's workers follow the machine.
    keys = [key for key in released | today if key in released or f"++{key}=" not in printed]
    keys = [key for key in keys if "OMP_NUM_THREADS" not in key and not key.endswith(CORRECTED)]
    assert {key: meaning(today.get(key)) for key in keys} == {key: meaning(released.get(key)) for key in keys}


def meaning(value):
    """A module or a class is the same under any of its names."""
    name = str(value).removeprefix("pkg://")
    return pkgutil.resolve_name(name) if name.startswith("verl_ext.") else value
