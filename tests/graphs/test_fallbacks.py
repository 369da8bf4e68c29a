"""What cannot be replayed runs eagerly, is reported, and loses no step."""

import gc
import subprocess
import sys
from types import FrameType

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import harness
from harness.errors import InputError
from harness.graphs import obstacles, other_threads, recorder
from harness.graphs.budget import Budget
from harness.graphs.needs import Needs
from harness.graphs.recorder import Recorder
from harness.graphs.segment import MAX_SLOTS
from harness.internals.patching import collection_paused
from tests.graphs import habits, two_ranks
from tests.graphs.tape import TapeRecorder
from tests.graphs.test_habits import assert_alike, train
from tests.helpers import fitted, flat, quiet_trainer, relative_error


def test_the_summary_names_the_parts_and_the_line_that_held_one_back(graphs):
    summary = train(harness.Trainer, habits.BranchesOnValues, graphs).trainer.summary
    assert summary["replay"]["training"] == summary["replay"]["evaluation"] == ["net.blocks.0", "net.blocks.1"]
    (held,) = summary["replay"]["held_back"]
    assert held["part"] == "net" and "waits for the GPU" in held["reason"]
    assert held["source"].startswith(f"{habits.__file__}:") and "x[0, 0] > -1" in held["source"]
    assert len(summary["notices"]) == 1


class Unrolls(habits.Plain):
    def loss(self, batch):
        return sum(super(Unrolls, self).loss(batch) for _ in range(MAX_SLOTS + 1))


class CheckpointsInItsStep(habits.Plain):
    def loss(self, batch):
        return checkpoint(self.net, batch[0], use_reentrant=False).square().mean()


class CallsForward(habits.Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))

    def loss(self, batch):
        return self.net.forward(batch[0]).square().mean()


class NeverRepeats(habits.Plain):
    def loss(self, batch):
        return super().loss([part.repeat(1 + self.global_step, 1) for part in batch])


@pytest.mark.parametrize(
    ("habit", "part", "reason", "steps"),
    [
        (Unrolls, "net", obstacles.OFTEN, 4),
        (CheckpointsInItsStep, "net", obstacles.WATCHED, 26),
        (CallsForward, "the step", obstacles.UNSEEN, 26),
        (NeverRepeats, "net", obstacles.SCATTERED, 26),
    ],
)
def test_what_is_not_replayed_has_a_reason_a_line_and_a_remedy(graphs, habit, part, reason, steps):
    summary = fitted(harness.Trainer, habit, graphs, max_steps=steps, limit_val_batches=0).trainer.summary
    (held,), (notice,) = summary["replay"]["held_back"], summary["notices"]
    assert (held["part"], held["reason"]) == (part, reason) and held["source"].startswith(habits.__file__)
    assert notice.endswith(obstacles.REMEDIES[reason])


@pytest.mark.parametrize("error", [RuntimeError("planted"), torch.OutOfMemoryError("planted")])
@pytest.mark.parametrize("failing", [1, 2], ids=["forward", "backward"])
def test_a_capture_that_fails_midway_loses_no_step(graphs, monkeypatch, error, failing):
    kind, calls = Recorder if graphs == "cuda" else TapeRecorder, []
    capture = kind.capture

    def capture_badly(self, work, *rest):
        def spoilt():
            result = work()
            calls.append(result is not None)
            if calls[-1] and sum(calls) % failing == 0:
                raise type(error)(str(error))
            return result

        return capture(self, spoilt, *rest)

    monkeypatch.setattr(kind, "capture", capture_badly)
    ours = train(harness.Trainer, habits.Plain, graphs)
    assert_alike(ours, train(L.Trainer, habits.Plain, graphs), 2e-5)
    assert len(ours.trainer.summary["notices"]) == 1 and not ours.trainer.summary["replay"]["training"]


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(("limit", "replayed"), [(1, False), (9, True)])
def test_graphs_keep_to_the_memory_that_other_work_can_spare(graphs, monkeypatch, limit, replayed):
    class Watched(habits.Plain):
        def on_validation_start(self):
            alive.append(len(recorders[0].tapes))

    alive, recorders = [], []
    monkeypatch.setattr(TapeRecorder, "limit", limit * 2**20)
    monkeypatch.setattr(recorder, "recorder_for", lambda *given: recorders.append(TapeRecorder(*given)) or recorders[0])
    ours = train(harness.Trainer, Watched, graphs, num_sanity_val_steps=0)
    assert alive == [1, 1]  # that of the check of the loss, which holds no memory
    assert_alike(ours, train(L.Trainer, Watched, graphs, num_sanity_val_steps=0), 2e-5)
    replay = ours.trainer.summary["replay"]
    assert bool(replay["training"]) == replayed
    assert [each["part"] for each in replay["held_back"]] == ([] if replayed else ["everything"])


