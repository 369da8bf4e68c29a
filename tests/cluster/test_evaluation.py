"""Evaluation on several devices counts each sample once, whatever the module says to the other ranks."""

import itertools
from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler
from torchmetrics import CatMetric, MeanMetric, MetricCollection, R2Score, SpearmanCorrCoef

import harness
from harness.cluster.evaluation import Deal
from tests.helpers import quiet_trainer
from tests.run.processes import ended, free_port, in_new_process

RANKS = 3


def test_every_sample_is_dealt_once_in_batches_that_match_and_need_not_be_single():
    for samples, ranks, size in itertools.product(range(1, 70), (2, 3, 4, 8), (1, 2, 3, 4, 16)):
        if samples % ranks:
            deal = Deal.of(samples, ranks, size)
            parts = [deal.positions(rank) for rank in range(ranks)]
            counted = [*(even for even, _ in parts), *(last for _, last in parts[: deal.real])]
            assert sorted(itertools.chain(*counted)) == list(range(samples))
            assert {(len(even), len(last)) for even, last in parts} == {(deal.even, deal.last)} and deal.last <= size
            if size == 16 and samples > 2 * ranks and 1 not in (samples % size, -(-samples // ranks) % size):
                assert not deal.has_single


def numbers(count):
    return torch.arange(1.0, count + 1)


class Stream(IterableDataset):
    """The first rank has eight numbers, the second two, and the third none."""

    def __iter__(self):
        return iter(numbers(10).split([8, 2, 0])[torch.distributed.get_rank()])


class Talks(L.LightningModule):
    counts = (11, 2, 9, 14, 13, 7, 10)

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.means = torch.nn.ModuleList(MeanMetric() for _ in self.counts)
        self.seen = torch.nn.ModuleList(CatMetric() for _ in self.counts)
        self.scores = MetricCollection({"r2": R2Score(), "rank": SpearmanCorrCoef()})
        self.outputs = []

    def training_step(self, batch):
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def val_dataloader(self):
        shuffled = DistributedSampler(numbers(14), shuffle=True)
        return [
            DataLoader(numbers(11), 4),
            DataLoader(numbers(2), 4),
            DataLoader(numbers(9), 2),
            DataLoader(numbers(14), 3, sampler=shuffled),
            DataLoader(numbers(20), 5, sampler=SubsetRandomSampler(range(13), torch.Generator().manual_seed(0))),
            DataLoader(numbers(7)[:, None], None),
            DataLoader(Stream(), 2),
        ]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        assert self.all_gather(batch).shape == (RANKS, len(batch))
        self.trainer.strategy.reduce(batch.sum())
        self.log("mean", batch.square().mean(), on_step=True, on_epoch=True)
        self.log("synced", batch.square().mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("sum", batch.sum(), reduce_fx="sum", sync_dist=dataloader_idx == 6)
        self.log_dict({"max": -batch.min()}, reduce_fx="max")
        self.log("min", -batch.max(), reduce_fx=torch.min)
        if 2 in batch:
            self.log("rare", 5.0)
        self.seen[dataloader_idx].update(batch)
        self.means[dataloader_idx](batch)
        self.log("metric", self.means[dataloader_idx])
        if dataloader_idx == 0:
            self.scores(batch.sqrt() * 3, batch)  # it raises on a batch of one
            self.log_dict(self.scores)
            self.outputs.append(batch)

    def on_validation_epoch_end(self):
        self.all_gather(torch.cat(self.outputs))
        self.samples = [each.compute().reshape(-1).sort().values.tolist() for each in self.seen]
        for each in self.seen:
            each.reset()


def evaluate(rank):
    module = Talks()
    trainer = quiet_trainer(harness.Trainer, devices=RANKS, strategy="ddp", max_epochs=2)
    trainer.fit(module, DataLoader(numbers(6)))
    in_fit = {name: float(value) for name, value in trainer.callback_metrics.items()}
    step = float(trainer.logged_metrics["synced_step/dataloader_idx_1"])
    alone = {name: value for result in trainer.validate(module, verbose=False) for name, value in result.items()}
    torch.save((in_fit, alone, module.samples, step), f"{rank}.pt")


def test_three_ranks_log_what_one_would():
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(RANKS), "NODE_RANK": "0"}
    ranks = [in_new_process(partial(evaluate, rank), LOCAL_RANK=str(rank), **launcher) for rank in range(RANKS)]
    assert list(map(ended, ranks)) == [0] * RANKS
    expected = {"r2/dataloader_idx_0": R2Score()(numbers(11).sqrt() * 3, numbers(11)).item()}
    for index, count in enumerate(Talks.counts):
        squares = (count + 1) * (2 * count + 1) / 6
        figures = {"mean_epoch": squares, "synced_epoch": squares, "sum": count * (count + 1) / 2, "rare": 5}
        figures |= {"max": -1, "min": -count, "metric": (count + 1) / 2}
        expected |= {f"{name}/dataloader_idx_{index}": value for name, value in figures.items()}
    for rank in range(RANKS):
        *results, samples, step = torch.load(f"{rank}.pt")
        for result in results:
            assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert samples == [numbers(count).tolist() for count in Talks.counts]
        assert step == (1 + 4) / 2
