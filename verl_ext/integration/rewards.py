"""The trainer's part in rewards: guard the function, and keep the rows on which it failed out of training."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf, open_dict
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils as tu

from verl_ext.data import reward_guard
from verl_ext.data.reward_guard import ERROR_KEY
from verl_ext.errors import UsageError
from verl_ext.integration import Mixin
from verl_ext.runs.folder import RunFolder


def guard_settings(config: DictConfig) -> dict[str, Any] | None:
    """The arguments of `Guard`. None where verl scores by itself."""
    function, settings = config.reward.custom_reward_function, config.verl_ext.get("reward")
    if not function.path or settings is None:
        return None
    path = str(function.path).removeprefix("file://")
    module = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else path
    return {
        "function": f"{module}:{function.name}",
        "timeout_seconds": settings.timeout_seconds,
        "processes": settings.processes,
    }


class GuardedRewards(Mixin):
    """Goes in front of verl's `PPOTrainer`."""

    _folder: RunFolder

    def __init__(self, config: DictConfig) -> None:
        if (settings := guard_settings(config)) is not None:
            with open_dict(config):
                function = config.reward.custom_reward_function
                function.path, function.name = f"pkg://{reward_guard.__name__}", "guarded_reward"
                OmegaConf.update(function, "reward_kwargs.verl_ext_guard", settings, force_add=True)
        self._failures: dict[str, dict[str, Any]] = {}
        super().__init__(config)

    def _balance_batch(self, batch: KVBatchMeta, metrics: dict[str, Any], **kwargs: Any) -> KVBatchMeta:
        """The first that the trainer does with a scored batch."""
        data = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["rm_scores", "extra_fields"])
        errors = {
            key: fields["reward_extra_info"][ERROR_KEY]
            for key, fields in zip(batch.keys, list(data["extra_fields"]), strict=True)
            if ERROR_KEY in fields.get("reward_extra_info", {})
        }
        graded: dict[str, list[float]] = defaultdict(list)
        for key, scores in zip(batch.keys, data["rm_scores"].unbind(), strict=True):
            graded[_group(key)] += [] if key in errors else [float(scores.sum())]
        metrics["reward/failed_frac"] = len(errors) / len(batch)
        metrics["reward/no_signal_frac"] = fmean(len(set(scores)) < 2 for scores in graded.values())
        if errors:
            self._set_aside(dict(sorted(errors.items())), graded, batch.partition_id)
        return super()._balance_batch(batch, metrics, **kwargs)

    def _compute_metrics(self, batch: KVBatchMeta, *args: Any, **kwargs: Any) -> None:
        for key, tag in zip(batch.keys, batch.tags, strict=True):
            if key in self._failures:
                # verl leaves padding out of the rewards that it logs.
                tag["is_padding"] = True
        self._report(list(self._failures.values()), len(batch), "training")
        self._failures = {}
        super()._compute_metrics(batch, *args, **kwargs)

    def _val_metrics_update(
        self, sources: Any, uids: Any, results: dict[str, list], *args: Any, **kw: Any
    ) -> Any:
        """A response that could not be graded counts as wrong, as verl counts a failed rollout."""
        errors = results.pop(ERROR_KEY, [None] * len(uids))
        self._report([{"error": error} for error in errors if error], len(uids), "validation")
        accuracies = list(zip(errors, results.pop("acc", ()), strict=False))
        if any(acc is not None for error, acc in accuracies if not error):
            results["acc"] = [0.0 if error else acc for error, acc in accuracies]
        metrics = super()._val_metrics_update(sources, uids, results, *args, **kw)
        return metrics | {"val-aux/reward_failed_frac": sum(map(bool, errors)) / max(len(uids), 1)}

    def _set_aside(self, errors: dict[str, str], graded: dict[str, list[float]], partition: str) -> None:
        keys = list(errors)
        fields = ["responses", "response_mask", "raw_prompt", "reward_model", "extra_info"]
        data = tq.kv_batch_get(keys, partition, select_fields=fields)
        columns = (list(data[name].unbind() if name.startswith("resp") else data[name]) for name in fields)
        masks, scores = [], []
        for key, response, mask, prompt, reward, extra in zip(keys, *columns, strict=True):
            self._failures[key] = {
                "row": extra.get("origin") or f"index {extra.get('index')}",
                "error": errors[key],
                "prompt": list(prompt),
                "response": self.tokenizer.decode(response, skip_special_tokens=True),
                "ground_truth": reward.get("ground_truth"),
            }
            # Our estimators skip a masked row. verl's do not, so it also gets the mean of its group.
            # A group with no grade at all has equal rewards already, and verl needs some token unmasked.
            others = graded[_group(key)]
            masks.append(mask * (not others))
            scores.append(torch.zeros(len(mask)))
            scores[-1][-1] = fmean(others or [0])
        rows = self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
        if _is_most(len(self._failures), rows):
            self._report(list(self._failures.values()), rows, "training")
        changed = {
            name: torch.nested.as_nested_tensor(values, layout=torch.jagged)
            for name, values in (("response_mask", masks), ("rm_scores", scores))
        }
        tq.kv_batch_put(keys, partition, fields=tu.get_tensordict(changed))

    def _report(self, failures: list[dict[str, Any]], rows: int, phase: str) -> None:
        if not failures:
            return
        step, first = self.global_steps, failures[0]
        if phase == "training":
            file = self._folder.save_for_inspection(f"reward_step_{step}", failures)
        else:
            file = self._folder.validation_file(step)
        where = f" on {first['row']}" if "row" in first else ""
        text = (
            f"the reward failed on {len(failures)} of {rows} {phase} responses in step {step}, "
            f"first{where}: {first['error']}. All are in {file}"
        )
        if _is_most(len(failures), rows):
            raise UsageError(f"{text}. Repair the reward or the data.")
        self._folder.warn(text)


def _group(key: str) -> str:
    return key.partition("_")[0]


def _is_most(failed: int, rows: int) -> bool:
    return 2 * failed > rows
