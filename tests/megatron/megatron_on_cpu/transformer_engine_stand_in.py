"""Plain torch layers in the place of Transformer Engine's, which exist for CUDA alone.

Megatron's own fallback layers take neither packed sequences nor sequence parallelism, both of which
verl uses by default, and their weights have names that the bridge does not know.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
from mbridge.core import llm_bridge
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp
from torch.nn import functional
from verl.models.mcore import model_initializer


def install():
    # The engine builds its model through the first, verl's merger through the second.
    llm_bridge.get_gpt_decoder_block_spec = model_initializer.get_gpt_decoder_block_spec = _block_spec


@contextmanager
def loadable_adam(optimizer):
    """Megatron falls back on torch's Adam, but cannot restore it as it restores Transformer Engine's."""
    # It loads into a state that the first step creates.
    optimizer.step()
    yield
    # It leaves all weights one step counter, which each of them would advance.
    for group in optimizer.param_groups:
        for weight in group["params"]:
            optimizer.optimizer.state[weight]["step"] = torch.tensor(float(group["step"]))


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        # Megatron sums the gradients of weights so marked over the ranks that share a sequence.
        self.weight.sequence_parallel = config.sequence_parallel


class NormedColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **kwargs):
        super().__init__(input_size, output_size, config=config, **kwargs)
        self.layer_norm_weight = RMSNorm(config, input_size, config.layernorm_epsilon).weight

    def forward(self, hidden):
        weight = self.layer_norm_weight
        return super().forward(
            functional.rms_norm(hidden, weight.shape, weight, self.config.layernorm_epsilon)
        )


class PackedCausalAttention(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, attention_mask, *, packed_seq_params, **_):
        """Attend within each sequence of a pack. Tensors are (tokens, heads, head size)."""
        outputs = [
            functional.scaled_dot_product_attention(
                *(tensor[start:end].transpose(0, 1) for tensor in (query, key, value)),
                is_causal=True,
                enable_gqa=True,
            ).transpose(0, 1)
            for start, end in pairwise(packed_seq_params.cu_seqlens_q_padded.tolist())
        ]
        return torch.cat(outputs)


def _block_spec(config, use_transformer_engine, vp_stage=None):
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage)
    block.layer_norm = RMSNorm
    for spec in block.layer_specs:
        layer, attention = spec.submodules, spec.submodules.self_attention.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
        attention.linear_qkv = layer.mlp.submodules.linear_fc1 = NormedColumnParallelLinear
        attention.core_attention = PackedCausalAttention
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = RMSNorm
    return block
