import pytest


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    from megatron_on_cpu.tiny_qwen import make_tiny_qwen

    return make_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def results(qwen, runs):
    from megatron_on_cpu.experiments import run_experiments

    return run_experiments(qwen, runs)
