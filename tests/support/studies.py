"""Study files and made-up runs."""

import json

import yaml

from support.smoke import ACTOR, REPO
from verl_ext.runs.folder import RunFolder

ACCURACY = "val-core/gsm8k/acc/mean@1"
REWARD = "critic/score/mean"
LOSS = f"{ACTOR}.policy_loss.loss_mode"
OFF_POLICY = (f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.optim.lr=4e-3")
# Each study file of recipe/, and where its CPU runs are recorded.
RECORDS = {
    "cispo/cispo_sync": REPO / "recipe/cispo/results/sync",
    "cispo/cispo_async": REPO / "recipe/cispo/results/async",
    **{f"{name}/study": REPO / "recipe" / name / "results" for name in ("gmpo", "dual_clip", "reinforce")},
    **{f"off_policy/{name}": REPO / "recipe/off_policy/results" / name for name in ("mild", "harsh")},
}


def tiny_study(tiny, folder, seeds=2, arms=None):
    overrides = [*tiny.overrides(steps=3), "verl_ext.dtype=float32", *OFF_POLICY]
    overrides += [
        f"{ACTOR}.{key}" for key in ("use_kl_loss=false", "kl_loss_coef=0", "loss_agg_mode=token-mean")
    ]
    study = {
        "primary": "average_reward",
        "seeds": seeds,
        "base": {"algorithm": "grpo", "overrides": overrides},
        "arms": arms or {"grpo": None, "cispo [é]": {"algorithm": "cispo"}},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return folder / "tiny.yaml"


def stock_log(path, records):
    """As verl's file logger writes one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "".join(json.dumps({"step": step, "data": data}) + "\n" for step, data in records.items())
    )
    return str(path)


def made_up_run(path, name, seed, accuracies, steps=None, response="7", **data):
    """A run folder that validates at every step. `data` goes into its config's section of that name."""
    folder = RunFolder(path)
    (path / "validation").mkdir(parents=True)
    config = {
        "seed": seed,
        "data": {"seed": seed, **data},
        "actor_rollout_ref": {"actor": {"policy_loss": {"loss_mode": name}}},
        "trainer": {"experiment_name": name, "total_training_steps": steps or len(accuracies) - 1},
        "verl_ext": {"run_dir": str(path)},
    }
    folder.write_config(config, {})
    for step, accuracy in enumerate(accuracies):
        folder.append_metrics(step, {ACCURACY: accuracy} | ({REWARD: accuracies[step - 1]} if step else {}))
        sample = {"input": "user\nHow many?\nassistant\n", "output": response, "score": accuracy}
        folder.validation_file(step).write_text(json.dumps(sample) + "\n")
    return str(path)
