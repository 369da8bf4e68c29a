"""Load time and peak memory for an image folder, and for one ten times its size. It needs Linux.

python -m benchmarks.large_folder --data CIFAR_FOLDER
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.clock import markdown


def measure(folder: Path, scratch: str, *extra: str) -> str:
    """Seconds and peak MiB of a whole command that trains for ten steps."""
    command = [sys.executable, "-m", "harness", "fit", "--data", str(folder), "--trainer.default_root_dir", scratch]
    command += ["--trainer.max_steps", "10", "--trainer.limit_val_batches", "2", "--trainer.accelerator", "cpu", *extra]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"HARNESS_CACHE": scratch})
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    usual = parser.parse_args().data
    rows = []
    with tempfile.TemporaryDirectory(dir=usual.parent) as scratch:
        large = Path(scratch, "large")
        for folder in usual.glob("*/*/"):
            for copy in range(10):
                shutil.copytree(folder, large / folder.relative_to(usual) / str(copy), copy_function=os.link)
        for name, folder in (("As given", usual), ("Ten times as many", large)):
            first, cached = measure(folder, scratch), measure(folder, scratch)
            rows.append([name, first, cached, measure(folder, scratch, "--data.resident_mib", "0")])
    print(markdown(["Folder", "First run", "Cached", "Streamed"], rows))


if __name__ == "__main__":
    main()
