"""A rollout's first update stands in for the old-policy pass, and stores what that would have stored."""

from collections.abc import Callable, Mapping
from typing import Any

import transfer_queue as tq
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.workers.utils.padding import response_from_nested

from verl_ext.integration.engine.skips import Loss
from verl_ext.integration.orders import ROW_KEY, OldPolicy, Orders
from verl_ext.packing.layout import jagged

_STORED_AS = {"log_probs": "old_log_probs", "entropy": "entropy"}


def train_and_store(train: Callable[..., Any], stores: bool, data: TensorDict, loss_function: Loss) -> Any:
    """One update. Of the ranks that share a model, one `stores`."""
    if Orders.of(data).old_policy is not OldPolicy.CURRENT:
        return train(data, loss_function)
    in_the_loss = tu.get(data, "calculate_entropy")
    tu.assign_non_tensor(data, calculate_entropy=True)
    seen: dict[str, tuple[Tensor, ...]] = {}

    def watching(model_output: Mapping[str, Tensor], data: TensorDict, **rest: Any) -> Any:
        if stores and ROW_KEY in data:
            columns = (
                response_from_nested(model_output[name].detach(), data["responses"]) for name in _STORED_AS
            )
            rows = zip(*(column.float().cpu().unbind() for column in columns), strict=True)
            seen.update(zip(tu.get(data, ROW_KEY), rows, strict=True))
        given = {name: value for name, value in model_output.items() if name != "entropy" or in_the_loss}
        return loss_function(model_output=given, data=data, **rest)

    outputs = train(data, watching)
    # Rows that only stand in for others have no key.
    seen.pop("", None)
    if seen:
        fields = dict(zip(_STORED_AS.values(), map(jagged, zip(*seen.values(), strict=True)), strict=True))
        tq.kv_batch_put(list(seen), "train", fields=tu.get_tensordict(fields))
    return outputs
