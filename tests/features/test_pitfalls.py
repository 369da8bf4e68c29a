"""What stock Lightning loses in silence is named."""

import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging

import harness
from tests.helpers import fitted
from tests.run.subjects import Averaged, EndsShort
from tests.subjects import Regression


class StepsRaw(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().optimizer.step()
        self.zero_grad()


@pytest.mark.parametrize(
    ("module", "said", "steps"),
    [(StepsRaw, "saves nothing", 36), (Averaged, "were replaced", 36), (EndsShort, "ended after 5 of the 12", 15)],
)
def test_it_is_named_once(module, said, steps):
    summary = fitted(harness.Trainer, module, max_epochs=3, enable_checkpointing=True).trainer.summary
    assert [said in text for text in summary["notices"]] == [True] and summary["steps"] == steps


def test_an_average_that_is_saved_and_an_early_end_are_not():
    options = {"max_steps": 15, "enable_checkpointing": True}
    for more in ({"callbacks": EMAWeightAveraging(decay=0.5)}, {"ema": 0.5}):
        assert not fitted(harness.Trainer, Regression, **options | more).trainer.summary["notices"]
