"""Load time and peak memory for a folder of JPEGs, and for one ten times its size. It needs Linux.

python -m benchmarks.large_folder [--images 2500] [--width 500 --height 375 --side 224] [--smallest 1]
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.clock import markdown
from benchmarks.jpegs import write_jpegs


def measure(folder: Path, scratch: str, side: int) -> str:
    """Time, and peak memory outside the page cache, to load the folder and make an epoch's batches."""
    command = [sys.executable, "-m", "harness", "fit", "--data", str(folder), "--trainer.default_root_dir", scratch]
    command += ["--model", f"{Path(__file__).with_name('idle.py')}:Idle", "--trainer.accelerator", "cpu"]
    command += ["--data.image_size", str(side), "--data.random_crop", "0.08", "--data.resident_mib", "0"]
    command += ["--trainer.enable_progress_bar", "false"]
    start, peak = os.times(), 0
    process = psutil.Popen([*command, "--trainer.max_epochs", "1"], env=os.environ | {"HARNESS_CACHE": scratch})
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            workers = sum(each.memory_full_info().uss for each in process.children())
            peak = max(peak, memory.rss - memory.shared + workers)
        time.sleep(0.2)
    assert process.returncode == 0
    end = os.times()
    busy = end.children_user + end.children_system - start.children_user - start.children_system
    return f"{end.elapsed - start.elapsed:.0f} s ({busy:.0f} s of CPU), {peak / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("images", 2500), ("width", 500), ("height", 375), ("side", 224)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--smallest", type=float, default=1.0, help="mix sizes, down to this share of the sides")
    given, rows = parser.parse_args(), []
    for count in (given.images, 10 * given.images):
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_jpegs(Path(scratch, "folder"), count, given.width, given.height, given.smallest)
            rows.append([f"{count:,}", measure(folder, scratch, given.side), measure(folder, scratch, given.side)])
    print(markdown(["Images", "First run", "Cached"], rows))


if __name__ == "__main__":
    main()
