"""The keys under `verl_ext`. docs/settings.md is made from these classes."""

from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, TypeAdapter, ValidationError

from verl_ext.errors import UsageError

Count = Annotated[int, Field(strict=True, ge=1)]


@dataclass(frozen=True)
class Savings:
    old_policy_pass: bool = True
    """Score no row whose old policy is the current one, or is never read."""
    zero_advantage_rows: bool = True
    """Train on no row whose advantage is 0."""
    shared_prompt: bool = True
    """Pass a group's prompt through the model once."""
    response_logits: bool = True
    """Make logits for responses alone, and a chunk at a time."""


NO_SAVINGS = Savings(False, False, False, False)


@dataclass(frozen=True)
class RewardLimits:
    timeout_seconds: Annotated[float, Field(strict=True, gt=0, lt=1e6)] = 60
    """For one call. After 8 time-outs in a row, 7 calls in 8 get a tenth of it until one answers."""
    processes: Count = 4
    """The most for each of verl's `reward.num_workers`. They start as they are needed."""
    calls_at_once: Count = 64
    """The most calls of an `async` reward, for each of verl's `reward.num_workers`."""
    retries: Annotated[int, Field(strict=True, ge=0, le=100)] = 8
    """The most for a call that fails. The pause before each doubles from 0.1 s, up to 30 s."""
    trial_rows: Annotated[int, Field(strict=True, ge=0)] = 3
    """The reward is tried on this many rows before Ray starts."""


@dataclass(frozen=True)
class Recording:
    every: Annotated[int, Field(strict=True, ge=0)] = 5
    """Keep rollouts of the first step, the last, and each that this divides. 0 keeps none."""
    groups: Count = 4
    """The most groups that are kept of a step."""
    max_tokens: Count = 100_000
    """A step keeps as many of them as have this many tokens, and always one."""
    max_megabytes: Annotated[float, Field(strict=True, gt=0)] = 50
    """Past this size in all, steps are dropped where they lie closest together."""


@dataclass(frozen=True)
class Settings:
    """A key whose default is None exists only where a config group or a study sets it."""

    run_dir: str = "runs/${trainer.experiment_name}"
    """The run folder. `RUN_DIR` sets it."""
    max_batches_per_step: int | None = 50
    """With group filtering, a step that has drawn this many batches without filling one stops the run."""
    max_skipped_updates: Count = 3
    """This many updates in a row whose loss or gradient is not finite stop the run."""
    tool_timeout_seconds: Annotated[float, Field(strict=True, gt=0, lt=1e6)] = 300
    """A tool's call that takes longer fails, and the model is told so."""
    check_memory: bool = True
    """Refuse a local run whose model cannot fit."""
    poll_seconds: float | None = 0.1
    """How often the trainer looks whether the rollout has ended. null is verl's 2 s."""
    dtype: Literal["auto", "bfloat16", "float32"] | None = None
    """The precision on a CPU. `auto` is `bfloat16` with AVX-512 BF16 or AMX, and else `float32`."""
    fork_workers: bool | None = None
    """Start a local run's workers as copies of one process that has imported verl."""
    max_lag: Count | None = None
    """How many versions of the policy a trajectory may be behind. `MAX_LAG` sets it."""
    overlong_buffer: int | None = None
    """The last tokens of the response budget, over which DAPO's length penalty sets in."""
    study: dict[str, object] | None = None
    """A study's mark on its runs: the arm, its place, and the primary metric."""
    use_savings: bool | None = None
    """`true` gives your own verl script the savings. The launchers have them unless it is `false`."""
    log_every_row: bool = True
    """Pass untrained rows forward too, so that the metrics are those of a run without the savings."""
    reward: RewardLimits = RewardLimits()
    rollouts: Recording = Recording()
    savings: Savings = Savings()


_READER = TypeAdapter(Settings)


def default_section() -> dict[str, object]:
    return {name: value for name, value in asdict(Settings()).items() if value is not None}


def read_settings(config: DictConfig) -> Settings:
    """A key that is missing has its default, so a command from before that key goes on working."""
    section = OmegaConf.to_container(config.verl_ext, resolve=True) if "verl_ext" in config else {}
    try:
        return _READER.validate_python(section)
    except ValidationError as error:
        first = error.errors()[0]
        key, limit = ".".join(map(str, first["loc"])), first["msg"].replace("Input should", "must")
        raise UsageError(f"verl_ext.{key}={first['input']} {limit}.") from None
