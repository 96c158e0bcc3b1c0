"""Try any registered policy loss against the window rule and the edge cases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY

from verl_ext.common.user_code import load_module
from verl_ext.errors import UsageError, unknown_name
from verl_ext.integration.auditing.checks import CHECKS
from verl_ext.integration.auditing.trial import Trial, trials

__all__ = ["AuditReport", "audit"]


@dataclass(frozen=True)
class AuditReport:
    name: str
    failures: dict[str, str]
    """By check: what went wrong, and the smallest input found that shows it."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return format_reports([self])


def audit(name: str, module: str | None = None, settings: Mapping[str, Any] | None = None) -> AuditReport:
    """Audit the loss registered as `name`. The report is true if it passed, and prints as the table.

    Args:
        name: a `loss_mode`.
        module: a .py file or module to load first, which registers the loss.
        settings: values for the actor's config or for its `policy_loss`, as in {"clip_ratio_low": 0.3}.
    """
    if module is not None:
        load_module(module)
    if name not in POLICY_LOSS_REGISTRY:
        raise unknown_name("loss", name, POLICY_LOSS_REGISTRY)
    inputs = trials(name, settings or {})
    _check_it_runs(inputs[0])
    failures = {}
    for title, check in CHECKS.items():
        for trial in inputs:
            try:
                problem = check(trial)
            except Exception as error:
                problem = f"raised {type(error).__name__}: {error}"
            if problem:
                failures[title] = f"{problem}\n{trial.describe()}"
                break
    return AuditReport(name, failures)


def format_reports(reports: list[AuditReport]) -> str:
    width = max(len(name) for name in ("loss", *(report.name for report in reports)))
    lines = ["  ".join(["loss".ljust(width), *CHECKS])]
    for report in reports:
        cells = (("FAIL" if title in report.failures else "ok").ljust(len(title)) for title in CHECKS)
        lines.append("  ".join([report.name.ljust(width), *cells]).rstrip())
    for report in reports:
        for title, text in report.failures.items():
            lines += ["", f"{report.name}, {title}: " + text.replace("\n", "\n    ")]
    return "\n".join(lines)


def _check_it_runs(trial: Trial) -> None:
    try:
        trial.evaluate()
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{trial.name} fails on ordinary input: {type(error).__name__}: {error}\n"
            "If it needs a setting, give it with --set NAME=VALUE."
        ) from error
