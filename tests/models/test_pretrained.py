"""Pretrained networks, from weights on the disk."""

import json
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

from harness.errors import InputError
from harness.models.catalogue import find_network


def saved_by_timm(folder="weights", architecture="test_resnet", classes=4, side=16):
    network = timm.create_model(architecture, num_classes=classes)
    settings = network.pretrained_cfg | {"input_size": [3, side, side], "mean": [0.1, 0.2, 0.3], "std": [0.4] * 3}
    Path(folder).mkdir()
    config = {"architecture": architecture, "num_classes": classes, "pretrained_cfg": settings}
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), Path(folder, "model.safetensors"))
    return network.state_dict()


def differing(network, trained):
    return {name for name, value in network.state_dict().items() if not torch.equal(value, trained[name])}


@pytest.mark.parametrize("classes", [3, 4])
def test_timm_keeps_the_backbone_and_gives_a_new_head(classes):
    trained = saved_by_timm("My Weights")
    found = find_network("timm:local-dir:My Weights", pretrained=True)
    assert found.name == f"timm:local-dir:{Path('My Weights').resolve()}"
    assert (found.input_shape, found.normalisation) == ((3, 16, 16), ((0.1, 0.2, 0.3), (0.4, 0.4, 0.4)))
    assert differing(found.build(classes), trained) == {"fc.weight", "fc.bias"}


def test_a_transformer_is_built_for_the_size_of_the_images():
    network = find_network("timm:test_vit").make(5, (32, 48))
    assert network(torch.zeros(1, 3, 32, 48)).shape == (1, 5)


@pytest.mark.parametrize("classes", [3, 1000])
def test_torchvision_keeps_the_backbone_and_gives_a_new_head(classes, monkeypatch):
    trained = {name: value + 1 for name, value in models.squeezenet1_1().state_dict().items()}
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: trained)
    found = find_network("torchvision:squeezenet1_1", pretrained=True)
    assert found.normalisation == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert differing(found.build(classes), trained) == {"classifier.1.weight", "classifier.1.bias"}
    assert find_network("torchvision:squeezenet1_1").normalisation is None


def test_torchvisions_transformer_takes_its_positions_to_another_size(monkeypatch):
    def small(name, weights=None, num_classes=1000, image_size=224):
        network = models.VisionTransformer(image_size, 16, 1, 1, 4, 4, num_classes=num_classes)
        if weights:
            network.encoder.pos_embedding.data[0] = torch.tensor([7.0] + [3.0] * 196)[:, None]
        return network

    monkeypatch.setattr(models, "get_model", small)
    found = find_network("torchvision:vit_b_16", pretrained=True)
    assert found.make(2, (32, 32)).encoder.pos_embedding[0, :, 0].tolist() == pytest.approx([7, 3, 3, 3, 3])
    with pytest.raises(InputError, match="multiple of 16, not 32×48"):
        found.make(2, (32, 48))


def test_what_cannot_be_had_is_explained(monkeypatch):
    with pytest.raises(InputError, match=r"Did you mean 'timm:resnet18\.a1_in1k'"):
        find_network("timm:resnet18.a1_in1")
    with pytest.raises(InputError, match="vgg16 has no pretrained weights"):
        find_network("vgg16", pretrained=True)
    saved_by_timm()
    Path("weights/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"Cannot load timm:local-dir:.*--init_from"):
        find_network("timm:local-dir:weights", pretrained=True).build(2)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        find_network("timm:resnet18")


def test_a_network_that_checks_the_version_of_its_weights_loads_them(monkeypatch):
    trained = models.mnasnet0_5().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: trained)
    network = find_network("torchvision:mnasnet0_5", pretrained=True).make(3, (32, 32), {"dropout": 0.7})
    assert (
        differing(network, trained) == {"classifier.1.weight", "classifier.1.bias"} and network.classifier[0].p == 0.7
    )


def test_arguments_that_the_weights_do_not_fit_are_refused(monkeypatch):
    trained = models.mobilenet_v2().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *args, **kwargs: trained)
    with pytest.raises(InputError, match="does not fit"):
        find_network("torchvision:mobilenet_v2", pretrained=True).make(3, (32, 32), {"width_mult": 0.5})


def test_each_network_brings_its_interpolation():
    names = ("timm:resnet18.a1_in1k", "torchvision:efficientnet_b0", "torchvision:resnet18")
    assert [find_network(name, pretrained=True).interpolation for name in names] == ["bicubic", "bicubic", "bilinear"]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("torchvision:convnext_tiny", {"stochastic_depth": 0.1}, "Did you mean 'stochastic_depth_prob'"),
        ("timm:test_resnet", {"depth": 3}, "depth.*Check --model.kwargs"),
        ("timm:test_resnet", {"num_classes": 3}, "Use --model.num_classes"),
        ("timm:test_resnet", {"drop_rate:0.1": None}, "a space after each colon"),
        ("vgg16", {"width": 3}, "takes none"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(name, kwargs, message):
    with pytest.raises(InputError, match=message):
        find_network(name).make(2, (32, 32), kwargs)
