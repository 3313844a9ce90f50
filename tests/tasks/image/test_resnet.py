import re

import pytest
import torch
from torch import nn

from regrow.model.blocks import standard_copy
from regrow.tasks.image.config import ImageModelSection
from regrow.tasks.image.preprocessing import Preprocessing
from regrow.tasks.image.resnet import resnet, resnet_blocks

AS_THEY_ARE = Preprocessing(shape=(3, 32, 32))


def make(name, classes=10, **keys):
    return resnet(ImageModelSection(name=name, **keys), AS_THEY_ARE, classes)


@pytest.mark.parametrize(
    ("name", "classes", "published"),
    [
        ("resnet8", 10, 78_042),
        ("resnet20", 10, 272_474),
        ("resnet32", 10, 466_906),
        ("resnet44", 10, 661_338),
        ("resnet56", 10, 855_770),
        ("resnet18", 1000, 11_689_512),
        ("resnet34", 1000, 21_797_672),
        ("resnet50", 1000, 25_557_032),
        ("resnet101", 1000, 44_549_160),
        ("resnet152", 1000, 60_192_808),
        ("resnext50", 1000, 25_028_904),
    ],
)
def test_each_has_its_published_number_of_parameters_and_each_is_in_one_block(name, classes, published):
    with torch.device("meta"):
        model = make(name, classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == published
    assert list(nn.ModuleDict(resnet_blocks(model)).parameters()) == list(model.parameters())


def test_tensors_have_torchvisions_names_and_deep_layers_are_several_blocks():
    with torch.device("meta"):
        state, deep = make("resnext50").state_dict(), make("resnet101")
    names = ["conv1.weight", "layer2.0.conv2.weight", "layer4.0.downsample.1.running_var", "fc.weight"]
    assert [list(state[name].shape) for name in names] == [[64, 3, 7, 7], [256, 8, 3, 3], [2048], [10, 2048]]
    assert len(state) == 320
    assert list(resnet_blocks(deep)) == ["layer1", "layer2", "layer3a", "layer3b", "layer3c", "layer4"]


def their_name(name):
    name = re.sub(r"^layer(\d)\.", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers.", name)
    name = re.sub(r"\.(conv|bn)(\d)", lambda found: f".layer.{int(found[2]) - 1}.{found[1]}", name)
    name = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", name).replace("fc", "classifier.1")
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("resnet18", {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}), ("resnet50", {})],
)
def test_the_logits_are_those_of_transformers_resnet(name, theirs):
    from transformers import ResNetConfig, ResNetForImageClassification

    model, x = make(name), torch.randn(4, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    with torch.device("meta"):
        reference = ResNetForImageClassification(ResNetConfig(num_labels=10, **theirs))
    reference.load_state_dict({their_name(key): value for key, value in model.state_dict().items()}, assign=True)
    with torch.no_grad():
        expected = reference.eval()(x).logits
        torch.testing.assert_close(model.eval()(x), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(("norm", "kinds"), [("batch", {"BatchNorm2d"}), ("group", {"GroupNorm"}), ("none", set())])
def test_the_blocks_equal_the_model_and_hand_on_channels_last(norm, kinds):
    torch.manual_seed(0)
    model, pixels = make("resnet20", norm=norm), torch.rand(2, 3, 8, 8)
    assert {kind for module in model.modules() if "Norm" in (kind := type(module).__name__)} == {"Normalize", *kinds}
    value = pixels
    for block in resnet_blocks(model).values():
        value = standard_copy(block(value))
        assert value.ndim == 2 or value.is_contiguous(memory_format=torch.channels_last)
    assert value.equal(model(pixels))
    value.square().sum().backward()
    assert value.abs().max() < 10
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_the_momentum_is_that_of_every_batch_norm():
    assert {each.momentum for each in make("resnet8", norm_momentum=0.3).modules() if hasattr(each, "momentum")} == {
        0.3
    }
