"""What the parts share: the default job's settings, peak memory, and tables."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any


@cache
def default_job() -> Any:
    from verl_ext.cpu.platform import fastest_dtype
    from verl_ext.integration.config.compose import compose_config
    from verl_ext.launch.model import local_model

    config = compose_config("gmpo", [], fastest_dtype())
    config.actor_rollout_ref.model.path = local_model(config)
    return config


@contextmanager
def small_model(**sizes: int) -> Iterator[str]:
    """The folder of a Llama of two layers with random weights."""
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(num_hidden_layers=2, max_position_embeddings=8192, tie_word_embeddings=True, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(default_job().actor_rollout_ref.model.path).save_pretrained(folder)
        yield folder


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory(pid: int | str = "self") -> float:
    """In GB, since the last reset."""
    return kilobytes(Path(f"/proc/{pid}/status"), "VmHWM") / 2**20


def kilobytes(file: Path, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g}–{max(values):.3g})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
