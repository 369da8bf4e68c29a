"""MasterWeights in a plain PyTorch loop."""

import copy

import pytest
import torch
from torch import nn

from harness import FusedAdam, MasterWeights
from tests.helpers import flat, relative_error


def network(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6))
    model[4].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model.to(device)


def loss_of(model, step):
    inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(step)).to(model[0].weight.device)
    return nn.functional.mse_loss(model(inputs), inputs)


def train(model, wrapper, steps):
    for step in steps:
        wrapper.zero_grad()
        wrapper.backward(loss_of(model, step))
        wrapper.step()


OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, 0.9),
    "dampened": lambda groups: torch.optim.SGD(groups, 0.05, 0.9, dampening=0.5),
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.01, eps=1e-4),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, 0.05, initial_accumulator_value=0.1),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, 0.001, eps=1e-3),
    "fused_adam": lambda groups: FusedAdam(groups, 0.01, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_follows_fp32_training_with_groups_ties_and_a_schedule(device, name):
    results = []
    for half in (False, True):
        model = network(device)
        start = flat(model.state_dict())
        groups = [{"params": model[:2].parameters(), "weight_decay": 0.1}, {"params": model[2:].parameters()}]
        optimizer = OPTIMIZERS[name](groups)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        wrapper = MasterWeights(model, optimizer, loss_scale=128) if half else optimizer
        for step in range(8):
            wrapper.zero_grad()
            for part in range(2):
                (wrapper.backward if half else torch.Tensor.backward)(loss_of(model, 2 * step + part))
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            wrapper.step()
            schedule.step()
        results.append(flat(wrapper.model_state_dict() if half else model.state_dict()) - start)
    assert relative_error(results[1], results[0]) < 5e-3
    assert [layer.weight.dtype for layer in model[:4]] == [torch.float16, torch.float32] * 2
    assert model[4].weight is model[2].weight
    assert torch.equal(wrapper.model_state_dict()["0.bias"], network("cpu")[0].bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_updates_too_small_for_the_weight_add_up(device, dtype):
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    wrapper = MasterWeights(model, torch.optim.SGD(model.parameters(), 1e-4), dtype, loss_scale=128)
    seen = []
    for _ in range(100):
        wrapper.zero_grad()
        wrapper.backward(model(torch.ones(1, device=device)).sum())
        wrapper.step()
        seen.append(model.weight.item())
    assert seen[0] == 1
    assert wrapper.model_state_dict()["weight"].item() == pytest.approx(0.99, abs=5e-6)
    assert seen[-1] == torch.tensor(0.99).to(dtype).item()


@pytest.mark.parametrize("name", ["sgd", "adamw", "rmsprop", "fused_adam"])
@pytest.mark.parametrize(("scale", "after"), [(128, 128), ("dynamic", 2**15)])
def test_an_overflow_on_the_first_step_leaves_no_trace(device, name, scale, after):
    results = []
    for overflow in (False, True):
        model = network(device)
        wrapper = MasterWeights(model, OPTIMIZERS[name](model.parameters()), loss_scale=scale if overflow else after)
        if overflow:
            wrapper.backward(loss_of(model, 0) * torch.inf)
            nn.utils.clip_grad_value_(model.parameters(), 1)
            wrapper.step()
        train(model, wrapper, range(3))
        results.append(flat(map(wrapper.model_state_dict().get, dict(model.named_parameters()))))
    assert (wrapper.skipped_steps, wrapper.loss_scale) == (1, after)
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["adamw", "fused_adam"])
def test_saved_state_resumes_exactly(device, name):
    models = [network(device), network(device)]
    whole, resumed = (MasterWeights(model, OPTIMIZERS[name](model.parameters())) for model in models)
    train(models[0], whole, range(3))
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    models[1].load_state_dict(models[0].state_dict())
    for model, wrapper in zip(models, (whole, resumed), strict=True):
        train(model, wrapper, range(3, 6))
    assert torch.equal(flat(whole.model_state_dict()), flat(resumed.model_state_dict()))
    assert resumed.optimizer.state[models[1][0].weight]["exp_avg_sq"].dtype == torch.float32


def test_weights_edited_between_steps_are_kept(device):
    model = network(device)
    wrapper = MasterWeights(model, torch.optim.SGD(model.parameters(), 1e-6), loss_scale=1)
    train(model, wrapper, range(1))
    model[0].weight.data.clamp_(-0.01, 0.01)
    train(model, wrapper, range(1))
    assert model[0].weight.abs().max() < 0.0101
