"""StepTimer and GpuMemory, in a stock Trainer."""

import itertools
import pickle
import re
import sys
import time
from types import SimpleNamespace

import lightning as L
import pynvml
import pytest
import torch
from lightning.pytorch.loggers import Logger

import harness
from harness.callbacks import GpuMemory, StepTimer, nvml, step_timer
from tests import subjects
from tests.helpers import TINY, cli, run


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        self.points = {}

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.points.setdefault(tag, {})[step] = value

    def log_hyperparams(self, params):
        pass


def fit(module, callback, device="cpu", steps=20, **options):
    recorder = Recorder()
    options |= {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 5}
    L.Trainer(accelerator=device, max_steps=steps, callbacks=[callback], logger=recorder, **options).fit(module)
    return recorder.points


@pytest.mark.parametrize("kind", [StepTimer, GpuMemory])
def test_callbacks_work_alone_log_on_the_trainers_steps_and_pickle(device, kind):
    callback = pickle.loads(pickle.dumps(kind()))
    points = fit(subjects.Regression(), callback, device)
    own = {tag: values for tag, values in points.items() if tag.startswith(("time/", "memory/", "gpu/"))}
    assert len(own) == {StepTimer: 5, GpuMemory: 1 if device == "cpu" else 5}[kind]
    for tag, values in own.items():
        assert f"{tag}" in kind.__doc__
        assert 19 in values and values.keys() <= points["train/loss"].keys()
        assert min(values.values()) > 0 or tag in ("gpu/utilization_percent", "time/loop_ms")


class Clock:
    now = 0.0

    def perf_counter(self):
        return self.now


def test_a_loader_delay_appears_only_as_data_wait(monkeypatch):
    """On a clock that moves only when told to, so the figures are exact."""
    clock = Clock()
    monkeypatch.setattr(step_timer, "time", clock)

    class Timed(subjects.Regression):
        def training_step(self, batch, batch_idx):
            clock.now += 9 if self.global_step < 5 else 0.002
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            clock.now += 100

        def train_dataloader(self):
            def collate(samples):
                clock.now += 0.030
                return torch.utils.data.default_collate(samples)

            return torch.utils.data.DataLoader(subjects.points(192), 16, collate_fn=collate)

    timer = StepTimer()
    points = fit(Timed(), timer, steps=30)
    for tag, expected in (("step_ms", 2), ("data_wait_ms", 30), ("samples_per_s", 500)):
        assert list(points[f"time/{tag}"].values()) == pytest.approx([expected] * 5)
    assert timer.summary()["timed_steps"] == 25
    assert timer.summary()["mean_cycle_ms"] == pytest.approx(32)


@pytest.mark.parametrize("validate_every", [None, 4])
def test_a_rare_stall_counts_in_full_and_a_slow_callback_is_no_wait_for_data(monkeypatch, validate_every):
    clock, fetched = Clock(), itertools.count(1)
    monkeypatch.setattr(step_timer, "time", clock)

    class Stalling(subjects.Regression):
        def training_step(self, batch, batch_idx):
            clock.now += 0.002
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *_):
            clock.now += 0.001

        def validation_step(self, batch, batch_idx):
            clock.now += 100

        def train_dataloader(self):
            def collate(samples):
                clock.now += 0.056 * (next(fetched) % 8 == 1)
                return torch.utils.data.default_collate(samples)

            return torch.utils.data.DataLoader(subjects.points(192), 4, collate_fn=collate)

    timer = StepTimer(warmup_steps=2)
    points = fit(Stalling(), timer, steps=42, val_check_interval=validate_every)
    expected = {"mean_step_ms": 2, "data_wait_ms": 7, "loop_ms": 1, "mean_cycle_ms": 10, "data_wait_share": 0.7}
    assert {key: timer.summary()[key] for key in expected} == pytest.approx(expected)
    assert points["time/data_wait_share"][9] == pytest.approx(56 / (56 + 5 * 3))


@pytest.mark.parametrize(("wait_s", "said"), [(0.87, ["87%"]), (0.02, [])])
def test_a_starved_run_is_told_so_once_and_in_its_summary(monkeypatch, wait_s, said):
    monkeypatch.setattr(step_timer, "time", clock := Clock())

    class Starved(subjects.Regression):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            clock.now += wait_s
            return batch

        def training_step(self, batch, batch_idx):
            clock.now += 0.13
            return super().training_step(batch, batch_idx)

    options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False, "log_every_n_steps": 5}
    trainer = harness.Trainer(accelerator="cpu", max_steps=30, **options)
    trainer.fit(Starved())
    for texts in (trainer.summary["notices"], [trainer.summary["bottleneck"]]):
        assert re.findall(r"Starved for data: [^.]* (\d+%)", str(texts)) == said


@pytest.mark.parametrize(
    ("subject", "remedy"),
    [
        (f"--model {subjects.__file__}:Regression", "more loader workers"),
        (f"--model {subjects.__file__}:Regression --trainer.log_every_n_steps 0", "more loader workers"),
        (TINY, "less augmentation"),
    ],
    ids=["own loader", "no logging steps", "resident images"],
)
def test_fit_says_that_it_is_starved_once_in_time_to_act_and_at_its_end(monkeypatch, capsys, subject, remedy):
    monkeypatch.setattr(step_timer, "time", clock := Clock())
    monkeypatch.setattr(step_timer, "notice", lambda text: said.append((clock.now, text)))
    said = []

    def slow_fetch(self, batch, dataloader_idx):
        clock.now += 1
        return batch

    monkeypatch.setattr(L.LightningModule, "on_after_batch_transfer", slow_fetch)
    assert cli(f"fit {subject} --trainer.max_steps 40 --trainer.max_epochs 9 --trainer.limit_val_batches 0") == 0
    ((when, text),) = said
    assert when < 20 and text.startswith(f"Starved for data: training waited for it 100% of the time. Try {remedy}")
    printed = capsys.readouterr()
    assert text in printed.out and "waiting for data 100%" in printed.out and "Starved" not in printed.err


