import pytest

from harness.export import trial


@pytest.fixture(autouse=True)
def briefly_timed(monkeypatch):
    monkeypatch.setattr(trial, "_ROUND_S", 0)
