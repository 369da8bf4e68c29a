"""With no flags, a user's module is replayed and ends as it does in eager training."""

import gc
import weakref

import lightning as L
import pytest
import torch

import harness
from harness.graphs.captured import Run
from harness.graphs.segment import Segment
from tests.graphs import blind_spots, habits
from tests.helpers import fitted, flat, relative_error


def train(kind, habit, device, **options):
    return fitted(kind, habit, device, max_epochs=2, **dict(habit.trainer_options), **options)


def assert_alike(ours, reference, tolerance):
    for actual, expected in ((ours.state_dict(), reference.state_dict()), (ours.seen, reference.seen)):
        assert relative_error(flat(actual), flat(expected)) < tolerance
    counts = [[int(each) for each in (*m.seen, *m.buffers()) if each.dtype == torch.long] for m in (ours, reference)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("habit", habits.HABITS + blind_spots.HABITS)
def test_a_habit_gives_stock_lightnings_result(graphs, habit):
    ours = train(harness.Trainer, habit, graphs)
    assert_alike(ours, train(L.Trainer, habit, graphs), 2e-5)
    assert bool(ours.trainer.summary["replay"]["training"]) == habit.replayed, ours.trainer.summary["replay"]


@pytest.mark.parametrize(
    ("habit", "parts"),
    [
        (blind_spots.WarnsOnce, ["net"]),
        (blind_spots.CachesADraw, ["net"]),
        (blind_spots.RebindsItsForward, ["forward", "net"]),
        (blind_spots.KeepsABoundedQueue, ["net.blocks.0", "net.blocks.1"]),
        (blind_spots.SavesAWeightForBackward, ["net"]),
    ],
)
def test_a_blind_spot_costs_only_the_replay_that_it_must(graphs, habit, parts):
    assert train(harness.Trainer, habit, graphs).trainer.summary["replay"]["training"] == parts


@pytest.mark.parametrize("habit", [habits.ManyShapes, habits.CheckpointsManyShapes, habits.RecursForAnyLength])
def test_one_trace_serves_every_shape_that_recurs(graphs, habit, monkeypatch):
    traces, build = [], Segment.__init__
    monkeypatch.setattr(Segment, "__init__", lambda self, *given: traces.append(self) or build(self, *given))
    monkeypatch.setattr(habit, "change", lambda self: None)
    fitted(harness.Trainer, habit, graphs, max_epochs=3, limit_val_batches=0)
    assert len(traces) == 1 and traces[0].replays > 20


ON_WORKING_COPIES = """
Accumulates CallsTwice EditsGradients FeedsAConvolution Gan HooksAGradient PenalisesGradientsLater RebindsData
BalancesLosses ReadsGradientsAfterTheStep ReplacesALayer TiesWeights ViewsFeatureMaps WritesThroughData
"""


@pytest.mark.parametrize(
    "habit",
    [
        pytest.param(each, marks=[] if each.__name__ in ON_WORKING_COPIES.split() else pytest.mark.gpu)
        for each in habits.HABITS
    ],
)
def test_a_habit_in_a_master_mode_gives_the_eager_result(graphs, habit):
    options = {"precision": "bf16-master"} if graphs == "cpu" else {"precision": "16-master", "loss_scale": 256}
    ours = train(harness.Trainer, habit, graphs, **options)
    assert_alike(ours, train(harness.Trainer, habit, graphs, cuda_graph=False, **options), 3e-3)
    assert bool(ours.trainer.summary["replay"]["training"]) == habit.replayed, ours.trainer.summary["replay"]


@pytest.mark.parametrize("first_step", [0, 9], ids=["always", "later"])
def test_a_weak_penalty_on_the_weights_is_not_rounded_away(graphs, first_step):
    class Penalised(habits.Plain):
        def training_step(self, batch, batch_idx):
            if self.global_step < first_step:
                return self.loss(batch)
            return 1e-5 * sum(param.square().sum() for param in self.parameters()) + self.loss(batch)

    ours = train(harness.Trainer, Penalised, graphs, precision="bf16-master")
    assert_alike(ours, train(harness.Trainer, Penalised, graphs, precision="bf16-master", cuda_graph=False), 1e-6)
    assert ours.trainer.summary["replay"]["training"]


@pytest.mark.parametrize("habit", [habits.CallsTwice, habits.Accumulates])
def test_gradients_that_add_up_stay_in_place_so_that_the_update_is_replayed(graphs, habit):
    class Watched(habit):
        def on_before_optimizer_step(self, optimizer):
            kept.append(self.net.first.weight.grad.untyped_storage()._cdata)
            ballast.append(torch.empty_like(self.net.first.weight))

    kept, ballast = [], []
    train(harness.Trainer, Watched, graphs, limit_val_batches=0)
    assert len(set(kept[-4:])) == 1


def test_gradients_that_nothing_adds_to_stay_in_half_precision(graphs):
    module = train(harness.Trainer, habits.Plain, graphs, precision="bf16-master")
    assert module.trainer.precision_plugin.gradients_may_stay_narrow


def test_the_warm_up_does_not_copy_an_activation_that_the_network_hands_out(graphs, monkeypatch):
    computed, seen, run = [], [], Run.__init__

    def spy(self, function, inputs):
        run(self, function, inputs)
        computed.extend([] if len(computed) + len(seen) else [{each.data_ptr() for each in self.outputs}])

    class HandsOut(habits.Net):
        def forward(self, x):
            hidden = self.hidden(x)
            return self.last(hidden), hidden

    class Watches(habits.Plain):
        network = HandsOut

        def loss(self, batch):
            result, hidden = self.net(batch[0])
            if computed:
                seen.append(hidden.data_ptr() in computed.pop())
            return (result - batch[1]).square().mean()

    monkeypatch.setattr(Run, "__init__", spy)
    module = train(harness.Trainer, Watches, graphs, limit_val_batches=0)
    assert module.trainer.summary["replay"]["training"] == ["net"]
    assert seen == [True]


@pytest.mark.parametrize("habit", [habits.Plain, habits.BranchesOnValues, habits.HasMetricsAndOwnForward])
@pytest.mark.parametrize("device", ["cpu"])
def test_a_traced_run_is_freed_once_its_caller_lets_go(graphs, habit):
    module = train(harness.Trainer, habit, graphs)
    assert module.trainer.summary["replay"]["training"]
    held = [weakref.ref(each) for each in (module, module.trainer, *module.parameters())]
    del module
    gc.collect()
    assert not [each for each in held if each() is not None]
