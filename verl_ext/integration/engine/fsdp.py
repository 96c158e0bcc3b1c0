"""verl's FSDP engine, without the work that cannot change the gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.utils.ulysses import slice_input_tensor
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.utils import prepare_micro_batches

from verl_ext.configs.settings import Savings
from verl_ext.integration.batch import ENTROPY_ONLY_LOGGED, UpdateOptions
from verl_ext.integration.engine.batches import (
    has_media,
    idle_batch,
    in_batch_order,
    merged_metrics,
    splitter_for,
    with_advantage,
)
from verl_ext.integration.engine.contrast import Gradient
from verl_ext.integration.engine.head import verls_head
from verl_ext.integration.engine.one_rank import without_gathering
from verl_ext.integration.engine.optimizer import keeping_settings
from verl_ext.integration.engine.packed_model import PackedModel, remember_forward
from verl_ext.integration.engine.packing_check import find_fault
from verl_ext.integration.engine.probe_model import ProbeModel
from verl_ext.integration.engine.skips import Loss
from verl_ext.integration.engine.update import Updater
from verl_ext.integration.responses import ResponsePlaces
from verl_ext.integration.sampler_head import BatchHeads
from verl_ext.packing.layout import Packing
from verl_ext.packing.micro_batches import Split
from verl_ext.packing.projection import Head, HeadOptions, chunked_head, log_probs_at
from verl_ext.runs.folder import RunFolder


@EngineRegistry.register("language_model", ["fsdp", "fsdp2"], device="cuda", vendor="verl_ext")
class Engine(FSDPEngineWithLMHead):
    """On GPUs, VERL_ENGINE_VENDOR=verl_ext chooses it. A run without the savings keeps verl's own class."""

    _varlen = True
    _packed_inputs: dict[str, Any] | None = None
    _packed_heads: BatchHeads | None = None
    _warned = False

    def _build_module(self) -> nn.Module:
        # verl leaves a LoRA adapter's first weights to chance, so no two runs would start alike.
        torch.manual_seed(self.engine_config.seed)
        if self.model_config.use_fused_kernels:
            remember_forward(self.model_config.hf_config)
        module = super()._build_module()
        self._model, self._probe = PackedModel(module, self._varlen), ProbeModel(module)
        if self.model_config.enable_activation_offload:
            self._model.swap_inside_the_head()
        self._updater = Updater(self, super().train_batch)
        return module

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with keeping_settings(self.optimizer, self.lr_scheduler):
            super().load_checkpoint(*args, **kwargs)

    def train_batch(self, data: TensorDict, loss_function: Loss) -> Any:
        scaling = getattr(self, "scaler", None) is not None and self.scaler.get_scale() > 1
        return self._updater.update(data, loss_function, scaling)

    def infer_batch(self, data: TensorDict, loss_function: Loss | None = None) -> Any:
        """An update calls this too, for a statistic of the current policy."""
        with _in_eval_mode(self.module):
            return super().infer_batch(data, loss_function)

    def gradient(self, stepped: bool) -> Gradient:
        scale = 1.0 if stepped or getattr(self, "scaler", None) is None else self.scaler.get_scale()
        weights = [weight for weight in self.module.parameters() if weight.requires_grad]
        parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        shards = [part.to_local() if isinstance(part, DTensor) else part for part in parts]
        return Gradient([(shards, self.device_mesh.get_group("fsdp"))], scale)

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        """Run verl's `forward_step` as verl does, but on the sequences and micro-batches that we choose."""
        options = UpdateOptions.of(data)
        savings = options.savings
        if not _in_the_engine(savings):
            return super().forward_backward_batch(data, loss_function, forward_only)

        pack = (savings.shared_prompt or savings.response_logits) and self._can_pack(data, options)
        share = pack and savings.shared_prompt
        batches, measured = self._split(data, options, share, forward_only)
        (tokens,) = self._all_reduce([int(data["loss_mask"].sum())], dist.ReduceOp.SUM)
        values = {"batch_num_tokens": tokens, "dp_size": self.get_data_parallel_size(), "sp_size": 1}
        values |= replace(options, empty=not batches + measured).for_batch()

        def run(indices: list[int], forward_only: bool, last: bool = True) -> dict[str, Any]:
            part = tu.index_select_tensor_dict(data, indices) if indices else idle_batch(data)
            tu.assign_non_tensor(part, **values)
            with (
                torch.no_grad() if forward_only else self._gradient_sync_context(is_last_micro_batch=last),
                torch.profiler.record_function("micro_batch"),
                self._packed(part, share, idle=not indices) if pack else nullcontext(),
            ):
                loss, output = self.forward_step(part, loss_function, forward_only)
                if not forward_only:
                    scaler = getattr(self, "scaler", None)
                    (loss if scaler is None else scaler.scale(loss)).backward()
                    del output["model_output"]
            return output

        with _in_eval_mode(self.module) if measured else nullcontext():
            outputs = [run(indices, True) for indices in measured]
        # There is always one pass, because the optimizer still steps on a gradient of 0.
        *earlier, last = batches or [[]]
        outputs += [run(indices, forward_only, last=False) for indices in earlier]
        outputs.append(run(last, forward_only))

        return {
            "model_output": in_batch_order(outputs, batches) if forward_only else {},
            "loss": [output["loss"] for output in outputs],
            "metrics": merged_metrics(outputs),
        }

    def prepare_model_inputs(self, micro_batch: TensorDict) -> Any:
        packed = self._packed_inputs
        tokens = packed["input_ids"] if packed else micro_batch["input_ids"].values()
        self._updater.count_tokens(micro_batch, tokens.numel(), forward_only=not torch.is_grad_enabled())
        return (packed, {}) if packed else super().prepare_model_inputs(micro_batch)

    def prepare_model_outputs(
        self, output: Any, output_args: Any, micro_batch: TensorDict, logits_processor_func: Any
    ) -> Any:
        if self._packed_inputs is not None:
            heads = self._packed_heads
            places = heads.places if heads else ResponsePlaces(micro_batch)
            rows = output.logits.expand(-1, len(places.position))
            columns = (
                heads.model_output(rows[:-1].T) if heads else {"log_probs": places.in_sequences(rows[0])}
            )
            if tu.get(micro_batch, "calculate_entropy"):
                columns["entropy"] = places.in_sequences(rows[-1])
            return columns
        stock = partial(super().prepare_model_outputs, output, output_args)
        heads = BatchHeads.of(micro_batch)
        if heads is None:
            return _sparing_entropy(stock, micro_batch, logits_processor_func)
        # With this flag, verl computes all but the log-probabilities.
        others = micro_batch.copy()
        tu.assign_non_tensor(others, distillation_only=True)
        log_probs = self._log_probs_from_logits(output.logits, output_args, micro_batch, heads)
        return _sparing_entropy(stock, others, logits_processor_func) | heads.model_output(log_probs)

    def _log_probs_from_logits(
        self, logits: Tensor, output_args: Any, micro_batch: TensorDict, heads: BatchHeads
    ) -> Tensor:
        """Return the log-probabilities at the heads' ids, from the logits of one of verl's own passes."""
        places, options = heads.places, HeadOptions(tu.get(micro_batch, "temperature"))
        if "pad_size" not in output_args:
            rows = places.sequence * logits.shape[1] + places.predictor
            return log_probs_at(logits.flatten(0, 1), None, heads.ids, options, rows).log_probs
        # The sequences stand in one row, of which each rank of sequence parallelism has a slice.
        padding = output_args["pad_size"]
        numbers = F.pad(places.numbers().values(), (0, padding))
        if self.use_ulysses_sp:
            numbers = slice_input_tensor(numbers, dim=0, padding=False)
        found = log_probs_at(logits.squeeze(0), None, heads.ids[numbers], options)
        return self._gather_and_unpad_packed(found.log_probs, padding)[places.in_inputs]

    @cached_property
    def _head(self) -> Head:
        return verls_head(self) if self._varlen else chunked_head

    @cached_property
    def _packing_fault(self) -> str | None:
        return find_fault(self._probe, self._model, get_device_id(), self._autocast_dtype)

    def _can_pack(self, data: TensorDict, options: UpdateOptions) -> bool:
        if self._packing_fault and options.step and not (self._warned or dist.get_rank()):
            text = f"the savings shared_prompt and response_logits are off: {self._packing_fault}"
            if options.run_dir:
                RunFolder(options.run_dir).warn(text)
            else:
                print(f"verl_ext: warning: {text}")
            self._warned = True
        # The ranks must agree, because a packed pass may leave out layers whose weights all of them gather.
        (refused,) = self._all_reduce([bool(self._packing_fault or has_media(data))], dist.ReduceOp.MAX)
        return not refused

    def _split(
        self, data: TensorDict, options: UpdateOptions, share: bool, forward_only: bool
    ) -> tuple[Split, Split]:
        """Return the micro-batches to run, and those that go forward only, for their metrics."""
        if options.keep_split and not forward_only:
            parts, cuts = prepare_micro_batches(data, dp_group=self.get_data_parallel_group())
            return cuts or torch.arange(len(data)).view(len(parts), -1).tolist(), []
        skips_some = options.savings.zero_advantage_rows and not forward_only
        needed = with_advantage(data) if skips_some else [True] * len(data)
        measured = [options.forward_all and not need for need in needed]
        first, second = (
            splitter_for(data, some, share, self._model.copy_size) for some in (needed, measured)
        )
        # Every rank must make equally many passes.
        counts = self._all_reduce([first.fewest(), second.fewest()], dist.ReduceOp.MAX)
        lock_step = self.get_data_parallel_size() > 1
        return first.split(counts[0], lock_step), second.split(counts[1], lock_step)

    @contextmanager
    def _packed(self, batch: TensorDict, share: bool, idle: bool) -> Iterator[None]:
        # An idle sequence is wholly masked, so one token can stand for all of it.
        kept = slice(1 if idle else None)
        prompts = [tokens[kept] for tokens in batch["prompts"].unbind()]
        responses = [tokens[kept] for tokens in batch["responses"].unbind()]
        packing = Packing(prompts, responses, share, get_device_id())
        entropy, only_logged = (
            bool(tu.get(batch, key)) for key in ("calculate_entropy", ENTROPY_ONLY_LOGGED)
        )
        options = HeadOptions(tu.get(batch, "temperature"), entropy, entropy_gradient=not only_logged)
        self._packed_heads = BatchHeads.of(batch, get_device_id())
        ids = self._packed_heads.ids if self._packed_heads else None
        try:
            with self._model.running(packing, self._head, options, ids) as self._packed_inputs:
                yield
        finally:
            self._packed_inputs = self._packed_heads = None

    def _all_reduce(self, values: list[int], operation: Any) -> list[int]:
        reduced = torch.tensor(values, dtype=torch.long, device=get_device_id())
        dist.all_reduce(reduced, operation, self.get_data_parallel_group())
        return reduced.tolist()


@EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")
class CpuEngine(Engine):
    _varlen = False

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        """verl offloads a forward-only model, and activations, to pinned memory, which needs a GPU."""
        object.__setattr__(self.model_config, "enable_activation_offload", False)
        config, forward_only = self.engine_config, self.engine_config.forward_only
        object.__setattr__(config, "forward_only", False)
        try:
            return super()._build_fsdp_module(module)
        finally:
            object.__setattr__(config, "forward_only", forward_only)

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        one_rank = dist.get_world_size() == 1 and _in_the_engine(UpdateOptions.of(data).savings)
        with without_gathering(self.module, self._autocast_dtype) if one_rank else nullcontext():
            return super().forward_backward_batch(data, loss_function, forward_only)

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """Device and host are the same memory."""


def _sparing_entropy(outputs_of: Callable[..., Any], micro_batch: TensorDict, processor: Any) -> Any:
    """verl would keep copies of the logits for the backward pass of an entropy that is only logged."""
    only_logged = tu.get(micro_batch, "calculate_entropy") and tu.get(micro_batch, ENTROPY_ONLY_LOGGED)
    if not (only_logged and torch.is_grad_enabled()):
        return outputs_of(micro_batch, processor)
    with torch.no_grad():
        entropy = outputs_of(micro_batch, processor)["entropy"].detach()
    without = micro_batch.copy()
    tu.assign_non_tensor(without, calculate_entropy=False)
    return outputs_of(without, processor) | {"entropy": entropy}


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    """In training mode, activation offloading would wait for a backward pass that never comes."""
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


def _in_the_engine(savings: Savings) -> bool:
    return savings.zero_advantage_rows or savings.shared_prompt or savings.response_logits
