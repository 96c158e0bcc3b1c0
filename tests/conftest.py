import os

import pytest
from hypothesis import settings

# Before any test imports them: no test may need, or report to, the network.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.smoke import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))
