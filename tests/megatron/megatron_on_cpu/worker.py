"""verl's TrainingWorker on its Megatron engine, configured as the launchers configure it for GPUs."""

import os
from functools import cache

import torch
from megatron.core import parallel_state
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker

from megatron_on_cpu import cuda_stand_in, transformer_engine_stand_in
from verl_ext.common.overrides import literal
from verl_ext.integration.config.compose import compose_config


@cache
def stand_in_for_gpu():
    cuda_stand_in.install()
    transformer_engine_stand_in.install()
    # verl registers the engine for CUDA alone.
    os.environ.update(VERL_ENGINE_DEVICE="cuda", VERL_ENGINE_VENDOR="verl_ext")


def launcher_config(model, *overrides):
    """Overrides are relative to the actor's section."""
    groups = ["hardware=gpu", "backend=megatron", "engine=vllm"]
    actor = [
        f"++actor_rollout_ref.actor.{override}" for override in ("optim.total_training_steps=10", *overrides)
    ]
    return compose_config(
        "gmpo", [*groups, f"actor_rollout_ref.model.path={literal(str(model))}", *actor], ""
    )


def megatron_worker(config, float32=False):
    stand_in_for_gpu()
    # Or the engine keeps the last worker's parallel sizes.
    parallel_state.destroy_model_parallel()
    actor = config.actor_rollout_ref.actor
    engine_config = omega_conf_to_dataclass(actor.megatron)
    if float32:
        # The engine handles it, but its config admits only the 16-bit types.
        object.__setattr__(engine_config, "dtype", "float32")
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=omega_conf_to_dataclass(config.actor_rollout_ref.model),
            engine_config=engine_config,
            optimizer_config=omega_conf_to_dataclass(actor.optim),
            checkpoint_config=omega_conf_to_dataclass(actor.checkpoint),
        )
    )
    worker.reset()
    return worker


def megatron_weights(worker):
    """Whole and under transformers' names, as a rollout engine receives them."""
    weights, _ = worker.engine.get_per_tensor_param()
    return {name: tensor.detach().clone() for name, tensor in weights}


@torch.no_grad()
def megatron_gradient(worker):
    """Weights and gradients have buffers of one layout, so the bridge can rename and join either."""
    ((buffer,),) = (chunk.buffers for chunk in worker.engine.module)
    group = worker.engine.get_data_parallel_group()
    weights = buffer.param_data.clone()
    # The distributed optimizer leaves each data-parallel rank with the reduced gradient of its own share.
    share = buffer.grad_data.chunk(group.size())[group.rank()]
    torch.distributed.all_gather_into_tensor(buffer.param_data, share, group=group)
    gradient = megatron_weights(worker)
    buffer.param_data.copy_(weights)
    return gradient
