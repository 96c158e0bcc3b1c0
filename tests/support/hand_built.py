"""Hand-built log-probabilities through verl's real worker, with faults that can be planted in its loss."""

from functools import partial
from statistics import fmean

import torch

from support.fixed_batch import actor_config, as_batch, fsdp_worker

OLD, ENTROPY, ENTROPY_COEFF = -3.0, 1.5, 0.2
RATIOS = ((2, 0.5), (4,), (1, 1, 1), (7,))
ADVANTAGES = (1, -2, 0.5, 9)
WINDOWS = ((0, 1), (2, 3))
EMPTY_ROW = 3
FAULTS = ("one micro-batch's share", "wrong factor", "rescaled loss")


def make_row(row):
    size = len(RATIOS[row])
    mask = torch.full((size,), int(row != EMPTY_ROW))
    return {
        "prompts": torch.tensor([3]),
        "responses": torch.full((size,), 5),
        "input_ids": torch.tensor([3] + [5] * size),
        "position_ids": torch.arange(size + 1),
        "response_mask": mask,
        "loss_mask": mask,
        "old_log_probs": torch.full((size,), OLD),
        "advantages": torch.full((size,), float(ADVANTAGES[row])),
        "wanted": torch.tensor([*RATIOS[row], 1.0]).log() + OLD,
    }


def planted_loss(config, fault, model_output, data, dp_group=None):
    """verl's loss on the hand-built values in place of the model's, whose gradient they keep."""
    from verl.utils.metric import Metric
    from verl.workers.utils.losses import ppo_loss

    own = model_output["log_probs"].values()
    outputs = {
        "log_probs": own - own.detach() + data["wanted"].values(),
        "entropy": torch.full_like(own, ENTROPY),
    }
    loss, metrics = ppo_loss(config, outputs, data, dp_group)
    share, accumulation = metrics["actor/pg_loss"].aggregate(), len(WINDOWS[0])
    if fault == "one micro-batch's share":
        metrics["actor/pg_loss"] = Metric("mean", share)
    elif fault == "wrong factor":
        # The micro-batches of the rollout, where those of the window are right.
        metrics["actor/pg_loss"] = Metric("mean", share * accumulation * len(WINDOWS))
    elif fault == "rescaled loss":
        loss = loss / accumulation
    return loss, metrics


def run_hand_built(model, names):
    from verl.utils import tensordict_utils as tu
    from verl.utils.metric import Metric, reduce_metrics

    worker, rows = fsdp_worker(model), [make_row(row) for row in range(len(RATIOS))]
    values = {"global_batch_size": 2, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 1}
    results = {}
    for name in names:
        for fault in (None, *FAULTS):
            worker.set_loss_fn(partial(planted_loss, actor_config(name, entropy_coeff=ENTROPY_COEFF), fault))
            step = reduce_metrics(
                tu.get(worker.train_mini_batch(as_batch(rows, mini_batch_size=2, **values)), "metrics")
            )
            results[name, "training", fault] = {"returned": step["loss"], "logged": step["actor/pg_loss"]}
            windows = [
                tu.get(worker.infer_batch(as_batch([rows[row] for row in window], **values)), "metrics")
                for window in WINDOWS
            ]
            results[name, "evaluation", fault] = {
                "returned": fmean(window["loss"] for window in windows),
                "logged": fmean(Metric.aggregate_dp(window["actor/pg_loss"]) for window in windows),
            }
    return results
