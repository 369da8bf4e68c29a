"""A run validates on its own hold-out, whatever has happened to its folder."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.data.cache.identity import identity_of, scrambled
from tests.helpers import LAST, RUN, SUBJECTS, cli, run, write_images

FIT = f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 8 --data.val_fraction 0.3 --trainer.max_steps 2"


def held_out(done):
    return sorted(Path(path).read_bytes() for path in done.data.dataset.splits["val"].paths)


def test_the_hold_out_survives_new_images_and_a_move(capsys):
    write_images("pets", count=15)
    assert cli(FIT) == 0
    first = run(f"validate --resume {RUN}")
    held = held_out(first)
    assert f"2 classes (cat, dog); {30 - len(held)} train, {len(held)} val (held out)" in capsys.readouterr().out
    assert "differs" not in " ".join(first.summary["notices"])
    Image.new("RGB", (8, 8)).save("pets/cat/00.png")
    changed = run(f"validate --resume {RUN}")
    assert held_out(changed) == held and "differs from the run's" in " ".join(changed.summary["notices"])
    shutil.move("pets", "moved")
    assert held_out(run(f"validate --resume {RUN} --data moved")) == held


def test_a_run_of_the_first_release_keeps_its_split_by_position(capsys):
    write_images("pets", count=10)
    run(FIT)
    checkpoint = torch.load(LAST, weights_only=True)
    del checkpoint["ImageData"], checkpoint["harness"]["data"]["fingerprint"], checkpoint["harness"]["data"]["left_out"]
    checkpoint["harness"]["data"]["samples"] = {"train": 14, "val": 6}
    torch.save(checkpoint, LAST)
    shutil.copytree("pets", "copy")
    os.utime(LAST, ns=(0, max(path.stat().st_ctime_ns for path in Path("pets").rglob("*.png")) + 1000))
    Image.new("RGB", (8, 8)).save("pets/cat/00.png")
    for line in (f"validate --resume {RUN}", f"validate --resume {RUN} --data copy"):
        paths = run(line).data.dataset.splits["val"].paths
        assert [Path(path).parent.name[0] + Path(path).stem for path in paths] == ["c2", "c4", "c6", "d3", "d6", "d9"]
    Path("pets/dog/0.png").rename("pets/dog/last.png")
    assert cli(f"validate --resume {RUN}") == 2
    assert "order of 20 images" in capsys.readouterr().err


def test_a_checkpoint_of_weights_alone_keeps_the_hold_out_that_its_release_drew(capsys):
    write_images("pets", count=10)
    held = held_out(run(FIT))
    checkpoint = torch.load(LAST, weights_only=True)
    del checkpoint["ImageData"]
    torch.save(checkpoint, LAST)
    assert held_out(run(f"validate --resume {RUN} --data.split_seed 5")) == held
    Image.new("RGB", (8, 8)).save("pets/cat/new.png")
    assert cli(f"validate --resume {RUN}") == 2 and "cannot be drawn again" in capsys.readouterr().err
    del checkpoint["harness"]["data"]["left_out"]
    torch.save(checkpoint, LAST)
    data = run(f"validate --resume {RUN}").data
    paths = [path for split in data.dataset.splits.values() for path in split.paths]
    lots = scrambled(np.array([identity_of(Path(path).read_bytes()) for path in paths], np.uint64), 1) / 2**64
    assert set(data.dataset.splits["val"].paths) == {path for path, lot in zip(paths, lots, strict=True) if lot < 0.3}


@pytest.mark.parametrize("resident_mib", [0, 1])
def test_an_augmented_run_resumes_exactly_from_a_renamed_folder(resident_mib):
    write_images("pets", count=20, side=12)
    Path("mine.py").write_text("import torch\ndef noisy(images): return images + 0.1 * torch.rand_like(images)\n")
    line = f"{FIT} --data.image_size 8 --data.random_crop 0.2 --data.color_jitter 0.4 --data.mixup 1 --data.cutmix 1"
    line += f" --data.transform mine.py:noisy --data.resident_mib {resident_mib}"
    run(line)
    unbroken = run(f"{line} --trainer.max_steps 7")
    Path("pets/cat/0.png").rename("pets/cat/last.png")
    resumed = run(f"fit --resume {RUN} --data {Path('pets').rename('moved')} --trainer.max_steps 7")
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=0)


def test_a_new_run_holds_out_what_its_initial_weights_have_not_seen():
    write_images("pets", count=10)
    trained = set(run(FIT).data.dataset.splits["train"].paths)
    for seed in (1, 2):
        held = run(f"{FIT} --init_from {RUN} --data.split_seed {seed}").data.dataset.splits["val"].paths
        assert len(held) == 6 and not trained & set(held)


def test_initial_weights_bring_their_size_and_normalisation_as_defaults():
    write_images("pets", count=10, side=12), write_images("birds", ["emu", "kiwi", "rhea"], side=16)
    run(f"{FIT} --data.image_size 8 --data.mean 0.1 --data.std 0.7")
    described = run(f"{FIT} --data birds --init_from {RUN} --data.std 0.2").summary["data"]
    assert [described[name] for name in ("image_shape", "mean", "std")] == [[3, 8, 8], [0.1], [0.2]]
    assert described["classes"] == ["emu", "kiwi", "rhea"]
