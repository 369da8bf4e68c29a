"""The shipped VGG16 recipe as a whole command: first with cold caches, then with warm ones and other seeds.

python -m benchmarks.recipe --data CIFAR_FOLDER [--runs 3] [options for fit]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.clock import markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--runs", type=int, default=3)
    given, extra = parser.parse_known_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        caches = {
            name: f"{scratch}/{name}" for name in ("HARNESS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        for index in range(given.runs):
            command = [sys.executable, "-m", "harness", "fit", "--config", "vgg16_cifar10", "--data", given.data]
            command += ["--seed_everything", str(index + 1), "--trainer.default_root_dir", scratch, *extra]
            start = time.perf_counter()
            subprocess.run(command, env=os.environ | caches, check=True)
            whole = time.perf_counter() - start
            summary = json.loads(Path(scratch, f"lightning_logs/version_{index}/summary.json").read_text())
            figures = [f"{summary['metrics']['test/acc']:.2%}", f"{summary['train_seconds']:.1f}", f"{whole:.1f}"]
            rows.append([summary["precision"], "warm" if index else "cold", str(index + 1), *figures])
            print(*rows[-1], sep=" | ", flush=True)
    print(f"\n{summary['environment']['device']}\n")
    print(markdown(["Precision", "Caches", "Seed", "Test accuracy", "Training s", "Whole command s"], rows))


if __name__ == "__main__":
    main()
