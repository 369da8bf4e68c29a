"""A SLURM job that is requeued runs its command again. That must continue the run which the command began."""

import hashlib
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from harness.run.folder import LOGS, read_summary

JOB = ".slurm-job"


def job_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', 0)}"
    return os.environ.get("SLURM_JOB_ID")


def job_mark(arguments: Sequence[str]) -> str | None:
    """One job may run several commands, and several clusters may share a disk."""
    command = hashlib.sha256(json.dumps([*arguments, str(Path.cwd())]).encode()).hexdigest()[:16]
    return job_id() and f"{job_id()} {os.environ.get('SLURM_CLUSTER_NAME', '')} {command}\n"


def earlier_run(root: Path, mark: str) -> Path | None:
    """Within one attempt of a job, a repeated command is a new run, unless it was the cluster that stopped it."""
    marked = [path for path in (root / LOGS).glob(f"[!.]*/{JOB}") if os.access(path, os.R_OK)]
    own = [path for path in marked if path.read_bytes() == mark.encode()]
    if not own:
        return None
    folder = max(own, key=lambda path: path.stat().st_mtime_ns).parent
    restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return folder if restarted or read_summary(folder).get("signal") not in (None, "SIGINT") else None


def requeue() -> str:
    """Returns what to tell the user."""
    job = str(job_id())
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"Could not requeue job {job}: scontrol: {error.strerror}."
    return f"Could not requeue job {job}: {done.stderr.strip()}" if done.returncode else f"Requeued job {job}."
