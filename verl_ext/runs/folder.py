"""The run folder: its config, its metrics, and which of its checkpoints are whole."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from verl_ext.common.files import replacing
from verl_ext.common.secrets import redact, with_redacted_error, without_secrets
from verl_ext.common.wording import printable
from verl_ext.errors import UsageError, refusing_os_errors
from verl_ext.runs.checkpoint import SEAL, find_damage
from verl_ext.runs.curves import ACCURACY, curve
from verl_ext.runs.log import Damaged, Metrics, log_line, read_log
from verl_ext.runs.rollouts import Rollouts

FORMAT_VERSION = 1
# verl logs this in the steps that saved a checkpoint, after the save has ended.
SAVED = "timing_s/save_checkpoint"
PROMPT_ORDER = "data.pt"
_UNRECORDED = "unrecorded_"


class RunFolder:
    def __init__(self, path: Path, checkpoints: Path | None = None) -> None:
        self.path = path
        self.checkpoints = checkpoints or path / "checkpoints"
        self.config_file = path / "config.yaml"
        self.metrics_file = path / "metrics.jsonl"
        self.log_file = path / "train.log"
        self.plot_file = path / "curves.png"
        self.warnings_file = path / "warnings.log"
        self.inspection = path / "inspect"
        self.rollouts = Rollouts(path / "rollouts")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, which may have been moved since."""
        config = cls(path).read_config()
        if config is None:
            raise UsageError(f"{path} is not a run folder: it has no config.yaml. Give the RUN_DIR of a run.")
        origin = config["verl_ext"]["run_dir"]
        checkpoints = Path(config["trainer"].get("default_local_dir", f"{origin}/checkpoints"))
        inside = checkpoints.is_relative_to(origin)
        return cls(path, path / checkpoints.relative_to(origin) if inside else checkpoints)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the folder and hold it. The system frees the lock however the process ends."""
        with ExitStack() as stack:
            with refusing_os_errors(f"write to {self.path}", "Set another RUN_DIR."):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    remedy = "Wait for it, or set another RUN_DIR."
                    raise UsageError(f"Another run is using {self.path}. {remedy}") from None
            yield

    def read_config(self) -> dict[str, Any] | None:
        if not self.config_file.is_file():
            return None
        match config := read_yaml(self.config_file):
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise UsageError(f"{self.config_file} has format version {version}. Upgrade verl_ext.")
            case {"format_version": int(), "trainer": dict(), "verl_ext": {"run_dir": str()}}:
                return config
        raise self.refusal(f"{self.config_file} is not the config of a verl_ext run, or is cut off.")

    def refusal(self, cause: str) -> UsageError:
        """With the way on that needs nothing of this folder but a checkpoint."""
        if not (steps := self.saved_steps()):
            return Damaged(cause, "Put it back as it was, or set another RUN_DIR.")
        apart = " and trainer.default_local_dir" * (self.path not in self.checkpoints.parents)
        return Damaged(
            cause,
            f"Put it back as it was, or go on in another RUN_DIR{apart} with "
            f"trainer.resume_mode=resume_path trainer.resume_from_path={self.checkpoint(steps[-1])}",
        )

    def write_config(self, config: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        content = {"format_version": FORMAT_VERSION, "versions": dict(versions), **without_secrets(config)}
        _replace(self.config_file, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))

    def read_metrics(self) -> Metrics:
        try:
            return dict(read_log(self.metrics_file).records) if self.metrics_file.exists() else {}
        except Damaged as error:
            raise self.refusal(error.fault) from None

    def begun_config(self) -> dict[str, Any] | None:
        """That of a run which has trained a step. Damage is for a start's or a study's check to report."""
        try:
            return self.read_config() if any(self.read_metrics()) else None
        except Damaged:
            return None

    def append_metrics(self, step: int, data: Mapping[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(log_line(step, data))
            file.flush()
            os.fsync(file.fileno())

    def validation_file(self, step: int) -> Path:
        return self.path / "validation" / f"{step}.jsonl"

    def warn(self, text: str) -> None:
        """From any of the run's processes. The launcher shows it."""
        with self.warnings_file.open("a", encoding="utf-8") as file:
            file.write(f"{printable(redact(text))}\n")

    def read_warnings(self) -> list[str]:
        file = self.warnings_file
        return file.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if file.exists() else []

    def save_for_inspection(self, name: str, rows: Iterable[Mapping[str, Any]]) -> Path:
        file = self.inspection / f"{name}.jsonl"
        _replace(file, "".join(json.dumps(with_redacted_error(row), default=str) + "\n" for row in rows))
        return file

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"global_step_{step}"

    def saved_steps(self) -> list[int]:
        """Whose checkpoints verl has written up to the prompt order, whatever the log says. Oldest first."""
        files = (file for name in (SEAL, PROMPT_ORDER) for file in self.checkpoints.glob(f"*/{name}"))
        numbers = (file.parent.name.removeprefix("global_step_") for file in files)
        return sorted(set(map(int, filter(str.isdecimal, numbers))))

    def whole_checkpoints(self) -> list[int]:
        """The steps to which the run can return, oldest first."""
        saved = (step for step, data in self.read_metrics().items() if SAVED in data)
        return [step for step in saved if self.checkpoint(step).is_dir()]

    def last_checkpoint(self) -> int:
        """The step from which the run goes on, and 0 without one."""
        return max(self.whole_checkpoints(), default=0)

    def best_checkpoint(self) -> int | None:
        """The step whose validation was best, and of equals the latest."""
        scores = curve(self.read_metrics(), ACCURACY)
        validated = [step for step in self.whole_checkpoints() if step in scores]
        return max(reversed(validated), key=scores.__getitem__, default=None)

    def chosen_checkpoint(self, choice: int | str | None) -> int:
        """The step of a number, `best` or `last`, once its files have been checked."""
        if not (steps := self.whole_checkpoints()):
            raise UsageError(
                f"{self.path} has no whole checkpoint. Train on until one is saved: see trainer.save_freq."
            )
        known = {str(step): step for step in steps} | {"best": self.best_checkpoint(), "last": steps[-1]}
        step = known.get("last" if choice is None else str(choice))
        if step is None:
            which = "that was validated" if choice == "best" else f"of step {choice}"
            choices = ", ".join(name for name, number in known.items() if number)
            raise UsageError(f"{self.path} has no checkpoint {which}. Choose from: {choices}.")
        if damage := find_damage(self.checkpoint(step), ["actor"]):
            raise UsageError(f"{damage} Put it back, or choose another --step.")
        return step

    def flush_checkpoint(self, step: int) -> None:
        """To the disk, before its record calls it whole: some file systems report being full only now."""
        for file in filter(Path.is_file, self.checkpoint(step).rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())

    def drop_unfinished_checkpoint(self) -> Path | None:
        """That of the step which was under way. One that may be whole is set aside: returns where."""
        if ((begun := self.checkpoint(max(self.read_metrics(), default=0) + 1)) / SEAL).exists():
            return None
        aside = begun.with_name(f"{_UNRECORDED}{begun.name}")
        if (begun / PROMPT_ORDER).exists() and not aside.exists():
            return begun.rename(aside)
        shutil.rmtree(begun, ignore_errors=True)
        return None

    def rewind(self) -> int:
        """Return the last whole checkpoint's step, and drop the records after it: those are trained again."""
        step = self.last_checkpoint()
        kept = (log_line(n, data) for n, data in self.read_metrics().items() if step and n <= step)
        _replace(self.metrics_file, "".join(kept))
        self.rollouts.drop_after(step)
        return step

    def prune_checkpoints(self, keep: int) -> None:
        """Keep the last ones and the best."""
        for step in sorted(set(self.whole_checkpoints()[:-keep]) - {self.best_checkpoint()}):
            # Renamed first, so that a kill cannot leave half of it under a name that counts as whole.
            self.checkpoint(step).rename(self.checkpoints / f".pruned_{step}")
        for pruned in self.checkpoints.glob(".pruned_*"):
            shutil.rmtree(pruned)
        for aside in self.checkpoints.glob(f"{_UNRECORDED}*[0-9]"):
            if int(aside.name.rpartition("_")[2]) <= self.last_checkpoint():
                shutil.rmtree(aside)


def read_yaml(file: Path) -> dict[str, Any] | None:
    """None unless it holds a mapping. PyYAML's C parser reads a config's 1,000 lines ten times as fast."""
    try:
        content = yaml.load(file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        return None
    return content if isinstance(content, dict) else None


def _replace(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
