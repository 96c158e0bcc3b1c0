"""verl's Megatron engine, with the savings that it allows. It skips updates that are not finite."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils.device import get_device_id
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.megatron.transformer_impl import (
    MegatronEngineWithLMHead,
    MegatronEngineWithValueHead,
)

from verl_ext.integration.engine.batches import in_window, merged, with_advantage, with_stubs
from verl_ext.integration.engine.gradient import Gradient
from verl_ext.integration.engine.optimizer import keeping_megatron_settings
from verl_ext.integration.engine.skips import Loss
from verl_ext.integration.engine.update import Updates
from verl_ext.integration.orders import PASSED_TOKENS, UPDATE_TOKENS, Orders


@EngineRegistry.register("language_model", "megatron", device="cuda", vendor="verl_ext")
class Engine(MegatronEngineWithLMHead):
    _update_tokens = 0.0

    def initialize(self) -> None:
        super().initialize()
        self._updates = Updates(self, super().train_batch)
        self._tokens_by_step: Counter[int] = Counter()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with keeping_megatron_settings(self.optimizer, self.lr_scheduler):
            super().load_checkpoint(*args, **kwargs)

    def train_batch(self, data: TensorDict, loss_function: Loss) -> Any:
        self._update_tokens = 0.0
        outputs = self._updates.make(data, loss_function, bool(self.optimizer.get_loss_scale() > 1))
        tokens = self._tokens_by_step.pop(step := Orders.of(data).step)
        if step and self.is_mp_src_rank_with_outputs():
            outputs["metrics"][PASSED_TOKENS] = [tokens]
            outputs["metrics"][UPDATE_TOKENS] = [self._update_tokens]
        return outputs

    def gradient(self, stepped: bool) -> Gradient:
        if not stepped:
            self.optimizer.prepare_grads()
        # Experts have an optimizer of their own, over other ranks.
        parts = getattr(self.optimizer, "chained_optimizers", [self.optimizer])
        return Gradient(
            [(part.get_main_grads_for_grad_norm(), part.get_grad_stats_parallel_group()) for part in parts]
        )

    def forward_backward_batch(self, data: TensorDict, loss_function: Any, forward_only: bool = False) -> Any:
        orders = Orders.of(data)
        if forward_only or not orders.savings.zero_advantage_rows:
            return self._run(data, loss_function, forward_only)
        trained = with_advantage(data)
        untrained = [not row for row in trained]
        counts = torch.tensor(
            [int(data["loss_mask"].sum()), sum(trained), sum(untrained)], device=get_device_id()
        )
        dist.all_reduce(counts, group=self.get_data_parallel_group())
        tokens, trained_rows, untrained_rows = counts.tolist()
        # The normaliser stays the whole window's.
        silent = not (trained_rows or orders.every_row)
        window = {"batch_num_tokens": tokens, **replace(orders, silent=silent).for_batch()}
        loss_function = partial(in_window, loss_function, window)
        outputs = []
        if orders.every_row and untrained_rows:
            with torch.no_grad():
                outputs.append(self._run(with_stubs(data, untrained), loss_function, True))
        outputs.append(self._run(with_stubs(data, trained), loss_function, False))
        # Only a pipeline's last stage has results.
        return merged(outputs, []) if outputs[-1] else outputs[-1]

    def _run(self, data: TensorDict, loss_function: Any, forward_only: bool) -> Any:
        tokens = data["input_ids"].values().numel()
        self._tokens_by_step[Orders.of(data).step] += tokens
        self._update_tokens += tokens / (3 if forward_only else 1)
        return super().forward_backward_batch(data, loss_function, forward_only)

    def optimizer_step(self) -> float:
        norm = math.inf if self.optimizer.prepare_grads() else float(self.optimizer.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        # Megatron's step would prepare them again, and in float16 divide them by the scale a second time.
        self.optimizer.prepare_grads = lambda: False
        try:
            return super().optimizer_step()
        finally:
            del self.optimizer.prepare_grads


@EngineRegistry.register("value_model", "megatron", device="cuda", vendor="verl_ext")
class Critic(MegatronEngineWithValueHead):
    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with keeping_megatron_settings(self.optimizer, self.lr_scheduler):
            super().load_checkpoint(*args, **kwargs)
