"""verl's FSDP engine, less the work that cannot change the gradient."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nested import nested_tensor_from_jagged
from transformers import AttentionInterface
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from verl_ext.integration.engine.batches import idle_batch, merged, micro_batches, repeated_share
from verl_ext.integration.engine.skips import Loss, Skips
from verl_ext.integration.orders import Orders
from verl_ext.packing.layout import Packing
from verl_ext.packing.projection import token_log_probs

PACKED_ATTENTION = "verl_ext_packed"
# flash-attn is faster per token than attention over shared prompts, so sharing must save at least this share.
_WORTH_LEAVING_FLASH = 1 / 3


def _packed_attention(
    _layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any, packing: Packing, **options: Any
) -> tuple[Tensor, None]:
    return packing.attend(query, key, value, options["scaling"], options["dropout"]), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


@EngineRegistry.register("language_model", ["fsdp", "fsdp2"], device="cuda", vendor="verl_ext")
class Engine(FSDPEngineWithLMHead):
    """On GPUs, the launchers choose it with VERL_ENGINE_VENDOR=verl_ext. Other runs keep verl's own class."""

    _packing: Packing | None = None

    def _build_module(self) -> nn.Module:
        # verl leaves a LoRA adapter's first weights to chance, so no two runs would start alike.
        torch.manual_seed(self.engine_config.seed)
        module = super()._build_module()
        self._hf_config, self._head = module.config, module.get_output_embeddings()
        self._own_attention = module.config._attn_implementation
        self._skips = Skips(dist.get_rank(), lambda rows: self.model_config.tokenizer.batch_decode(rows))
        return module

    def train_batch(self, data: TensorDict, loss_function: Loss) -> Any:
        scaling = getattr(self, "scaler", None) is not None and self.scaler.get_scale() > 1
        return self._skips.watch(super().train_batch, data, loss_function, scaling)

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        """Choose the rows and the micro-batches, and have verl run each."""
        savings = (orders := Orders.of(data)).savings
        if not (savings.zero_advantage_rows or savings.shared_prompt or savings.response_logits):
            return super().forward_backward_batch(data, loss_function, forward_only)

        rows = list(range(len(data)))
        if savings.zero_advantage_rows and not forward_only:
            rows = [row for row, advantages in enumerate(data["advantages"].unbind()) if advantages.any()]
        flash = "flash" in self._own_attention
        share = savings.shared_prompt and (not flash or repeated_share(data) >= _WORTH_LEAVING_FLASH)
        batches = micro_batches(data, rows, share)
        window_tokens = self._over_ranks(data["loss_mask"].sum(), dist.ReduceOp.SUM)
        passes = self._over_ranks(torch.tensor(len(batches)), dist.ReduceOp.MAX)
        if loss_function is not None:
            # The normaliser stays the whole window's, with the rows that were left out.
            window = {"batch_num_tokens": window_tokens, **replace(orders, silent=passes == 0).for_batch()}
            loss_function = partial(_in_window, loss_function, window)

        outputs = []
        # Equally many passes on every rank, and at least one: the optimizer still steps on a gradient of 0.
        for rows in batches + [[]] * (max(passes, 1) - len(batches)):
            part = tu.index_select_tensor_dict(data, rows) if rows else idle_batch(data)
            tu.assign_non_tensor(part, use_dynamic_bsz=False, micro_batch_size_per_gpu=len(part))
            with self._packed(part, share) if share or savings.response_logits else nullcontext():
                outputs.append(super().forward_backward_batch(part, loss_function, forward_only))
        return merged(outputs, batches)

    def prepare_model_inputs(self, micro_batch: TensorDict) -> Any:
        if self._packing is None:
            return super().prepare_model_inputs(micro_batch)
        packing = self._packing
        inputs = {"input_ids": packing.input_ids, "position_ids": packing.position_ids}
        ours = {"packing": packing} if self._hf_config._attn_implementation == PACKED_ATTENTION else {}
        return {**inputs, "logits_to_keep": packing.predicting, **ours}, {}

    def prepare_model_outputs(
        self, output: Any, output_args: Any, micro_batch: TensorDict, logits_processor_func: Any
    ) -> Any:
        if self._packing is None:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        # verl expects a value at every place of every sequence, and reads those that predict the response.
        offsets, responses = micro_batch["input_ids"].offsets(), micro_batch["responses"].offsets()
        size = len(self._packing.labels)
        shifts = (offsets[1:] - responses[1:] - 1).repeat_interleave(responses.diff(), output_size=size)
        places = torch.arange(size, device=shifts.device) + shifts
        zeros = output.logits.new_zeros(2, len(micro_batch["input_ids"].values()))
        spread = zeros.index_copy(1, places, output.logits)
        names = ("log_probs", "entropy") if tu.get(micro_batch, "calculate_entropy") else ("log_probs",)
        return {name: nested_tensor_from_jagged(spread[n], offsets) for n, name in enumerate(names)}

    @contextmanager
    def _packed(self, batch: TensorDict, share: bool) -> Iterator[None]:
        """Holds through the backward pass too, in which gradient checkpointing runs the layers again."""
        packing = Packing(batch["prompts"].unbind(), batch["responses"].unbind(), share, get_device_id())
        # Without sharing the row is laid out as verl packs it, and flash-attn reads it by its positions.
        if share or "flash" not in self._own_attention:
            self._hf_config._attn_implementation = PACKED_ATTENTION
        temperature, entropy = tu.get(batch, "temperature"), bool(tu.get(batch, "calculate_entropy"))
        # In the head's own forward pass, because only there has FSDP gathered its weight.
        self._head.forward = lambda hidden: token_log_probs(
            hidden[0], self._head.weight, packing.labels, temperature, entropy
        )
        self._packing = packing
        try:
            yield
        finally:
            del self._head.forward
            self._packing, self._hf_config._attn_implementation = None, self._own_attention

    def _over_ranks(self, value: Tensor, operation: Any) -> int:
        value = value.to(get_device_id())
        dist.all_reduce(value, operation, self.get_data_parallel_group())
        return int(value)


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(Engine):
    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """verl offloads a forward-only model to pinned memory, which needs a GPU."""
        config, forward_only = self.engine_config, self.engine_config.forward_only
        object.__setattr__(config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            object.__setattr__(config, "forward_only", forward_only)

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """Device and host are the same memory."""


def _in_window(loss_function: Loss, window: dict[str, object], data: TensorDict, **rest: Any) -> Any:
    tu.assign_non_tensor(data, **window)
    return loss_function(data=data, **rest)
