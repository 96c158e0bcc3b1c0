"""As `model.external_lib`, this runs verl's activation offloading on a CPU, whose engine leaves it out."""

import torch
from verl.utils.activation_offload import SynchronizedGroupOffloadHandler
from verl.workers.engine import FSDPEngineWithLMHead

from verl_ext.cpu.platform import CpuPlatform
from verl_ext.integration.engine.fsdp import CpuEngine

for name in ("Stream", "stream", "current_stream"):
    setattr(CpuPlatform.device_module, name, getattr(torch.cpu, name))
SynchronizedGroupOffloadHandler.offload = staticmethod(lambda tensor: (tensor.device, tensor.clone()))
CpuEngine._build_fsdp_module = FSDPEngineWithLMHead._build_fsdp_module
