"""A network of each family fits, resumes, predicts and exports. HARNESS_TEST_FAMILIES=1 runs all of them."""

import csv
import os
from pathlib import Path

import pytest

from tests.helpers import RUN, cli, summary, write_images

TORCHVISION = """
alexnet:64 convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3:299
maxvit_t:224 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11 vit_b_32 wide_resnet50_2
"""
TIMM = """
test_vit beit_base_patch16_224 coatnet_pico_rw_224:224 convmixer_768_32 convnextv2_atto cspresnet50
deit_tiny_distilled_patch16_224 dla34 edgenext_xx_small efficientformerv2_s0:64 efficientvit_b0
eva02_tiny_patch14_224:28 fastvit_t8 ghostnet_050 lcnet_035 levit_128s:64 mobilenetv4_conv_small_035 mobilevit_xxs:64
poolformer_s12 pvt_v2_b0 repvgg_a0 resmlp_12_224 resnest14d rexnet_100 test_nfnet tiny_vit_5m_224 xcit_nano_12_p16_224
"""
NAMES = [
    f"{library}:{name}" for library, names in (("timm", TIMM), ("torchvision", TORCHVISION)) for name in names.split()
]
QUICK = ["timm:test_vit"]


@pytest.mark.parametrize("name", NAMES if os.environ.get("HARNESS_TEST_FAMILIES") else QUICK)
def test_a_family_goes_from_a_folder_to_a_file(name):
    library, network, side, *_ = [*name.split(":"), "32"]
    write_images("pets", count=3)
    options = f"--data pets --data.image_size {side} --data.num_workers 0 --batch_size 2 --lr 1e-4"
    options += " --trainer.gradient_clip_val 1"  # BatchNorm over two values makes the gradients explode
    assert cli(f"fit --model {library}:{network} {options} --trainer.max_steps 2") == 0
    assert cli(f"fit --resume {RUN} --trainer.max_steps 3") == 0 and summary()["steps"] == 3
    suffix = os.environ.get("HARNESS_TEST_FORMAT", "pt2")
    assert (
        cli(f"predict --resume {RUN} --data pets --out run.csv")
        == cli(f"export --resume {RUN} --out net.{suffix}")
        == 0
    )
    assert cli(f"predict --exported net.{suffix} --data pets --data.num_workers 0 --out file.csv") == 0
    from_run, from_file = (
        [float(row["p_cat"]) for row in csv.DictReader(Path(path).read_text("utf-8-sig").splitlines())]
        for path in ("run.csv", "file.csv")
    )
    assert len(from_run) == 6 and from_file == pytest.approx(from_run, abs=1e-3)
    (RUN / "checkpoints/last.ckpt").unlink()  # together they would fill a small disk
    Path(f"net.{suffix}").unlink()