def test_a_small_part_that_grows_manyfold_does_not_make_the_rest_of_a_step_seem_to(monkeypatch):
    tape, held = TapeRecorder(torch.device("cpu"), None), [0]
    monkeypatch.setattr(tape, "allocated", lambda: held[0])
    budget, tape.limit = Budget(tape), 2**30
    budget.needs.whole_step = 2**29
    for slot, size in (("large", 2**28), ("small", 2**9), ("small", 2**19)):
        with budget.capturing(slot) as note_activations:
            held[0] = size
            note_activations()
        held[0] = 0
    tape.limit = 2**28
    with pytest.raises(torch.OutOfMemoryError), budget.capturing("large") as note_activations:
        note_activations()


@pytest.mark.parametrize(("failures", "replayed"), [(1, ["net"]), (2, [])])
def test_graphs_that_leave_no_room_get_one_more_try(graphs, monkeypatch, failures, replayed):
    needs = iter([2.0**60] * failures)
    monkeypatch.setattr(Needs, "beside_graphs", property(lambda _: next(needs, 0)))
    ours = train(harness.Trainer, habits.CallsTwice, graphs)
    assert_alike(ours, train(L.Trainer, habits.CallsTwice, graphs), 2e-5)
    replay = ours.trainer.summary["replay"]
    assert replay["training"] == replayed and bool(replay["held_back"]) != bool(replayed)


def test_a_capture_leaves_no_frame_that_would_keep_its_callers_pool():
    gc.collect()
    with collection_paused():
        with other_threads.others_waiting():
            pass
        files = {each.f_code.co_filename for each in gc.get_objects() if type(each) is FrameType}
    assert other_threads.__file__ not in files


def test_a_call_whose_graphs_are_dropped_before_its_backward_pass_runs_again(graphs):
    class Dropped(habits.CallsTwice):
        def on_before_backward(self, loss):
            if self.global_step == 8 and isinstance(self.trainer, harness.Trainer):
                self.trainer.strategy.replay._settings.budget.drop()

    ours = train(harness.Trainer, Dropped, graphs)
    assert_alike(ours, train(L.Trainer, Dropped, graphs), 2e-5)
    assert ours.trainer.summary["replay"]["training"] and not ours.trainer.summary["notices"]


def test_insisting_on_graphs_stops_if_nothing_can_be_replayed(device):
    class Branches(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    class Hopeless(habits.Plain):
        network = staticmethod(lambda: Branches(8, 2))

    with pytest.raises(
        InputError, match=r"x\.sum\(\) > 0.*cuda_graph=False" if device == "cuda" else "cuda_graph=True"
    ):
        train(harness.Trainer, Hopeless, device, cuda_graph=True)


def test_shapes_that_never_repeat_are_never_traced(graphs, monkeypatch):
    class Ragged(habits.Plain):
        sizes = range(2, 14)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It was traced."))
    ours = train(harness.Trainer, Ragged, graphs, limit_val_batches=0, max_steps=12)
    assert ours.trainer.summary["replay"]["training"] == []


def test_compiling_takes_in_the_loss_and_compiles_a_repeated_block_once(graphs, monkeypatch):
    class Deep(habits.Plain):
        @staticmethod
        def network():
            blocks = [nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.LayerNorm(8)) for _ in range(8)]
            return nn.Sequential(*blocks, nn.Linear(8, 2))

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            return loss

        def on_train_batch_end(self, *_):
            self.seen.append(self.trainer.callback_metrics["loss"])

    compile_, regions = torch.compile, []

    def counting(function, **options):
        regions.extend([] if "backend" in options else [function])
        return compile_(function, **{"backend": "aot_eager" if graphs == "cpu" else "inductor"} | options)

    monkeypatch.setattr(torch, "compile", counting)
    ours = train(harness.Trainer, Deep, graphs, compile=True, max_steps=10)
    assert_alike(ours, train(L.Trainer, Deep, graphs, max_steps=10), 1e-3)
    replay = ours.trainer.summary["replay"]
    assert replay["compiled"] == replay["training"] == ["training_step"]
    assert len(regions) == 3  # the first block, those after it, and the head with the loss