def test_a_late_warm_up_is_left_out(monkeypatch):
    clock, timer = Clock(), StepTimer()
    monkeypatch.setattr(step_timer, "time", clock)

    class Retraced(subjects.Regression):
        def training_step(self, batch, batch_idx):
            if self.global_step == 10:
                timer.warm_up_again()
            clock.now += 9 if self.global_step in (10, 11, 12) else 0.002
            return super().training_step(batch, batch_idx)

    fit(Retraced(), timer)
    assert (timer.summary()["timed_steps"], timer.summary()["mean_cycle_ms"]) == (12, pytest.approx(2))


def test_callbacks_serve_repeated_calls_without_a_logger_and_leave_the_trainer_as_it_was(device):
    timers, memory, module = [StepTimer(), StepTimer(warmup_steps=1)], GpuMemory(), subjects.Regression()
    options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = L.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=[*timers, memory], **options)
    before = set(vars(trainer.fit_loop.epoch_loop))
    trainer.validate(module, verbose=False)
    assert timers[0].summary() == {} and memory.latest["memory/host_rss_mib"] > 0
    for trainer.fit_loop.max_epochs, steps in ((1, 12), (3, 24)):
        trainer.fit(module)
        trainer.validate(module, verbose=False)
        copies = pickle.loads(pickle.dumps([*timers, memory]))
        assert [timer.summary()["timed_steps"] for timer in copies[:2]] == [steps - 5, steps - 1]
    trainer.fit_loop.max_epochs = 4
    with pytest.raises(KeyError):
        trainer.fit(subjects.Broken())
    assert set(vars(trainer.fit_loop.epoch_loop)) == before
    assert type(trainer.fit_loop.epoch_loop) is type(L.Trainer(**options).fit_loop.epoch_loop)


def test_the_timers_memory_is_bounded_and_its_sample_fair():
    timer = StepTimer()
    for step in range(50_000):
        timer._record(step_timer.Timing(step, 0.1, 0.1, 1))
    assert max(len(timer._timings.kept_steps), len(timer._window.kept_steps)) == 4096
    assert timer.summary()["step_ms"] == pytest.approx(25_000, rel=0.05)


class WallClock(L.Callback):
    def __init__(self):
        self.times = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in (5, 205):
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", ["true", "false"])
def test_the_timer_agrees_with_a_synchronised_clock(graphed):
    clock = WallClock()
    line = "fit --model vgg16 --precision 16-mixed --batch_size 512 --data.samples 107520 --trainer.max_steps 205"
    timing = run(f"{line} --trainer.benchmark false --cuda_graph {graphed}", clock, device="cuda").summary["timing"]
    assert timing["mean_cycle_ms"] == pytest.approx(1000 * (clock.times[1] - clock.times[0]) / 200, rel=0.05)


@pytest.mark.gpu
def test_peaks_leave_out_batches_that_autotune_and_keep_later_ones():
    memory = GpuMemory()

    class Hungry(subjects.Regression):
        def training_step(self, batch, batch_idx):
            if self.global_step == 8:
                memory.leave_out_batch()
            mib = {0: 2000, 7: 500, 8: 2000}.get(self.global_step, 1)
            torch.empty(mib * 2**20, dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    before = torch.cuda.memory_allocated() / 2**20
    peaks = fit(Hungry(), memory, "cuda")["memory/allocated_peak_mib"]
    assert peaks[4] < before + 200 and 500 < peaks[9] <= peaks[19] < before + 700


@pytest.fixture
def card(monkeypatch):
    def handle(uuid):
        if uuid != "MIG-abc":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "instance"

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda *_: SimpleNamespace(used=3 * 2**20))
    return lambda: nvml.Card(torch.device("cuda", 0))


@pytest.mark.parametrize(("fault", "used"), [("mig", 3), ("container", None), ("driver", None), ("package", None)])
def test_what_nvml_lacks_gives_one_notice_and_no_figure(card, monkeypatch, caplog, fault, used):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    if fault == "container":
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda *_: SimpleNamespace(used=0))
    if fault == "driver":
        monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    if fault == "package":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    reader = card()
    assert [(reader.used_mib(), reader.utilization_percent()) for _ in range(3)] == [(used, None)] * 3
    assert len(caplog.records) == 1


@pytest.mark.parametrize(("kept", "expected"), [("new", (61, ["power cap"])), ("old", (60, [])), (None, (None, None))])
def test_nvml_calls_that_were_removed_or_not_yet_added_are_passed_over(card, monkeypatch, kept, expected):
    calls = {
        "new": {"nvmlDeviceGetTemperatureV": 61, "nvmlDeviceGetCurrentClocksEventReasons": 4},
        "old": {"nvmlDeviceGetTemperature": 60, "nvmlDeviceGetCurrentClocksThrottleReasons": 0},
    }
    for name in (*calls["new"], *calls["old"], "nvmlMemory_v2"):
        monkeypatch.delattr(pynvml, name, raising=False)
    for name, value in calls.get(kept, {}).items():
        monkeypatch.setattr(pynvml, name, lambda *_, value=value: value, raising=False)
    reader = card()
    assert (reader.temperature_c(), reader.throttling(), reader.used_mib()) == (*expected, None)
