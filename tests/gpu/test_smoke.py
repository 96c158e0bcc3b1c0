"""The smoke run on GPUs, for every pair of back ends that is installed. `ci/gpu_smoke.sh` runs it."""

from importlib.util import find_spec

import pytest
import torch

from support.smoke import Tiny, assert_lag_reaches, assert_reward_rises, smoke

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("engine", ["vllm", "sglang"]),
    pytest.mark.parametrize("backend", ["fsdp", "fsdp2", "megatron"]),
]


@pytest.fixture
def variables(backend, engine):
    for module in {engine, backend} - {"fsdp", "fsdp2"}:
        if find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    ranks = min(torch.cuda.device_count(), 2)
    return {"DEVICE": "gpu", "TRAIN_BACKEND": backend, "INFER_BACKEND": engine, "NGPUS_PER_NODE": str(ranks)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    # SGLang's attention kernels take no narrower heads.
    return Tiny(tmp_path_factory.mktemp("tiny"), head_dim=64)


def test_synchronous(tiny, tmp_path, variables):
    # Sampler, actor and ref all compute in bfloat16, with different kernels.
    smoke(tiny, "gmpo", tmp_path / "run", probability_tolerance=0.03, kl_tolerance=1e-3, **variables)


def test_asynchronous(tiny, tmp_path, variables):
    if torch.cuda.device_count() < 2 or find_spec("cupy") is None:
        pytest.skip("needs 2 GPUs, and cupy for verl's NCCL weight transfer")
    run = tiny.launch("gmpo", tmp_path / "run", steps=10, MODE="async", **variables).ok()
    assert_lag_reaches(run, 1)
    assert_reward_rises(run)
