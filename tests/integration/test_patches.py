"""Fails when verl changes under a patch, or under a method of its trainer or engine that we extend."""

import hashlib
import inspect
import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

# Digests of verl 0.9.1's source. On a mismatch, read the new source against ours before you update one.
PINNED = {
    "verl.workers.utils.losses:ppo_loss": "d7c0f8772b44",
    "verl.utils.metric.utils:Metric": "03c0ea63f5f4",
    "verl.utils.config:validate_config": "ab4096deecfe",
    "verl.utils.fsdp_utils:fsdp2_sharded_save_to_cpu": "ecdb335bb1d3",
    "verl.utils.dataset.rl_dataset:RLHFDataset": "3aa52651e881",
    "verl.workers.rollout.base:get_rollout_class": "d0be5827f121",
    "verl.trainer.ppo.v1.trainer_base:PPOTrainer": "6609c2b03ff7",
    "verl.trainer.ppo.v1.trainer_separate_async:PPOTrainerSeparateAsync": "e98a0390f091",
    "verl.workers.engine.fsdp.transformer_impl:FSDPEngine": "fdae2e041ce0",
    "verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead": "85a766585844",
    "verl.workers.engine_workers:TrainingWorker": "33fd57b21ff9",
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer": "d3fd8856c0dd",
}


def digest(name):
    source = inspect.getsource(inspect.unwrap(pkgutil.resolve_name(name)))
    return hashlib.sha256(source.encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", PINNED)
def test_verl_is_what_we_built_on(name):
    assert digest(name) == PINNED[name]


def test_verls_own_callers_get_the_patched_functions():
    from verl.trainer import main_ppo
    from verl.workers import engine_workers

    for function in (engine_workers.ppo_loss, main_ppo.validate_config):
        assert function.__code__.co_filename.endswith("patches.py")


def test_transfer_queue_finds_its_controller_only_through_what_we_patch():
    from transfer_queue import interface

    source = " ".join(inspect.getsource(interface).split())
    assert source.count('namespace="transfer_queue"') == 2
    assert 'ray.get_actor("TransferQueueController", namespace=' in source
    assert "TransferQueueController.options(" in source
    assert all(hasattr(held, "__wrapped__") for held in (interface.ray, interface.TransferQueueController))


def test_a_local_runs_weights_reach_vllm_through_its_own_folder(monkeypatch):
    # The package needs vLLM, and this one module of it does not.
    package = ModuleType("verl.workers.rollout.vllm_rollout")
    folder = Path(import_module("verl.workers.rollout").__file__).with_name("vllm_rollout")
    package.__path__ = [str(folder)]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    transfer = import_module(f"{package.__name__}.bucketed_weight_transfer")
    # Pinned here, because only here can it be imported.
    assert digest(transfer.__name__) == "b835c242156f"
    for caller in ("vllm_rollout.py", "utils.py"):
        assert (folder / caller).read_text().count('f"ipc:///tmp/rl-colocate-zmq-{job_id}-') == 1

    def sockets():
        sender = transfer.BucketedWeightSender("ipc:///tmp/weights")
        return {sender.zmq_handle, transfer.BucketedWeightReceiver("ipc:///tmp/weights", "cpu").zmq_handle}

    assert sockets() == {"ipc:///tmp/weights"}
    monkeypatch.setenv("VERL_EXT_SOCKET_DIR", "/tmp/run")
    assert sockets() == {"ipc:///tmp/run/weights"}


def test_the_cpu_rollout_resolves():
    from verl.workers.rollout import get_rollout_class
    from verl.workers.rollout.replica import get_rollout_replica_class

    assert (get_rollout_class("cpu").__name__, get_rollout_replica_class("cpu").__name__) == (
        "CpuRollout",
        "CpuReplica",
    )
