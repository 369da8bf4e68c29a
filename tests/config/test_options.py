"""Reading options and YAML, within bounds."""

from pathlib import Path

import pytest

from harness.config.options import from_arguments, from_mapping
from harness.errors import InputError

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12))
INLINE = "{" + ", ".join(LAUGHS.splitlines()) + "}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "once its aliases are written out"),
        (MERGES, "once its aliases are written out"),
        (f"model.optimizer_args: '{INLINE}'", "once its aliases are written out"),
        ("model: &loop {init_args: *loop}", "an alias contains itself"),
        ("keep_fp32: &loop [*loop]", "an alias contains itself"),
        ("lr: " + "[" * 40 + "]" * 40, "over 32 levels"),
        ("lr: " + "[" * 5000 + "]" * 5000, "over 32 levels"),
        ("keep_fp32: [" + "1, " * 150_000 + "]", "over 25,000 values"),
        ("keep_fp32: '[" + "1, " * 150_000 + "]'", "over 25,000 values"),
        (f"a: &a {'x' * 2**16}\nb: [{'*a, ' * 20}]", "over 1 MiB once its aliases"),
        ("{model: bad.yaml, init_args: bad.yaml}", "names itself"),
    ],
    ids=range(11),
)
def test_a_config_is_bounded_once_its_aliases_are_written_out(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        from_arguments(["--config", "bad.yaml"], "fit")


def test_so_are_flags_and_stored_configs():
    with pytest.raises(InputError, match="optimizer_args holds over 25,000 values"):
        from_arguments(["--model.optimizer_args", INLINE], "fit")
    stored = {"model": {}}
    stored["model"]["init_args"] = stored
    with pytest.raises(InputError, match="contains itself"):
        from_mapping(stored, "fit", "last.ckpt")


def test_ordinary_aliases_and_merges_work():
    Path("ok.yaml").write_text("compare: &shared {lr: 0.5, batch_size: &size 8}\nfit: {<<: *shared, data.shift: *size}")
    assert from_arguments(["--config", "ok.yaml"], "fit") == [("lr", 0.5), ("batch_size", 8), ("data.shift", 8)]


def test_what_an_earlier_release_could_not_write_down_takes_its_default():
    callback = {"class_path": "SWA", "init_args": {"swa_lrs": 0.1, "device": "Unable to serialize instance cpu"}}
    assert from_mapping({"trainer": {"callbacks": [callback]}}, "fit", "") == [
        ("trainer.callbacks", [{"class_path": "SWA", "init_args": {"swa_lrs": 0.1}}])
    ]
