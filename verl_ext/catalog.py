"""The config groups that ship with the package."""

from pathlib import Path

import yaml

from verl_ext.overrides import flatten, literal

CONFIG_DIR = Path(__file__).parent / "configs"


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONFIG_DIR / group).glob("*.yaml"))


def default_cpu_model() -> str:
    settings = yaml.safe_load((CONFIG_DIR / "hardware" / "cpu.yaml").read_bytes())
    return settings["actor_rollout_ref"]["model"]["path"]


def describe_algorithms() -> str:
    """Each algorithm's opening comment and settings, straight from its file."""
    blocks = []
    for name in choices("algorithm"):
        text = (CONFIG_DIR / "algorithm" / f"{name}.yaml").read_text(encoding="utf-8")
        summary = text.splitlines()[1].removeprefix("# ")
        settings = [
            f"    {key}={value if isinstance(value, str) else literal(value)}"
            for key, value in flatten(yaml.safe_load(text)).items()
        ]
        blocks.append("\n".join([f"{name}: {summary}", *settings]))
    return "\n\n".join(blocks)
