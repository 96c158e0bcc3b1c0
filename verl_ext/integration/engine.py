"""verl's FSDP engine, less the work that cannot change the gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from transformers import AttentionInterface
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.utils.py_functional import append_to_dict

from verl_ext.integration import Mixin
from verl_ext.savings.packing import Packing
from verl_ext.savings.projection import token_log_probs
from verl_ext.savings.schedule import split_by_tokens

PACKED_ATTENTION = "verl_ext_packed"
# flash-attn is faster per token than attention over shared prompts, so sharing must save at least this share.
_WORTH_LEAVING_FLASH = 1 / 3


def _packed_attention(
    _layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any, packing: Packing, **options: Any
) -> tuple[Tensor, None]:
    return packing.attend(query, key, value, scale=options["scaling"], dropout_p=options["dropout"]), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)


class SavingEngine(Mixin):
    """Goes in front of `FSDPEngineWithLMHead`, and changes nothing for a batch without `savings`."""

    _packing: Packing | None = None

    def _build_module(self) -> nn.Module:
        # verl leaves a LoRA adapter's first weights to chance, so no two runs would start alike.
        torch.manual_seed(self.engine_config.seed)
        module = super()._build_module()
        self._hf_config, self._head = module.config, module.get_output_embeddings()
        self._own_attention = module.config._attn_implementation
        return module

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        """Choose the rows and the micro-batches, and have verl run each."""
        savings = tu.get(data, "savings")
        if savings is None or not (
            savings.zero_advantage_rows or savings.shared_prompt or savings.response_logits
        ):
            return super().forward_backward_batch(data, loss_function, forward_only)

        rows = list(range(len(data)))
        if savings.zero_advantage_rows and not forward_only:
            rows = [row for row, advantages in enumerate(data["advantages"].unbind()) if advantages.any()]
        flash = "flash" in self._own_attention
        share = savings.shared_prompt and (not flash or _repeated_share(data) >= _WORTH_LEAVING_FLASH)
        batches = _micro_batches(data, rows, share)
        window_tokens = self._over_ranks(data["loss_mask"].sum(), dist.ReduceOp.SUM)
        passes = self._over_ranks(torch.tensor(len(batches)), dist.ReduceOp.MAX)
        if loss_function is not None:
            loss_function = partial(_in_window, loss_function, window_tokens, silent=passes == 0)

        outputs = []
        # Equally many passes on every rank, and at least one: the optimizer still steps on a gradient of 0.
        for rows in batches + [[]] * (max(passes, 1) - len(batches)):
            micro_batch = tu.index_select_tensor_dict(data, rows) if rows else _idle_batch(data)
            tu.assign_non_tensor(
                micro_batch, use_dynamic_bsz=False, micro_batch_size_per_gpu=len(micro_batch)
            )
            with self._packed(micro_batch, share) if share or savings.response_logits else nullcontext():
                outputs.append(super().forward_backward_batch(micro_batch, loss_function, forward_only))
        return _merged(outputs, batches)

    def prepare_model_inputs(self, micro_batch: TensorDict) -> Any:
        if self._packing is None:
            return super().prepare_model_inputs(micro_batch)
        packing = self._packing
        inputs = {
            "input_ids": packing.input_ids,
            "position_ids": packing.position_ids,
            "logits_to_keep": packing.predicting,
        }
        return inputs | (
            {"packing": packing} if self._hf_config._attn_implementation == PACKED_ATTENTION else {}
        ), {}

    def prepare_model_outputs(
        self, output: Any, output_args: Any, micro_batch: TensorDict, logits_processor_func: Any
    ) -> Any:
        if self._packing is None:
            return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)
        # verl expects a value at every place of every sequence, and reads those that predict the response.
        offsets = micro_batch["input_ids"].offsets()
        responses = micro_batch["responses"].offsets()
        size = len(self._packing.labels)
        shifts = (offsets[1:] - responses[1:] - 1).repeat_interleave(responses.diff(), output_size=size)
        places = torch.arange(size, device=shifts.device) + shifts
        spread = output.logits.new_zeros(2, len(micro_batch["input_ids"].values())).index_copy(
            1, places, output.logits
        )
        names = ("log_probs", "entropy") if tu.get(micro_batch, "calculate_entropy") else ("log_probs",)
        return {
            name: torch.nested.nested_tensor_from_jagged(spread[n], offsets) for n, name in enumerate(names)
        }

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


def _repeated_share(data: TensorDict) -> float:
    """The share of the tokens that repeat another row's prompt."""
    distinct = {tuple(prompt.tolist()) for prompt in data["prompts"].unbind()}
    return (len(data["prompts"].values()) - sum(map(len, distinct))) / len(data["input_ids"].values())


def _micro_batches(data: TensorDict, rows: list[int], share: bool) -> list[list[int]]:
    prompts, responses = data["prompts"].unbind(), data["responses"].unbind()
    keys = [tuple(prompts[row].tolist()) if share else row for row in rows]
    if not tu.get(data, "use_dynamic_bsz"):
        size = tu.get(data, "micro_batch_size_per_gpu")
        ordered = [row for _, row in sorted(zip(keys, rows, strict=True))]
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
    prompt_lengths, response_lengths = ([len(side[row]) for row in rows] for side in (prompts, responses))
    batches = split_by_tokens(keys, prompt_lengths, response_lengths, tu.get(data, "max_token_len_per_gpu"))
    return [[rows[place] for place in batch] for batch in batches]


def _idle_batch(data: TensorDict) -> TensorDict:
    """The shortest row, wholly masked: it adds nothing, and takes this rank through FSDP's collectives."""
    batch = tu.index_select_tensor_dict(data, [int(data["input_ids"].offsets().diff().argmin())])
    batch["response_mask"] = batch["response_mask"] * 0
    return batch


def _in_window(
    loss_function: Callable[..., Any], tokens: int, silent: bool, data: TensorDict, **others: Any
) -> Any:
    """The normaliser stays the whole window's, with the rows that were left out."""
    tu.assign_non_tensor(data, batch_num_tokens=tokens, silent_window=silent)
    return loss_function(data=data, **others)


def _merged(outputs: list[dict[str, Any]], batches: list[list[int]]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for output in outputs:
        append_to_dict(metrics, output["metrics"])
    order = [row for batch in batches for row in batch]
    model_output = {}
    for name in outputs[0]["model_output"]:
        values = [row for output in outputs[: len(batches)] for row in output["model_output"][name].unbind()]
        by_row = dict(zip(order, values, strict=True))
        model_output[name] = torch.nested.as_nested_tensor(
            [by_row[row] for row in sorted(order)], layout=torch.jagged
        )
    return {
        "model_output": model_output,
        "loss": [loss for output in outputs for loss in output["loss"]],
        "metrics": metrics,
    }
