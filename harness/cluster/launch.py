"""This process's place among a run's, and its SLURM job, as its launcher's variables tell them."""

import hashlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_PARENT = "HARNESS_PARENT_PID"
_WATCH_S, _GRACE_S = 0.5, 5.0


def is_first_process() -> bool:
    ranks = ("RANK",) if "RANK" in os.environ else ("LOCAL_RANK", "NODE_RANK", *["SLURM_PROCID"] * _in_slurm_job())
    return all(os.environ.get(name, "0") == "0" for name in ranks)


def _in_slurm_job() -> bool:
    """Lightning takes tasks of these names for shells, each with runs of its own."""
    return "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")


def layout() -> dict[str, int]:
    """The Trainer arguments that torchrun's or srun's variables imply."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        total, each = int(variables["WORLD_SIZE"]), int(variables["LOCAL_WORLD_SIZE"])
    elif _in_slurm_job() and int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # srun sets it, and sbatch does not
        total = int(variables["SLURM_STEP_NUM_TASKS"])
        each = max(1, total // int(variables.get("SLURM_NNODES", 1)))
    else:
        return {}
    return {"devices": each, "num_nodes": total // each}


def end_with_launcher() -> None:
    """A rank that torchrun or the first rank started would otherwise train on, or hang, once that is killed."""
    by_first_rank = os.environ.get("LOCAL_RANK", "0") != "0" and _PARENT in os.environ
    if by_first_rank or "TORCHELASTIC_RUN_ID" in os.environ:
        parent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else int(os.environ[_PARENT])
        if os.name == "posix":
            threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    elif "LOCAL_RANK" not in os.environ:
        os.environ[_PARENT] = str(os.getpid())


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_S)
    os.kill(os.getpid(), signal.SIGTERM)  # the ranks that are left may still be able to save
    time.sleep(_GRACE_S)
    os._exit(1)


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"
    return os.environ.get("SLURM_JOB_ID")


def job_mark(arguments: Sequence[str]) -> str | None:
    """One job may run several commands, and several clusters may share a disk."""
    command = hashlib.sha256(json.dumps([*arguments, str(Path.cwd())]).encode()).hexdigest()[:16]
    return job_id() and f"{job_id()} {os.environ.get('SLURM_CLUSTER_NAME', '')} {command}\n"


def requeue() -> str:
    """Returns what to tell the user."""
    job = str(job_id())
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"Could not requeue job {job}: scontrol: {error.strerror}."
    return f"Could not requeue job {job}: {done.stderr.strip()}" if done.returncode else f"Requeued job {job}."
