"""Training in two processes on loopback, each with two devices."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from specjax_train.store import Store
from tests.training.test_runs import SHORT, assert_same_but_for_rounding, column, command, straight  # noqa: F401

KILLED_IN_STEP_10 = """
import os, signal, sys
from specjax.cli import main
from specjax_train.loop import Loop

step, pid = Loop._step, os.getpid()
Loop._step = lambda self, at, *rest: os.kill(pid, signal.SIGKILL) if at == 10 else step(self, at, *rest)
main(sys.argv[1:])
"""


def start_hosts(programs, arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = [f"--set=coordinator=127.0.0.1:{free.getsockname()[1]}", "--set=num_processes=2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    return [
        subprocess.Popen(
            [sys.executable, *program, *arguments, *joining, f"--set=process_id={at}"], env=environment
        )
        for at, program in enumerate(programs)
    ]


@pytest.mark.thorough
def test_two_hosts_train_as_one_process_does_and_resume_after_one_is_killed(command, straight, tmp_path):  # noqa: F811
    settings = SHORT | {"micro_batch": 1, "responses_file": "null", "writing_batch": 2}
    arguments, usual, hosts = command("hspec", tmp_path, **settings), ["-m", "specjax"], []
    try:
        hosts += start_hosts([usual, ["-c", KILLED_IN_STEP_10]], arguments)
        assert hosts[1].wait(150) == -signal.SIGKILL
        hosts[0].kill()
        hosts[0].wait()
        assert Store(tmp_path).last_step() == 7
        hosts += start_hosts([usual, usual], arguments)
        assert [each.wait(150) for each in hosts[2:]] == [0, 0]
    finally:
        for each in hosts:
            each.kill()
    assert len(column(tmp_path, "loss")) == 20
    assert_same_but_for_rounding(tmp_path, straight)
    answers = sorted((tmp_path / "training").glob("responses.*"))
    assert [len(each.read_text().splitlines()) - 1 for each in answers] == [5, 4]
