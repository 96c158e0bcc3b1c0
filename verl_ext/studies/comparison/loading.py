"""Read runs for a comparison, and sort them into arms and seeds."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_ext.common.wording import count
from verl_ext.errors import UsageError
from verl_ext.runs.folder import RunFolder, read_yaml
from verl_ext.runs.log import Log, Metrics
from verl_ext.runs.settings import differing_keys, seed_of, settings_of_run
from verl_ext.studies.comparison.numbers import Numbers
from verl_ext.studies.logs import other_logs_under, read_any_log

_SEED_IN_NAME = re.compile(r"(?:^|[-_. ])s(?:eed)?[-_= ]?(\d+)$", re.IGNORECASE)
_A_TOOLS_NAME = re.compile(r"(metrics\.jsonl|trainer_state\.json|checkpoint-\d+|tensorboard)$|events\.out\.")
_DEPTH = 4


@dataclass(eq=False)
class Run:
    path: Path
    metrics: Metrics = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    """Flat. Empty where the config is not known."""
    arm: str = ""
    seed: int | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.arm}, {self.path.name if self.seed is None else f'seed {self.seed}'}"

    @property
    def last_step(self) -> int:
        return max(self.metrics, default=0)


def load_runs(arguments: Sequence[str]) -> list[Run]:
    """Each argument is a run folder, a log, or a folder of those, with `ARM=` in front to name its arm."""
    runs: dict[Path, Run] = {}
    for argument in arguments:
        label, _, name = ("", "", argument) if Path(argument).exists() else argument.partition("=")
        paths = list(_runs_under(place := Path(name or argument).expanduser(), _DEPTH))
        paths = paths or list(other_logs_under(place, _DEPTH) if place.is_dir() else ())
        if not paths:
            raise UsageError(
                f"There is no run at {name or argument}. Give run folders, or logs of verl's or TRL's."
            )
        for run in map(_read, paths):
            run.arm = label or run.settings.get("verl_ext.study.arm", "")
            runs.setdefault(run.path.resolve(), run)
    _name_arms(list(runs.values()))
    seen: dict[tuple[str, int], Run] = {}
    for run in runs.values():
        if run.seed is not None and (twin := seen.setdefault((run.arm, run.seed), run)) is not run:
            raise UsageError(
                f"{twin.path} and {run.path} are both {run.name}, and a seed counts once. "
                "Leave one out, or name their arms, as in A=PATH B=PATH."
            )
    return list(runs.values())


def _runs_under(path: Path, depth: int) -> Iterator[Path]:
    if path.is_file() or (path / "metrics.jsonl").is_file():
        yield path
    elif path.is_dir() and depth:
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and (child.is_dir() or child.suffix == ".jsonl"):
                yield from _runs_under(child, depth - 1)


def _read(path: Path) -> Run:
    log = path / "metrics.jsonl" if (path / "metrics.jsonl").is_file() else path
    if log.name == "metrics.jsonl" and (log.parent / "config.yaml").is_file():
        path = log.parent
    run = Run(path)
    records, printed, run.notes = read_any_log(log, Numbers)
    _add_metrics(run, records)
    run.settings = settings_of_run(printed)
    config_file = path / "config.yaml" if path.is_dir() else path.with_suffix(".yaml")
    if config_file.is_file():
        if (config := read_yaml(config_file)) is None:
            raise UsageError(f"{config_file} is not a config in YAML. Repair or remove it.")
        ours = path.is_dir() and "format_version" in config
        run.settings = settings_of_run(RunFolder(path).read_config() or {} if ours else config)
    run.seed = seed_of(run.settings)
    if run.seed is None and (named := _SEED_IN_NAME.search(_stem(path))):
        run.seed = int(named[1])
    return run


def _add_metrics(run: Run, log: Log) -> None:
    unusable = repeated = 0
    for step, data in sorted(log.records, key=lambda record: record[0]):
        earlier = run.metrics.get(step, {})
        unusable += not all(map(math.isfinite, data.values()))
        repeated += any(name in data for name in earlier)
        run.metrics[step] = Numbers({**earlier, **data}) if earlier else data
    notes = {
        "its last line is torn, and was ignored": log.torn,
        f"it has values that are not finite, in {count(unusable, 'step')}": unusable,
        f"of {count(repeated, 'step')} logged twice, the later record counts": repeated,
    }
    run.notes += filter(notes.get, notes)


def _stem(path: Path) -> str:
    path = _named(path)
    return path.name if path.is_dir() else path.stem


def _named(path: Path) -> Path:
    """The nearest that has a name of the user's."""
    return next(
        place for place in (path.resolve(), *path.resolve().parents) if not _A_TOOLS_NAME.match(place.name)
    )


def _name_arms(runs: list[Run]) -> None:
    """Runs with a config are one arm if it is the same but for the seed. Others go by their files' names."""
    groups: list[list[Run]] = []
    for run in (run for run in runs if not run.arm):
        if not run.settings:
            run.arm = _name_from_path(run.path)
        elif alike := [g for g in groups if not differing_keys([g[0].settings, run.settings], True)]:
            alike[0].append(run)
        else:
            groups.append([run])
    experiments = [str(group[0].settings.get("trainer.experiment_name")) for group in groups]
    for group, experiment in zip(groups, experiments, strict=True):
        taken = {run.arm for run in runs}
        names = [_SEED_IN_NAME.sub("", experiment)] * (experiments.count(experiment) == 1)
        names += [_name_from_path(group[0].path), str(group[0].path)]
        name = next(name for name in names if name not in taken)
        for run in group:
            run.arm = name


def _name_from_path(path: Path) -> str:
    return _SEED_IN_NAME.sub("", _stem(path)) or _named(path).parent.name
