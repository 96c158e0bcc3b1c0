"""One run meets one fault after another, and must end where an unbroken run ends. The tests go in order."""

import os
import shutil
import signal
import subprocess

import pytest

from support.live import assert_same_training, started
from support.smoke import run_command
from verl_ext.runs.folder import RunFolder

STEPS = 16
# The tiny task has 56 prompts, and a step takes 8.
EPOCH = 7
OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]
# Moves the run to a disk with no room for another checkpoint, runs it there, and moves it back.
ON_A_FULL_DISK = """
run="$1" disk="$2"; shift 2
mount -t tmpfs -o "size=$(($(du -sk "$run" | cut -f1) + 500))k" none "$disk" || exit 99
cp -r "$run" "$disk/run" || exit 99
RUN_DIR="$disk/run" "$@"; code=$?
rm -r "$run" && cp -r "$disk/run" "$run" && exit $code
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "broken"


def start(tiny, folder, save_every):
    command = tiny.command("gmpo", f"trainer.save_freq={save_every}", steps=STEPS)
    return started(command, folder, tiny.environment(folder))


@pytest.fixture(scope="module")
def unbroken(tiny, folder):
    """Runs at the same time as the first of the others."""
    with start(tiny, folder.with_name("unbroken"), STEPS) as live:
        yield live


def test_a_driver_killed_while_it_writes_a_checkpoint_leaves_no_process(tiny, folder, unbroken):
    with start(tiny, folder, 1) as live:
        live.wait_until(lambda: live.step >= 1)
        live.children()
        live.wait_until(RunFolder(folder).checkpoint(3).exists, pause=0.001)
        live.process.kill()
        assert len(live.family) > 5
        assert live.left_behind() == []
    assert RunFolder(folder).whole_checkpoints()[-1] in (2, 3)


def test_a_killed_worker_stops_the_run_where_verl_would_wait_for_ever(tiny, folder):
    with start(tiny, folder, 1) as live:
        live.wait_until(lambda: live.step >= 4)
        live.worker("ray::AgentLoopWorker").kill()
        run = live.end(60)
        assert live.left_behind(1) == []
    assert run.code == 1
    assert "The worker AgentLoopWorkerTQ" in run.output
    assert f"goes on from step {run.steps[-1]}." in run.output


def test_ctrl_c_stops_in_30_seconds_and_says_how_to_go_on(tiny, folder):
    with start(tiny, folder, EPOCH) as live:
        live.wait_until(lambda: live.step > EPOCH)
        live.children()
        os.killpg(live.process.pid, signal.SIGINT)
        run = live.end(30)
        assert live.left_behind(1) == []
    assert run.code == 130
    assert f"The same command goes on from step {EPOCH}." in run.output
    assert "Traceback" not in run.output


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(tiny, folder, tmp_path):
    probe = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this user may not mount a small disk in a namespace of their own")
    checkpoint = RunFolder(folder).checkpoint(EPOCH)

    def contents():
        return {file: file.read_bytes() for file in checkpoint.rglob("*") if file.is_file()}

    before = contents()
    launcher = tiny.command("gmpo", "trainer.save_freq=1", steps=STEPS)
    command = [*OWN_MOUNTS, "bash", "-c", ON_A_FULL_DISK, "-", str(folder), str(tmp_path), *launcher]
    run = run_command(command, folder, tiny.environment(folder))
    assert run.code == 1, run.output
    assert "is full" in run.output
    assert "Traceback" not in run.output
    assert contents() == before != {}
    assert list(checkpoint.parent.glob("global_step_*")) == [checkpoint]


def test_from_the_end_of_an_epoch_it_goes_on_to_the_unbroken_result(tiny, folder, unbroken):
    run = tiny.launch("gmpo", folder, steps=STEPS).ok()
    assert f"Going on from step {EPOCH}." in run.output
    assert run.steps == list(range(STEPS + 1))
    assert_same_training(run, unbroken.end().ok())