def test_compiled_checkpoints_share_their_code_and_draw_their_dropout_again(graphs, monkeypatch):
    compile_, regions = torch.compile, []

    def counting(function, **options):
        regions.extend([] if "backend" in options else [function])
        return compile_(function, **{"backend": "aot_eager"} | options)  # it draws as eager code does

    monkeypatch.setattr(torch, "compile", counting)
    ours = train(harness.Trainer, habits.Checkpoints, graphs, compile=True, max_steps=9)
    assert_alike(ours, train(L.Trainer, habits.Checkpoints, graphs, max_steps=9), 1e-4)
    replay = ours.trainer.summary["replay"]
    assert replay["compiled"] == replay["training"] == ["training_step"]
    assert len(regions) == 3  # a block, the sum after it, and the head with the loss


def test_a_recurrent_layer_stays_whole_among_compiled_code(graphs, monkeypatch):
    compile_, compiled = torch.compile, []

    def noting(graph, inputs):
        compiled.extend(node.target for node in graph.graph.nodes)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, options=None, **rest: compile_(function, **{"backend": noting} | rest)
    )
    ours = train(harness.Trainer, habits.Recurs, graphs, compile=True)
    assert_alike(ours, train(L.Trainer, habits.Recurs, graphs), 1e-4)
    assert "mean" in compiled and not {torch.lstm, torch.gru} & set(compiled)


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "32"), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("32", "16-master"))],
)
def test_two_processes_replay_and_match_one_at_twice_the_batch(device, precision):
    subprocess.run([sys.executable, "-m", "tests.graphs.two_ranks", device, precision], check=True, timeout=240)
    one = two_ranks.train(L.Trainer, device)
    for rank in (0, 1):
        weights, replay = torch.load(f"rank{rank}.pt")
        moves = (flat(each) - flat(one.start) for each in (weights, one.state_dict()))
        assert relative_error(*moves) < (1e-5 if precision == "32" else 1e-2)
        assert all(torch.equal(weights[name].cpu(), buffer) for name, buffer in one.named_buffers())
        assert "net" in replay["training"] and bool(replay["held_back"]) == (rank == 1)


def test_a_batch_that_runs_eagerly_adds_to_fp32_gradients(graphs):
    batches = [(torch.randn(size, 3, 32, 32), torch.arange(size)) for size in (2, 2, 2, 2, 2, 3)]
    moves = []
    for cuda_graph in (False, None):
        L.seed_everything(0, verbose=False)
        start = flat((module := harness.Classifier("simple_cnn")).parameters())
        options = {"precision": "bf16-master", "accumulate_grad_batches": 2, "benchmark": False, "max_epochs": 1}
        trainer = quiet_trainer(harness.Trainer, graphs, cuda_graph=cuda_graph, limit_val_batches=0, **options)
        trainer.fit(module, DataLoader(batches, None))
        moves.append(flat(module.parameters()) - start)
    assert trainer.summary["replay"]["training"]
    assert relative_error(*moves) < 1e-5


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
@pytest.mark.parametrize(("count", "replayed"), [(20, []), (100, ["net"])])
def test_an_evaluation_alone_is_traced_only_if_it_is_long(graphs, command, count, replayed):
    class Evaluated(habits.Plain):
        test_step = predict_step = habits.Plain.validation_step

    trainer = quiet_trainer(harness.Trainer, graphs)
    getattr(trainer, command)(module := Evaluated(), DataLoader(batches := habits.batches(count), None))
    assert trainer.summary["replay"]["evaluation"] == replayed
    assert relative_error(flat(module.seen), flat(map(module.cpu().eval().loss, batches))) < 1e-5
