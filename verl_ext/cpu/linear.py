"""Linear layers for decoding on a CPU, where a product has few rows and laying out the weight costs most."""

from functools import partial

import torch
from torch import Tensor, nn

# The rows of a product for which oneDNN chooses a layout.
_ROWS = 64


def lay_out_weights(model: nn.Module) -> None:
    """Give each layer a copy of its weight in oneDNN's own layout. Call again when the weights change."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        return
    fast = (torch.float32, *[torch.bfloat16] * torch.ops.mkldnn._is_mkldnn_bf16_supported())
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype in fast:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _ROWS)
            vars(layer)["forward"] = partial(_product, weight, layer.bias)


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
