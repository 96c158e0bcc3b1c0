"""What a run under way has to warn of, each thing once."""

from collections.abc import Iterator, Mapping
from typing import Any

from verl_ext.runs.folder import Metrics, RunFolder
from verl_ext.runs.health import findings


class WarningFeed:
    def __init__(self, folder: RunFolder, settings: Mapping[str, Any], lines_read: int = 0) -> None:
        self._folder, self._settings, self._lines_read = folder, settings, lines_read
        self._kinds_found: set[str] = set()

    def from_workers(self) -> list[str]:
        new = self._folder.read_warnings()[self._lines_read :]
        self._lines_read += len(new)
        return list(dict.fromkeys(new))

    def from_metrics(self, metrics: Metrics, ended: bool) -> Iterator[str]:
        for finding in findings(metrics, self._settings, ended):
            if finding.kind not in self._kinds_found:
                self._kinds_found.add(finding.kind)
                yield str(finding)
