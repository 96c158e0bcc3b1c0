import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Before any test imports them: no test may need, or report to, the network.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

# Oldest first.
RELEASES = ["7e0c75a", "32c614a"]


def pytest_collection():
    gc.disable()


def pytest_collection_modifyitems(items):
    # The long files first, so that both cores are busy to the end.
    items.sort(key=lambda item: item.path.parent.name != "e2e")
    # Or the collector walks all of torch and verl again and again.
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.smoke import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """The runs of tests leave no record among the user's. Models stay where they are."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=RELEASES)
def home(request, tmp_path, monkeypatch, restored_registries):
    """The folder of a user of that release, who has just upgraded."""
    from support.samples import unpack
    from verl_ext.launch.variables import VARIABLES

    for name in (*VARIABLES, "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(unpack(Path(__file__).parent / "released" / request.param, tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def restored_registries():
    """For tests that register a loss or an estimator."""
    from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, POLICY_LOSS_REGISTRY

    from verl_ext.algorithms.estimators import ESTIMATORS
    from verl_ext.algorithms.objectives import OBJECTIVES

    registries = POLICY_LOSS_REGISTRY, ADV_ESTIMATOR_REGISTRY, OBJECTIVES, ESTIMATORS
    before = [(registry, dict(registry)) for registry in registries]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)
    for name in [name for name in sys.modules if name.startswith("verl_ext_user_")]:
        del sys.modules[name]
