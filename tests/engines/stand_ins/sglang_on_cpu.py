"""What SGLang and verl's SGLang rollout lack without CUDA. ci/sglang.sh loads this in every process."""

import os
import pickle
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import loopback_store  # noqa: F401
from wrapt import when_imported

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
# Compiling the sampler would take longer than the whole run.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

# SGLang imports torchvision for vision models. PyPI's is built for CUDA: its compiled operators do not load
# beside a CPU torch, and this module, which annotates them, then fails the whole import.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")


class _AbsentKernels:
    """`sgl_kernel` is published for CUDA only. Its names import, and calling one fails."""

    def find_spec(self, name, path=None, target=None):
        # SGLang has fallbacks of its own for the other submodules.
        return (
            ModuleSpec(name, self, is_package=True)
            if name in ("sgl_kernel", "sgl_kernel.kvcacheio")
            else None
        )

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def kernel(name):
            if name.startswith("__"):
                raise AttributeError(name)

            def refuse(*_, **__):
                raise NotImplementedError(f"{module.__name__}.{name} needs a GPU")

            return refuse

        module.__getattr__ = kernel


sys.meta_path.append(_AbsentKernels())


@when_imported("sglang.srt.utils.common")
def _send_weights_by_value(module):
    """The trainer posts CUDA IPC handles to SGLang. Here the same requests carry the tensors themselves."""
    module.ForkingPickler = pickle.Pickler
