"""Makes what Megatron asks of CUDA happen on the CPU. It changes torch for the whole process."""

import functools

import torch
from megatron.core.tensor_parallel import random as megatron_random


def install():
    _place_tensors_on_cpu()
    _fake_generator()
    _name_tensor_types_as_cuda()
    torch.cuda.synchronize = lambda device=None: None


def _place_tensors_on_cpu():
    def on_cpu(factory):
        @functools.wraps(factory)
        def make(*args, **kwargs):
            if kwargs.get("device") == "cuda":
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return make

    for name in ("tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda self, *args, **kwargs: self


def _fake_generator():
    """Megatron seeds, saves and restores it. No result depends on it: weights are loaded, dropout is off."""
    generator = torch.Generator()
    torch.cuda.manual_seed = generator.manual_seed
    torch.cuda.get_rng_state = megatron_random._get_cuda_rng_state = lambda **_: generator.get_state()
    megatron_random._set_cuda_rng_state = lambda state, **_: generator.set_state(state)


def _name_tensor_types_as_cuda():
    """Megatron's optimizers tell precisions apart by names such as 'torch.cuda.FloatTensor'."""
    tensor_type = torch.Tensor.type

    def cuda_type(self, *args, **kwargs):
        result = tensor_type(self, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type
