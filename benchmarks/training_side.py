"""The old-policy pass and the updates of one step: stock verl at its best against ours."""

import multiprocessing
from argparse import Namespace
from dataclasses import asdict, replace
from statistics import median
from typing import Any

from contender import Setup, serve
from measuring import print_table, spread
from verl_ext.configs.settings import Savings
from workloads import NAMES, Group, recorded

SAVINGS = frozenset(asdict(Savings()))
# A shared prompt builds on the response's logits, so those cannot go alone.
LEFT_OUT = (
    ("old_policy_pass",),
    ("zero_advantage_rows",),
    ("shared_prompt",),
    ("shared_prompt", "response_logits"),
)
UPDATES = 2
# verl's settings are tuned on about this many tokens of each workload.
TUNING_TOKENS = 2000


class Process:
    def __init__(self, fused: bool, model: str | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, fused, model), daemon=True).start()

    def step(
        self, groups: list[Group], setup: Setup, updates: int = UPDATES, trim: bool = False
    ) -> dict[str, float]:
        self._pipe.send((groups, setup, updates, trim))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)


def run(options: Namespace) -> tuple[dict[str, float], Any]:
    workloads = {name: recorded(name, options.gsm8k) for name in NAMES}
    ours, stock = Process(fused=False), {fused: Process(fused) for fused in (False, True)}
    for process, setup in ((ours, Setup(SAVINGS)), (stock[False], Setup()), (stock[True], Setup(fused=True))):
        # The first step allocates the optimizer's state.
        process.step(workloads["default"][:1], setup, 1)
    results = {name: _measure(groups, ours, stock, options.repeats) for name, groups in workloads.items()}
    for process in (ours, *stock.values()):
        process.close()
    speed_ups = {
        name: _seconds(result["stock"]) / _seconds(result["ours"]) for name, result in results.items()
    }
    _print(results, speed_ups)
    return speed_ups, results


def _measure(groups: list[Group], ours: Process, stock: dict[bool, Process], repeats: int) -> dict[str, Any]:
    best = _best_stock_setup(groups, stock)
    result: dict[str, Any] = {"stock": [], "ours": [], "stock_settings": asdict(best)}
    for repeat in range(repeats):
        result["stock"].append(stock[best.fused].step(groups, best, trim=repeat == 0))
        result["ours"].append(ours.step(groups, Setup(SAVINGS), trim=repeat == 0))
    result["without"] = {
        " and ".join(names): ours.step(groups, Setup(SAVINGS - set(names))) for names in LEFT_OUT
    }
    return result


def _best_stock_setup(groups: list[Group], stock: dict[bool, Process]) -> Setup:
    sample, tokens = [], 0
    for group in groups:
        rows = max(1, (TUNING_TOKENS - tokens) // (len(group.prompt) + len(group.completions[0].tokens)))
        sample.append(Group(group.prompt, group.completions[:rows], group.rewards[:rows]))
        tokens += sum(len(group.prompt) + len(completion.tokens) for completion in group.completions[:rows])
        if rows < len(group.completions):
            break
    seconds: dict[Setup, float] = {}

    def fastest(*setups: Setup) -> Setup:
        seconds.update({setup: stock[setup.fused].step(sample, setup, 1)["seconds"] for setup in setups})
        return min(seconds, key=seconds.__getitem__)

    best = fastest(*(Setup(None, fused, packed) for fused in (False, True) for packed in (False, True)))
    return fastest(replace(best, token_budget=2048))


def _seconds(runs: list[dict[str, float]]) -> float:
    return median(run["seconds"] for run in runs)


def _print(results: dict[str, Any], speed_ups: dict[str, float]) -> None:
    def both(result: dict[str, Any], key: str, form: str) -> str:
        return " → ".join(format(result[side][0][key], form) for side in ("stock", "ours"))

    rows = [
        [
            name,
            *(spread([run["seconds"] for run in result[side]]) for side in ("stock", "ours")),
            f"{speed_ups[name]:.2f}",
            both(result, "tokens", ","),
            both(result, "memory", ".1f"),
            "fused {fused}, packed {packed}, {token_budget} tokens".format(**result["stock_settings"]),
        ]
        for name, result in results.items()
    ]
    header = ["workload", "stock verl, s", "ours, s", "speed-up", "tokens", "peak GB", "verl's best settings"]
    print_table("Training side: median (range)", header, rows)
    shares = [
        [
            saving,
            *(
                f"{result['without'][saving]['seconds'] / _seconds(result['ours']):.2f}"
                for result in results.values()
            ),
        ]
        for saving in map(" and ".join, LEFT_OUT)
    ]
    print_table(
        "Our time with savings off, as a multiple of our time with all on", ["saving", *results], shares
    )
