"""How often the numeric grader agrees with the verdicts that were published with GSM8K."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from measuring import print_table
from verl_ext.rewards.graders.numeric import numeric_reward


def published_solutions(folder: str) -> list[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each problem, with the solutions of four models."""
    file = Path(folder, "example_model_solutions.jsonl")
    if not file.is_file():
        sys.exit(f"There is no {file}. Give --gsm8k the data folder of openai/grade-school-math.")
    problems = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    return [(problem, [part for part in problem.values() if isinstance(part, dict)]) for problem in problems]


def run(options: Namespace) -> tuple[dict[str, float], Any]:
    agreements = [
        numeric_reward(solution["solution"], problem["ground_truth"])["acc"] == solution["is_correct"]
        for problem, solutions in published_solutions(options.gsm8k)
        for solution in solutions
    ]
    result = {"solutions": len(agreements), "agree": sum(agreements)}
    print_table("The numeric grader against is_correct", list(result), [list(result.values())])
    return {}, result
