"""Attention over a prefix tree with CUDA's kernels, against the formula."""

import pytest
import torch

from verl_ext.integration.engine.packing_check import kernels_agree

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [64, 128, 256])
def test_values_and_gradients(width, dtype):
    torch.manual_seed(0)
    assert kernels_agree(width, 0, dtype)
