"""Image folders as users have them, and CIFAR-10 from a stand-in server."""

import hashlib
import http.server
import os
import pickle
import shutil
import tarfile
import threading
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10

from harness.data.module import ImageData
from harness.errors import InputError
from tests.helpers import SUBJECTS, flat, run, weights, write_images


def load(root, **options):
    return ImageData(str(root), **{"num_workers": 0, "val_fraction": 0, **options}).dataset


def test_a_pipe_or_a_dangling_link_is_an_unreadable_image():
    os.mkfifo(write_images("pets") / "cat/pipe.png")
    Path("pets/dog/gone.png").symlink_to("nowhere.png")
    assert load("pets", skip_corrupt=True).skipped_files == 2
    with pytest.raises(InputError, match=r"cat/pipe\.png.*skip_corrupt"):
        load("pets")


def test_a_messy_folder_equals_a_clean_one():
    classes = ("crème brûlée", "train", "zebra")
    clean = load(write_images("clean", classes))
    messy = write_images("messy [1]", [unicodedata.normalize("NFD", name) for name in classes])
    for path in list(messy.glob("zebra/*.png")):
        path.rename(path.with_name(f"{path.stem} é.PNG"))
    for hidden in (".ipynb_checkpoints", "__MACOSX", "zebra/.ipynb_checkpoints"):
        shutil.copytree("clean/zebra", messy / hidden)
    for stray in (".DS_Store", "notes.txt", "zebra/._0.png", "zebra/Thumbs.db"):
        (messy / stray).write_text("stray")
    (messy / "zebra" / "loop").symlink_to(".")
    found = load(messy)
    assert found.classes == clean.classes == list(classes)
    assert torch.equal(found.splits["train"].pixels, clean.splits["train"].pixels)
    assert found.splits["train"].labels.tolist() == [0] * 6 + [1] * 6 + [2] * 6


def test_one_class_map_comes_from_the_training_set():
    write_images("pets/train", ("ant", "cat", "dog"))
    write_images("pets/Valid", ("dog",), count=2)
    assert load("pets").splits["val"].labels.tolist() == [2, 2]
    write_images("pets/Valid", ("emu",))
    with pytest.raises(InputError, match="class 'emu', which the training set lacks"):
        load("pets")


def test_the_checkpoints_class_map_labels_another_folder():
    write_images("pets", ("ant", "cat", "dog"), count=20)
    trained = run(f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 9 --lr 0.05 --trainer.max_epochs 9")
    write_images("others", ("ant", "cat", "dog"), count=20, seed=1)
    shutil.copytree("others/dog", "more/dog")
    tested = run(f"test --resume {trained.folder} --data more").summary
    assert (tested["metrics"]["test/acc"], tested["data"]["samples"]) == (1, {"test": 20})


def test_validation_never_comes_from_the_test_set():
    write_images("pets/train", count=10)
    write_images("pets/test", count=3, seed=1)
    splits = load("pets", val_fraction=0.1).splits
    assert (len(splits["train"]) + len(splits["val"]), len(splits["test"])) == (20, 6)
    assert all("train" in splits["val"].paths[row] for row in splits["val"].rows)


@pytest.mark.parametrize("resident_mib", [1, 0])
def test_a_corrupt_image_is_named_or_skipped_and_counted(resident_mib):
    path = write_images("pets") / "dog" / "3.png"
    path.write_bytes(path.read_bytes()[:90])
    line = f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 4 --data.resident_mib {resident_mib}"
    data = run(f"{line} --data.skip_corrupt true").summary["data"]
    assert (data["skipped_files"], sum(data["samples"].values())) == (1, 11)
    with pytest.raises(InputError, match=r"^Cannot read the image .*dog/3\.png.*skip_corrupt true\.$"):
        run(line)


def test_streamed_and_resident_data_train_alike(device):
    write_images("pets", count=13)
    line = (
        f"fit --model {SUBJECTS}:Tiny --data pets --batch_size 5 --data.flip true --data.shift 2 --trainer.max_epochs 2"
    )
    runs = [run(f"{line} --data.num_workers 2 --data.resident_mib {limit}", device=device) for limit in (0, 1)]
    assert [done.summary["data"]["streamed"] for done in runs] == [True, False]
    torch.testing.assert_close(
        *(flat(weights(done.folder)) for done in runs), rtol=0, atol=0 if device == "cpu" else 1e-5
    )


@pytest.fixture
def cifar_server(tmp_path, monkeypatch):
    """Serves a ten-image CIFAR-10 on loopback, in the real archive's layout."""

    def store(name, content):
        path = tmp_path / CIFAR10.base_folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(content))
        return hashlib.md5(path.read_bytes()).hexdigest()

    batch = {"data": np.repeat(np.arange(30, dtype=np.uint8), 1024).reshape(10, 3072), "labels": list(range(10))}
    monkeypatch.setattr(CIFAR10, "train_list", [["train", store("train", batch)]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test", store("test", batch)]])
    monkeypatch.setattr(
        CIFAR10, "meta", {"filename": "meta", "key": "names", "md5": store("meta", {"names": list("abcdefghij")})}
    )
    with tarfile.open(CIFAR10.filename, "w:gz") as archive:
        archive.add(CIFAR10.base_folder)
    monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(Path(CIFAR10.filename).read_bytes()).hexdigest())
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))
    monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/{CIFAR10.filename}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_cifar10_is_downloaded_once_and_offline_says_where_to_put_it(cifar_server):
    assert load("cifar10").splits["train"].pixels[1, 0, 0].tolist() == [3, 4, 5]
    cifar_server.shutdown()
    cifar_server.server_close()
    assert load("cifar10").classes == list("abcdefghij")
    with pytest.raises(InputError, match=r"not in elsewhere.*Put cifar-10-python\.tar\.gz there"):
        load("cifar10", download_dir="elsewhere")
    shutil.copy(CIFAR10.filename, "elsewhere")
    assert len(load("cifar10", download_dir="elsewhere").splits["test"]) == 10


@pytest.mark.real_data
def test_the_real_folder_has_ten_balanced_classes_and_few_copies():
    dataset = load(root := os.environ["HARNESS_TEST_CIFAR"], num_workers=2)
    assert 0 < len(dataset.left_out) == 50_000 - len(dataset.splits["train"]) < dataset.copies < 600
    splits = load(root, num_workers=2, keep_copies=True).splits
    assert torch.bincount(splits["train"].labels).tolist() == [5000] * 10
    assert splits["test"].pixels.shape == (10_000, 32, 32, 3)
