"""What a run under way has to report: its new steps, and each warning once."""

import math
import re
from collections.abc import Mapping
from typing import Any

from verl_ext.runs.folder import RunFolder
from verl_ext.runs.health import findings
from verl_ext.runs.log import Metrics, read_log
from verl_ext.runs.resume import last_step


class Follower:
    def __init__(self, folder: RunFolder, settings: Mapping[str, Any], warnings_shown: int = 0) -> None:
        self._folder, self._settings, self._warnings_shown = folder, settings, warnings_shown
        self.metrics: Metrics = {}
        self._file_id = self._end = 0
        self._ends_shown: dict[tuple[str, int], int | None] = {}
        self._news = False
        self.step = folder.last_checkpoint() or _step_branched_from(settings)
        # Records after the checkpoint are an earlier start's, until the trainer replaces the file.
        self._read()

    @property
    def last_step(self) -> int | None:
        last = last_step(self._settings, self.metrics)
        return int(last) if math.isfinite(last) else None

    def new_steps(self) -> Metrics:
        new = {step: data for step, data in self._read().items() if step > self.step}
        self.step, self._news = max(new, default=self.step), self._news or bool(new)
        return new

    def new_warnings(self) -> list[str]:
        """The workers', and what the steps up to the last call of `new_steps` show."""
        lines = self._folder.read_warnings()[self._warnings_shown :]
        self._warnings_shown += len(lines)
        for finding in findings(self.metrics, self._settings) if self._news else ():
            key = (finding.kind, finding.step)
            if key not in self._ends_shown:
                lines.append(str(finding))
            elif finding.end and not self._ends_shown[key]:
                lines.append(f"{finding.kind}, from step {finding.step}, ended at step {finding.end}.")
            self._ends_shown[key] = finding.end
        self._news = False
        return list(dict.fromkeys(lines))

    def _read(self) -> Metrics:
        file = self._folder.metrics_file
        if not file.exists():
            return {}
        if (file_id := file.stat().st_ino) != self._file_id:
            self._file_id, self._end, self.metrics = file_id, 0, {}
        records, _, self._end = read_log(file, self._end)
        self.metrics.update(records)
        return dict(records)


def _step_branched_from(settings: Mapping[str, Any]) -> int:
    """The step of another run's checkpoint that this run starts from, or else 0."""
    named = re.search(r"global_step_(\d+)/*$", str(settings.get("trainer.resume_from_path")))
    return int(named[1]) if named and settings.get("trainer.resume_mode") == "resume_path" else 0
