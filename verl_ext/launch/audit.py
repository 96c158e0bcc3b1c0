"""`verl-ext audit`: the audit's table on a terminal that verl's imports leave clean."""

from collections.abc import Sequence

from omegaconf import OmegaConf

from verl_ext.errors import UsageError
from verl_ext.launch.terminal import captured_chatter


def audit(names: Sequence[str], module: str | None, settings: Sequence[str]) -> bool:
    """Returns whether every loss passed."""
    for setting in settings:
        if "=" not in setting:
            raise UsageError(f"--set {setting} has no value. Write it as NAME=VALUE.")
    values = {str(name): value for name, value in OmegaConf.from_dotlist(list(settings)).items()}
    with captured_chatter() as chatter:
        from verl_ext.integration import auditing

        reports = [auditing.audit(name, module, values) for name in names]
        chatter.console.print(auditing.format_reports(reports))
    return all(reports)
