"""On the CPU: `fit` in fp32 against stock Lightning on the same images, and what emulating half precision costs.

python -m benchmarks.cpu
"""

import contextlib
import statistics
import tempfile
from collections import defaultdict

from torch.utils.data import DataLoader, TensorDataset

from benchmarks.clock import Clock, machine, markdown
from benchmarks.peers import LR, StockModule, stock_lightning
from harness.data.module import ImageData
from harness.models.networks import simple_cnn
from harness.run.run import Run
from harness.tracking.quiet import quieten

ROUNDS = 3


def main() -> None:
    quieten()
    split = ImageData().dataset.splits["train"]
    assert split.pixels is not None
    images = TensorDataset(split.pixels.permute(0, 3, 1, 2).contiguous() / 64 - 2, split.labels)
    times = defaultdict(list)
    for _ in range(ROUNDS):  # interleaved, since a CPU's speed drifts
        clock = Clock(3, 6)
        stock_lightning(
            StockModule(simple_cnn(10)), DataLoader(images, 128, shuffle=True), "32", clock, accelerator="cpu"
        )
        times["Stock Lightning 32"].append(clock.step_ms)
        for precision in ("32", "16-mixed", "bf16-mixed", "16-master"):
            clock = Clock(3, 6)
            options = {"precision": precision, "lr": LR, "trainer.accelerator": "cpu", "trainer.max_steps": clock.total}
            Run("fit", [*options.items(), ("trainer.limit_val_batches", 0)], [clock]).execute()
            times[f"fit {precision}"].append(clock.step_ms)
    rows = [
        [name, f"{statistics.median(values):.0f}", f"{min(values):.0f} to {max(values):.0f}"]
        for name, values in times.items()
    ]
    print(f"{machine()}\n\n{markdown(['simple_cnn, batch 128', 'ms a step', 'Range'], rows)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
