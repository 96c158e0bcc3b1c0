"""Read runs for a comparison, and sort them into arms and seeds."""

import math
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal

from verl_ext.common.wording import count
from verl_ext.errors import UsageError
from verl_ext.runs.curves import GENERATED_TOKENS, Curve
from verl_ext.runs.folder import RunFolder, read_yaml
from verl_ext.runs.log import Log, Metrics
from verl_ext.runs.migrations import rename_modules
from verl_ext.runs.record import TABLE, is_table, read_table
from verl_ext.runs.samples import Validations
from verl_ext.runs.settings import ROLLBACKS, differing_keys, seed_of, settings_of_run
from verl_ext.studies.logs import other_logs_under, read_any_log

_SEED_IN_NAME = re.compile(r"(?:^|[-_. ])s(?:eed)?[-_= ]?(\d+)$", re.IGNORECASE)
_GENERIC_NAME = re.compile(r"(metrics\.jsonl|trainer_state\.json|checkpoint-\d+|tensorboard)$|events\.out\.")
_DEPTH = 4
# These compare two computations of one policy. Below the limit, they are only float32's rounding.
_DIVERGENCES = ("actor/gen_kl_error", "actor/policy_kl_error", "rollout_corr/k3_kl")
_ROUNDING = 1e-8


class Numbers(Mapping[str, float]):
    """A step's metrics, in a tenth of the memory that a dict of them takes."""

    __slots__ = ("_positions", "_values")

    def __init__(self, data: Mapping[str, object]) -> None:
        found = {name: v for name, v in data.items() if isinstance(v, int | float) and type(v) is not bool}
        found |= {name: math.nan for name, value in data.items() if value is None}
        found |= {name: 0.0 for name in _DIVERGENCES if abs(found.get(name, 1)) < _ROUNDING}
        self._positions, self._values = _positions_of(tuple(found)), array("d", found.values())

    def __getitem__(self, name: str) -> float:
        return self._values[self._positions[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


@lru_cache
def _positions_of(names: tuple[str, ...]) -> dict[str, int]:
    """Nearly all steps log the same names, so they share one such dict."""
    return {name: position for position, name in enumerate(names)}


@dataclass(eq=False)
class Run:
    path: Path
    metrics: Metrics = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """The flat config, which is empty if it is not known."""
    arm: str = ""
    seed: int | None = None
    notes: list[str] = field(default_factory=list)
    validations: Validations = field(default_factory=dict)
    """A recorded run's sample responses. Other runs have them in their folders."""

    @property
    def name(self) -> str:
        return f"{self.arm}, {self.path.name if self.seed is None else f'seed {self.seed}'}"

    @property
    def last_step(self) -> int:
        return max(self.metrics, default=0)

    def abandoned(self, cost: Literal["tokens", "seconds"]) -> Curve:
        """Return what the steps that were rolled back have cost, at the first step that came after them."""
        costs: Curve = {}
        for rollback in reversed(self.settings.get(ROLLBACKS, ())):
            step = min([rollback["to_step"] + 1, *costs])
            costs[step] = costs.get(step, 0) + rollback[cost]
        return costs


def load_runs(arguments: Sequence[str]) -> list[Run]:
    """Each argument is a run folder, a log, a table of runs or a folder of those. `ARM=` names its arm."""
    runs: dict[Path, Run] = {}
    read_once = cache(_read_table)
    for argument in arguments:
        is_path = Path(argument).exists() or _recorded_at(Path(argument), read_once)
        label, _, name = ("", "", argument) if is_path else argument.partition("=")
        found = _runs_at(Path(name or argument).expanduser(), read_once)
        if not found:
            raise UsageError(
                f"There is no run at {name or argument}. Give run folders, or logs of verl's or TRL's."
            )
        for run in found:
            if run.path.resolve() not in runs:
                run.arm = label or run.settings.get("verl_ext.study.arm", "")
                runs[run.path.resolve()] = run
                _count_abandoned_tokens(run)
    _name_arms(list(runs.values()))
    seen: dict[tuple[str, int | None], Run] = {}
    for run in runs.values():
        first = seen.setdefault((run.arm, run.seed), run)
        if run.seed is not None and first is not run:
            raise UsageError(
                f"{first.path} and {run.path} are both {run.name}, and a seed counts once. "
                "Leave one out, or name their arms, as in A=PATH B=PATH."
            )
    return list(runs.values())


def _count_abandoned_tokens(run: Run) -> None:
    for step, tokens in run.abandoned("tokens").items():
        data = run.metrics.get(step, {})
        if data.get(GENERATED_TOKENS) is not None:
            run.metrics[step] = {**data, GENERATED_TOKENS: data[GENERATED_TOKENS] + tokens}


def _runs_at(place: Path, read_once: Callable[[Path], list[Run]]) -> list[Run]:
    paths = list(_paths_under(place, _DEPTH))
    if not paths and place.is_dir():
        paths = list(other_logs_under(place, _DEPTH))
    runs = []
    for path in paths:
        runs += read_once(path) if is_table(path) else [_read(path)]
    return runs + _recorded_at(place, read_once)


def _recorded_at(place: Path, read_once: Callable[[Path], list[Run]]) -> list[Run]:
    """`DIR/ARM` and `DIR/ARM/seed_N` select runs from the table in DIR."""
    runs = (run for folder in place.parents[:2] for run in read_once(folder / TABLE))
    return [run for run in runs if place in (run.path, run.path.parent)]


def _paths_under(path: Path, depth: int) -> Iterator[Path]:
    if path.is_file() or (path / "metrics.jsonl").is_file() or _is_study_run_without_log(path):
        yield path
    elif path.is_dir() and depth:
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and (child.is_dir() or child.suffix == ".jsonl"):
                yield from _paths_under(child, depth - 1)


def _is_study_run_without_log(path: Path) -> bool:
    """Such a run failed before its first step. It must count, because its arm could win without it."""
    folder = RunFolder(path)
    if not folder.config_file.is_file() or folder.metrics_file.exists():
        return False
    return "verl_ext.study.arm" in settings_of_run(read_yaml(folder.config_file) or {})


def _read_table(file: Path) -> list[Run]:
    runs = []
    for found in read_table(file):
        run = Run(found.path, settings=found.settings, validations=found.validations)
        run.seed = seed_of(run.settings)
        _add_metrics(run, Log([(step, Numbers(data)) for step, data in found.metrics.items()]))
        runs.append(run)
    return runs


def _read(path: Path) -> Run:
    log_file = path / "metrics.jsonl" if (path / "metrics.jsonl").is_file() else path
    if log_file.name == "metrics.jsonl" and (log_file.parent / "config.yaml").is_file():
        path = log_file.parent
    log = Log([]) if _is_study_run_without_log(path) else read_any_log(log_file, Numbers)
    run = Run(path, settings=settings_of_run(_config_beside(path) or rename_modules(log.config or {})))
    _add_metrics(run, log)
    run.seed = seed_of(run.settings)
    named = _SEED_IN_NAME.search(_stem(path))
    if run.seed is None and named:
        run.seed = int(named[1])
    return run


def _config_beside(path: Path) -> dict[str, Any] | None:
    file = path / "config.yaml" if path.is_dir() else path.with_suffix(".yaml")
    if not file.is_file():
        return None
    config = read_yaml(file)
    if config is None:
        raise UsageError(f"{file} is not a config in YAML. Repair or remove it.")
    is_ours = path.is_dir() and "format_version" in config
    return RunFolder(path).read_config() if is_ours else rename_modules(config)


def _add_metrics(run: Run, log: Log) -> None:
    unusable = repeated = 0
    for step, data in sorted(log.records, key=lambda record: record[0]):
        earlier = run.metrics.get(step, {})
        unusable += not all(map(math.isfinite, data.values()))
        repeated += any(name in data for name in earlier)
        run.metrics[step] = Numbers({**earlier, **data}) if earlier else data
    if log.note:
        run.notes.append(log.note)
    if log.torn:
        run.notes.append("its last line is torn, and was ignored")
    if unusable:
        run.notes.append(f"it has values that are not finite, in {count(unusable, 'step')}")
    if repeated:
        run.notes.append(f"of {count(repeated, 'step')} logged twice, the later record counts")


def _stem(path: Path) -> str:
    path = _named(path)
    return path.name if path.is_dir() else path.stem


def _named(path: Path) -> Path:
    """Return the path, or its nearest parent, whose name the user chose rather than a tool."""
    path = path.resolve()
    return next(place for place in (path, *path.parents) if not _GENERIC_NAME.match(place.name))


def _name_arms(runs: list[Run]) -> None:
    """Make one arm of runs whose configs differ only in the seed. Without a config, go by the file's name."""
    groups: list[list[Run]] = []
    for run in (run for run in runs if not run.arm):
        if not run.settings:
            run.arm = _name_from_path(run.path)
        elif alike := [
            g for g in groups if not differing_keys([g[0].settings, run.settings], training_only=True)
        ]:
            alike[0].append(run)
        else:
            groups.append([run])
    experiments = [str(group[0].settings.get("trainer.experiment_name")) for group in groups]
    for group, experiment in zip(groups, experiments, strict=True):
        taken = {run.arm for run in runs}
        names = [_name_from_path(group[0].path), str(group[0].path)]
        if experiments.count(experiment) == 1:
            names.insert(0, _SEED_IN_NAME.sub("", experiment))
        name = next(name for name in names if name not in taken)
        for run in group:
            run.arm = name


def _name_from_path(path: Path) -> str:
    return _SEED_IN_NAME.sub("", _stem(path)) or _named(path).parent.name
