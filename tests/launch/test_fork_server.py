"""The script that Ray runs before each worker. Every launch in tests/e2e forks its workers."""

import inspect
import subprocess
import sys
from pathlib import Path

from ray._private import node, ray_constants
from ray._private.workers import setup_worker

from verl_ext.launch.processes.fork_server import forked_setup


def test_the_worker_command_is_given_rays_own_script_and_its_arguments(tmp_path):
    name = ray_constants.SETUP_WORKER_FILENAME
    with forked_setup(str(tmp_path), r"/usr/bin/env printf '%s\n'"):
        script = Path(node.__file__).parent / "workers" / ray_constants.SETUP_WORKER_FILENAME
        printed = subprocess.check_output([sys.executable, script, "--name=it's a b"], text=True)
    assert (script, printed.splitlines()) == (tmp_path / name, [setup_worker.__file__, "--name=it's a b"])
    assert name == ray_constants.SETUP_WORKER_FILENAME


def test_ray_still_reads_the_scripts_name_as_it_starts_a_node():
    assert "ray_constants.SETUP_WORKER_FILENAME" in inspect.getsource(node.Node.__init__)
