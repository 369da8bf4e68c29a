"""Folders that no two commands share, and what a full disk leaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.files import made_folder
from tests.helpers import ROOT, TINY, cli


@contextmanager
def disk_full_after(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_commands_that_start_together_get_a_folder_each():
    def command(number):
        with made_folder(Path("logs/profile"), numbered=True) as folder:
            (folder / str(number)).touch()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(command, range(32)))
    assert [len(list(folder.iterdir())) for folder in Path("logs").iterdir()] == [1] * 32


@pytest.mark.parametrize(
    "line", [f"profile {TINY} --steps 2", f"diagnose {TINY} --steps 1", f"report {ROOT}/tests/stored/format_1"]
)
def test_a_full_disk_gives_one_line_and_leaves_nothing(line, capsys):
    with disk_full_after(20_000):
        assert cli(line) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("Error: Could not write")
    assert not Path("lightning_logs").exists()
