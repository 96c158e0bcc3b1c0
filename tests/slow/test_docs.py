"""The tutorial's commands and CONTRIBUTING.md's files, as a reader would type them."""

import os
import re
import shutil
import subprocess
import sys

from support.smoke import REPO
from verl_ext.launch.variables import VARIABLES

DIVIDER = "== the next block =="


def pattern_of(expected):
    literal = (re.sub(r"\d+\\\.\d+", r"[\\d.]+", re.escape(part.strip())) for part in expected.split("…"))
    return re.compile(".*".join(literal), re.DOTALL)


def test_each_command_of_the_tutorial_gives_the_result_that_it_shows(tmp_path):
    page = (REPO / "docs" / "tutorial.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```bash\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == page.count("```bash") > 5
    (tmp_path / "examples").symlink_to(REPO / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    environment = {
        name: value for name, value in os.environ.items() if name not in (*VARIABLES, "OMP_NUM_THREADS")
    }
    script = f"echo '{DIVIDER}'\n".join(commands for commands, _ in blocks)
    shell = subprocess.run(
        ["bash", "-ec", f"exec 2>&1\n{script}"],
        cwd=tmp_path,
        env=environment | {"DEVICE": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(shell.stdout)
    shutil.rmtree(tmp_path / "runs", ignore_errors=True)
    assert shell.returncode == 0
    for output, (_, expected) in zip(shell.stdout.split(DIVIDER), blocks, strict=True):
        assert pattern_of(expected).search(output), expected


def test_an_objective_an_estimator_and_a_grader_each_take_a_source_file_and_a_test_file(tmp_path):
    page = (REPO / "CONTRIBUTING.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"`([\w/]+\.py)`:\n\n```python\n(.*?)```", page, re.DOTALL))
    assert len(files) == 6
    for folder in ("verl_ext", "tests"):
        shutil.copytree(REPO / folder, tmp_path / folder)
    shutil.copy(REPO / "pyproject.toml", tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    tests = [name for name in files if name.startswith("tests/")]
    tests += ["tests/integration/test_auditing.py::test_ours_pass[squared]"]
    for tool in (["ruff", "check", *files], ["ruff", "format", "--check", *files], ["pytest", *tests]):
        subprocess.run([sys.executable, "-m", *tool], cwd=tmp_path, check=True)
