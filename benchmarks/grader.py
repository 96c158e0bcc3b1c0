"""How often the numeric grader agrees with the verdicts that were published with GSM8K."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from measuring import print_table
from verl_ext.rewards.graders.numeric import numeric_reward


def run(options: Namespace) -> tuple[dict[str, float], Any]:
    file = Path(options.gsm8k, "example_model_solutions.jsonl")
    if not file.is_file():
        sys.exit(f"There is no {file}. Give --gsm8k the data folder of openai/grade-school-math.")
    agreements = [
        numeric_reward(solution["solution"], problem["ground_truth"])["acc"] == solution["is_correct"]
        for problem in map(json.loads, file.read_text(encoding="utf-8").splitlines())
        for solution in problem.values()
        if isinstance(solution, dict)
    ]
    result = {"solutions": len(agreements), "agree": sum(agreements)}
    print_table("The numeric grader against is_correct", list(result), [list(result.values())])
    return {}, result
