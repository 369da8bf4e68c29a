"""Commands in processes of their own, started quickly."""

import multiprocessing
import os
import socket
import time
from functools import partial

import torch

from tests.helpers import cli


def in_new_process(line, **variables):
    """A command or a function, forked from a server that has imported the libraries, which takes longer than a run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.helpers", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard"]
    )
    process = context.Process(target=_exit_with_status, args=(line, dict(os.environ) | variables))
    process.start()
    return process


def _exit_with_status(line, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    raise SystemExit(line() if callable(line) else cli(line))


def ended(process):
    process.join(120)
    process.kill()
    return process.exitcode


def status_of(line, **variables):
    return ended(in_new_process(line, **variables))


def wait_for(condition, process):
    while not condition():
        assert process.is_alive()
        time.sleep(0.01)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def srun(line, **variables):
    """Two tasks of one SLURM step."""
    step = {"SLURM_JOB_ID": "77", "SLURM_JOB_NAME": "train", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    step |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_NUM_TASKS"), "2")
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()} | variables
    return [in_new_process(line, **step, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]


def on_ranks(work, ranks):
    """The exit statuses of `work(rank)` in that many processes. Once one has failed, the others are ended."""
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
    processes = [in_new_process(partial(work, rank), LOCAL_RANK=str(rank), **launcher) for rank in range(ranks)]
    deadline = time.monotonic() + 120
    while any(each.is_alive() for each in processes):
        if any(each.exitcode for each in processes) or time.monotonic() > deadline:
            for each in processes:
                each.kill()
        time.sleep(0.02)
    return [each.exitcode for each in processes]
