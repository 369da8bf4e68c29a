"""Recomputed blocks give the results of a run that keeps its activations, eagerly and replayed."""

from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torchvision
from torch import nn

import harness
from harness.errors import InputError
from harness.memory.recompute import find_blocks
from tests.graphs import habits
from tests.graphs.conftest import graphs  # noqa: F401
from tests.helpers import fitted, flat, relative_error


class Block(habits.Net):
    """It has dropout and BatchNorm."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x, *, scale=1.0):
        return x + scale * super().forward(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x, scale=0.5)
        return self.head(x)


class Stacked(habits.Plain):
    network = Stack


class Spectral(Stacked):
    """A weight is divided by what its buffers come to hold. A trace cannot rebind those inside a checkpoint."""

    replayed = False

    def __init__(self):
        super().__init__()
        for block in self.net.blocks:
            nn.utils.parametrizations.spectral_norm(block.last)


def chain():
    layers = [[nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()] for _ in range(4)]
    return nn.Sequential(*sum(layers, []), nn.Linear(8, 2))  # noqa: RUF017


class Chained(habits.Plain):
    network = staticmethod(chain)


class Dense(nn.Module):
    """Its first blocks get a list that grows afterwards. The others overwrite their input, which is then used again."""

    class Joins(nn.Sequential):
        def forward(self, features):
            return super().forward(sum(features))

    def __init__(self):
        super().__init__()
        self.joins = nn.ModuleList(self.Joins(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))
        self.writes = nn.ModuleList(
            nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)
        )

    def forward(self, x):
        features = [x]
        for block in self.joins:
            features.append(block(features))
        x = features[-1] * 2
        for block in self.writes:
            x = block(x) + x
        return x[:, :2]


class Tangled(habits.Plain):
    network = Dense


class Caching(nn.Module):
    """Each block adds to an object that it is given and reads it back, as attention does with a cache of keys."""

    class Appends(nn.Sequential):
        def forward(self, x, cache):
            cache.keys.append(super().forward(x))
            return torch.stack(cache.keys).mean(0).tanh()

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Appends(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x):
        cache = SimpleNamespace(keys=[])
        for block in self.blocks:
            x = block(x, cache)
        return x[:, :2]


class Cached(habits.Plain):
    network, replayed = Caching, False


def assert_alike(ours, stock, tolerance=2e-5):
    assert relative_error(flat(ours.state_dict()), flat(stock.state_dict())) < tolerance
    counts = [[int(each) for each in module.buffers() if each.dtype == torch.long] for module in (ours, stock)]
    assert counts[0] == counts[1] and list(ours.state_dict()) == list(stock.state_dict())
    assert not any("forward" in vars(part) for part in ours.modules())


@pytest.mark.parametrize("cuda_graph", [False, None], ids=["eager", "replayed"])
@pytest.mark.parametrize("kind", [Stacked, Spectral, Cached, Chained, Tangled])
def test_gradients_dropout_and_buffers_are_those_of_a_run_without_it(graphs, kind, cuda_graph):  # noqa: F811
    ours = fitted(harness.Trainer, kind, graphs, max_epochs=1, recompute=True, cuda_graph=cuda_graph)
    assert_alike(ours, fitted(L.Trainer, kind, graphs, max_epochs=1))
    assert ours.trainer.summary["replay"]["training"] == (["net"] if cuda_graph is None and kind.replayed else [])


def test_pieces_are_replayed_too(graphs):  # noqa: F811
    options = {"max_epochs": 1, "micro_batch": 3, "precision": "bf16-master"}
    ours = fitted(harness.Trainer, Stacked, graphs, recompute=True, **options)
    assert_alike(ours, fitted(harness.Trainer, Stacked, graphs, cuda_graph=False, **options), 5e-3)
    assert ours.trainer.summary["replay"]["training"] == ["net"]


def test_only_the_blocks_that_are_named_run_twice_and_they_keep_less():
    class Counts(Stacked):
        def on_train_start(self):
            self.calls, self.saved = [], []
            for number, block in enumerate(self.net.blocks):
                block.first.register_forward_hook(lambda *_, number=number: self.calls.append(number))

        def training_step(self, batch):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: self.saved.append(x.numel()) or x, lambda x: x):
                return self.loss(batch)

    runs = [fitted(harness.Trainer, Counts, max_steps=1, recompute=each) for each in (False, "net.blocks.1", "net.bl*")]
    assert [each.calls for each in runs] == [[0, 1], [0, 1, 1], [0, 1, 1, 0]]
    assert sum(runs[0].saved) > sum(runs[1].saved) > 2 * sum(runs[2].saved)
    assert runs[2].trainer.summary["recompute"] == ["net.blocks.0", "net.blocks.1"]


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("resnet18", "BasicBlock", 8),
        ("efficientnet_b0", "MBConv", 16),
        ("convnext_tiny", "CNBlock", 18),
        ("vit_b_32", "EncoderBlock", 12),
        ("shufflenet_v2_x0_5", "InvertedResidual", 16),
        ("densenet121", "_DenseLayer", 58),
    ],
)
def test_the_blocks_of_published_networks_are_found(name, kind, count):
    with torch.device("meta"):
        blocks = find_blocks(torchvision.models.get_model(name))
    assert [type(block).__name__ for block in blocks] == [kind] * count


@pytest.mark.parametrize(
    ("recompute", "message"), [(True, "found no block"), ("net.frist", "Did you mean 'net.first'")]
)
def test_nothing_to_recompute_is_refused(recompute, message):
    with pytest.raises(InputError, match=message):
        fitted(harness.Trainer, habits.Plain, max_steps=1, recompute=recompute)
