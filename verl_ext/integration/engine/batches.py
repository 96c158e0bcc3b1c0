"""Cut a rank's rows into micro-batches, and put their results together again."""

from typing import Any

from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.py_functional import append_to_dict

from verl_ext.packing.dealing import split_by_tokens
from verl_ext.packing.layout import jagged


def repeated_share(data: TensorDict) -> float:
    """The share of the tokens that repeat another row's prompt."""
    distinct = {tuple(prompt.tolist()) for prompt in data["prompts"].unbind()}
    return (len(data["prompts"].values()) - sum(map(len, distinct))) / len(data["input_ids"].values())


def micro_batches(data: TensorDict, rows: list[int], share: bool) -> list[list[int]]:
    prompts, responses = data["prompts"].unbind(), data["responses"].unbind()
    keys = [tuple(prompts[row].tolist()) if share else row for row in rows]
    if not tu.get(data, "use_dynamic_bsz"):
        size = tu.get(data, "micro_batch_size_per_gpu")
        ordered = [row for _, row in sorted(zip(keys, rows, strict=True))]
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
    prompt_lengths, response_lengths = ([len(side[row]) for row in rows] for side in (prompts, responses))
    batches = split_by_tokens(keys, prompt_lengths, response_lengths, tu.get(data, "max_token_len_per_gpu"))
    return [[rows[place] for place in batch] for batch in batches]


def idle_batch(data: TensorDict) -> TensorDict:
    """The shortest row, wholly masked: it adds nothing, and takes this rank through FSDP's collectives."""
    batch = tu.index_select_tensor_dict(data, [int(data["input_ids"].offsets().diff().argmin())])
    batch["response_mask"] = batch["response_mask"] * 0
    return batch


def merged(outputs: list[dict[str, Any]], batches: list[list[int]]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for output in outputs:
        append_to_dict(metrics, output["metrics"])
    order = [row for batch in batches for row in batch]
    model_output = {}
    for name in outputs[0]["model_output"]:
        values = [row for output in outputs[: len(batches)] for row in output["model_output"][name].unbind()]
        by_row = dict(zip(order, values, strict=True))
        model_output[name] = jagged([by_row[row] for row in sorted(order)])
    losses = [loss for output in outputs for loss in output["loss"]]
    return {"model_output": model_output, "loss": losses, "metrics": metrics}
