"""Read and check the settings of `algorithm.prompt_selection`, and the prior that they name."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import comb, isfinite
from pathlib import Path
from statistics import fmean

from omegaconf import DictConfig

from verl_ext.algorithms.prompt_selection import Evidence
from verl_ext.common.overrides import ROLLOUT
from verl_ext.errors import UsageError, unknown_name
from verl_ext.evaluation.folder import EvaluationFolder
from verl_ext.integration.config.facts import filtered_by, run_folder
from verl_ext.runs.problems import ProblemRecord

KEY = "algorithm.prompt_selection"
# Of all weighted estimates, the least noisy draws by a gradient's expected size, which goes as √chance.
_POWERS = {"skip": 1.0, "unbiased": 0.5}
_DEFAULT_FLOOR = 0.05
_LEARN_FROM_EQUAL_REWARDS = ("gae", "reinforce_plus_plus")


@dataclass(frozen=True)
class SelectionSettings:
    mode: str
    floor: float
    prior: Path | None

    @property
    def power(self) -> float:
        return _POWERS[self.mode]


def selection_settings(config: DictConfig) -> SelectionSettings | None:
    """Return None if prompts are drawn uniformly."""
    mode, floor, prior = (config.algorithm.get(f"prompt_selection{end}") for end in ("", "_floor", "_prior"))
    if not mode or mode == "off":
        return None
    if mode not in list(_POWERS):
        raise unknown_name(KEY, str(mode), [*_POWERS, "off"])
    floor = _DEFAULT_FLOOR if floor is None else floor
    if type(floor) not in (int, float) or not 0 < floor <= 1:
        raise UsageError(f"{KEY}_floor={floor} must be above 0 and at most 1, so that every prompt is drawn.")
    return SelectionSettings(mode, floor, Path(str(prior)).expanduser() if prior else None)


def selection_conflicts(config: DictConfig) -> Iterator[str]:
    settings = selection_settings(config)
    if settings is None:
        return
    samples, estimator = config.actor_rollout_ref.rollout.n, config.algorithm.adv_estimator
    if "run_dir" not in config.get("verl_ext", {}):
        yield f"{KEY} needs a run folder. Add +verl_ext.run_dir=DIR."
    if samples < 2:
        yield f"{KEY} looks for prompts whose samples differ in reward. Set {ROLLOUT}.n to 2 or more."
    if estimator in _LEARN_FROM_EQUAL_REWARDS:
        yield f"{estimator} learns from equal rewards too, which {KEY} avoids. Use an estimator such as grpo."
    if (config.get("distillation") or {}).get("enabled"):
        yield f"Distillation learns from equal rewards too, which {KEY} avoids. Turn one of them off."
    # A checkpoint holds what the prior has taught, so a run that resumes may have lost it.
    if settings.prior and not config.trainer.resume_from_path and not run_folder(config).saved_steps():
        read_prior(settings.prior, samples)


def signal_keys(config: DictConfig) -> list[str]:
    """Return the reward's components of which one must differ in a group. Without any, it is the reward."""
    if metric := filtered_by(config):
        return [] if metric == "reward" else [metric]
    return list(config.algorithm.gdpo_reward_keys) if config.algorithm.adv_estimator == "gdpo" else []


def read_prior(path: Path, samples: int) -> dict[str, Evidence]:
    """Return what a run or an evaluation says of each problem, for groups of that many samples."""
    evaluation = EvaluationFolder(path)
    prior = _from_evaluation(evaluation, samples) if evaluation.plan_file.is_file() else _from_run(path)
    if not prior:
        raise UsageError(
            f"{KEY}_prior={path} holds no problem that was attempted twice or more. Give a run folder, or an "
            f"evaluation with --samples {samples}, at a path that all nodes share."
        )
    return prior


def _from_run(path: Path) -> dict[str, Evidence]:
    """All steps count alike, because the new run may start from that run's first policy or from its last."""
    prior: dict[str, Evidence] = {}
    for _, outcome in ProblemRecord(path).read():
        if outcome.attempts > 1:
            groups, signal, reward = prior.get(outcome.problem, (0, 0, 0))
            signal += (outcome.signal - signal) / (groups + 1)
            reward += (outcome.reward - reward) / (groups + 1)
            prior[outcome.problem] = Evidence(groups + 1, signal, reward)
    return prior


def _from_evaluation(folder: EvaluationFolder, samples: int) -> dict[str, Evidence]:
    scores: dict[str, list[float]] = defaultdict(list)
    for row in folder.finished_problems().values():
        scores[row[0]["problem"]] += [x["score"] for x in row if "error" not in x and isfinite(x["score"])]
    return {problem: _evidence(found, samples) for problem, found in scores.items() if len(found) > 1}


def _evidence(scores: Sequence[float], samples: int) -> Evidence:
    """The chance of signal is the share of the groups among these scores whose scores are not all equal."""
    size = min(samples, len(scores))
    signal = 1 - sum(comb(equal, size) for equal in Counter(scores).values()) / comb(len(scores), size)
    # A few equal scores say little of a larger group, but a few that differ say it all.
    return Evidence(max(signal, (len(scores) - 1) / (samples - 1)), signal, fmean(scores))
