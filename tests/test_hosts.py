"""Joining the other hosts under a cluster's launcher."""

import os
import signal
import socket
import subprocess
import sys

import jax
import pytest

from specjax.utils.hosts import join_hosts

VISIBLE = "jax_cuda_visible_devices"
JOIN = f"""
import signal, jax
from specjax.utils.hosts import join_hosts

join_hosts("auto", None, None)
print(jax.config.read("{VISIBLE}"), flush=True)
signal.raise_signal(signal.SIGTERM)
"""


def slurm(tasks, node, task, **others):
    place = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": str(node), "SLURM_LOCALID": str(task)}
    return {"CUDA_VISIBLE_DEVICES": "0,1,2,3"} | place | others


def mpi(processes, rank):
    place = {"OMPI_COMM_WORLD_LOCAL_SIZE": str(processes), "OMPI_COMM_WORLD_LOCAL_RANK": str(rank)}
    return {"CUDA_VISIBLE_DEVICES": "4,5,6,7"} | place


def test_a_hosts_only_process_keeps_its_gpus_and_stops_at_sigterm():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
    address = {"JAX_COORDINATOR_PORT": port, "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    environment = os.environ | slurm("1", 0, 0) | job | address | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", JOIN], env=environment, capture_output=True, timeout=120)
    assert (done.stdout, done.returncode) == (b"all\n", -signal.SIGTERM)


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        (slurm("2(x3),1", 3, 0), "all"),
        (slurm("2(x3),1", 2, 1), "2,3"),
        (slurm("4(x2)", 1, 3), "3"),
        (slurm("2", 0, 1, SLURM_GPUS_PER_TASK="4"), "all"),
        (slurm("4", 0, 3, CUDA_VISIBLE_DEVICES="3"), "all"),
        (slurm("1", 0, 0, JAX_LOCAL_DEVICE_IDS="1"), "as JAX chose"),
        (mpi(1, 0), "all"),
        (mpi(2, 0), "0,1"),
        ({}, "as JAX chose"),
    ],
)
def test_a_hosts_gpus_are_shared_out_among_its_processes(monkeypatch, environment, visible):
    options = {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *_, **__: options.update({VISIBLE: "as JAX chose"})
    )
    join_hosts("auto", None, None)
    assert options[VISIBLE] == visible
