"""Image classifiers of the transformers library: their preprocessing, and their layers as blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from regrow.base.deferred import on_demand
from regrow.base.errors import InputError
from regrow.config.sparsity import SparsitySection
from regrow.model.hub.origin import Origin
from regrow.tasks.image.inputs import Normalize
from regrow.tasks.image.preprocessing import Preprocessing

_LAYERS_IN_A_BLOCK = 4


def processor_of(origin: Origin) -> Any:
    if origin.read("preprocessor_config.json") is None:
        raise InputError(
            f"{origin.label} has no preprocessor_config.json; give an image classifier that was saved together with "
            "its image processor"
        )
    return origin.load("AutoImageProcessor")


def preprocessing_of(processor: Any) -> Preprocessing:
    """What an image processor does, measured on test cards, since each family gives its settings other meanings."""

    def processed(card: np.ndarray) -> np.ndarray:
        return np.asarray(processor(Image.fromarray(card), return_tensors="pt")["pixel_values"][0].double())

    black, white = (processed(np.full((256, 256, 3), level, np.uint8)) for level in (0, 255))
    channels, height, width = black.shape
    zero, std = black.mean((1, 2)), 255 / (white - black).mean((1, 2))

    # Twice as wide as high: red grows from left to right, and green from top to bottom.
    card = np.zeros((1024, 2048, 3), np.uint8)
    card[..., 0], card[..., 1] = np.arange(256).repeat(8), np.arange(256).repeat(4)[:, None]
    seen = (processed(card) - zero[:, None, None]) * std[:, None, None] / 256
    bgr = seen[0].mean() < seen[2].mean()
    down, across = _span(seen[1].mean(1)), _span(seen[2 if bgr else 0].mean(0))
    return Preprocessing(
        shape=(channels, height, width),
        mean=tuple((-zero * std).round(4)),
        std=tuple(std.round(4)),
        center_crop=height / round(height / down),
        stretch=bool(across > 0.75 * down and seen.shape == black.shape),
        resample=Image.Resampling(int(getattr(processor, "resample", None) or 0)),
        bgr=bool(bgr),
    )


def hub_model(
    origin: Origin, classes: Sequence[str], preprocessing: Preprocessing, sparsity: SparsitySection | None
) -> Any:
    """The transformers model itself, so that its tensors keep their names, but from pixels to logits."""
    config = origin.config()
    config.id2label, config.label2id = dict(enumerate(classes)), {name: index for index, name in enumerate(classes)}
    model = origin.model("AutoModelForImageClassification", config, sparsity)
    model.normalize = Normalize(preprocessing, channels_last=True)
    model.register_forward_pre_hook(_normalized)
    model.register_forward_hook(_logits)
    return model


def require_input_size(model: Any, preprocessing: Preprocessing) -> None:
    """Most transformers take only the size that they were trained on, and convolutions take any."""
    try:
        with torch.no_grad(), on_demand(model):
            model(torch.zeros(1, *preprocessing.shape))
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the pretrained model cannot take this data.size ({error!s:.200}); leave it out") from None


def head_of(model: Any) -> tuple[str, ...]:
    """The layers that give the logits."""
    body = f"{model.base_model_prefix}."
    return tuple(
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and not name.startswith(body)
    )


class FirstToken(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, 0]


def hub_blocks(model: Any) -> dict[str, nn.Module] | None:
    """`stem`, `stage1`, `stage2`, ... and `head`. A model of any other family is one block."""
    body, size = model.base_model, _LAYERS_IN_A_BLOCK
    match model.config.model_type:
        case "resnet":
            stem, layers, size, head = body.embedder, body.encoder.stages, 1, [body.pooler]
        case "mobilenet_v2":
            stem, layers, head = body.conv_stem, body.layer, [body.conv_1x1, body.pooler, nn.Flatten(), model.dropout]
        case "efficientnet":
            top = [body.encoder.top_conv, body.encoder.top_bn, body.encoder.top_activation, body.pooler]
            stem, layers, head = body.embeddings, body.encoder.blocks, [*top, nn.Flatten(), model.dropout]
        case "vit":
            layers = body.encoder.layer if hasattr(body, "encoder") else body.layers  # moved after transformers 5.0
            stem, head = body.embeddings, [body.layernorm, FirstToken()]
        case _:
            return None
    starts = enumerate(range(0, len(layers), size), start=1)
    stages = {f"stage{number}": nn.Sequential(*layers[start : start + size]) for number, start in starts}
    return {"stem": nn.Sequential(model.normalize, stem), **stages, "head": nn.Sequential(*head, model.classifier)}


def _span(ramp: np.ndarray) -> float:
    """How much of a ramp from 0 to 1 these samples cover."""
    return float(np.polyfit(np.arange(len(ramp)), ramp, 1)[0]) * len(ramp)


def _normalized(model: Any, inputs: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple(map(model.normalize, inputs))


def _logits(model: Any, inputs: tuple[Any, ...], output: Any) -> Any:
    """Called with `pixel_values` as a keyword, as a pipeline does, it is the plain transformers model."""
    return output.logits if inputs else output
