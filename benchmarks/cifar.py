"""`cifar10-resnet8` against a plain PyTorch loop with the same recipe and the images in memory.

regrow has to come within 1.5 points of its accuracy and 1.1 times its time. Both clocks run from the first step to the
end of the last validation, so regrow's includes decoding the files in its first epoch, and the plain loop's does not.
"""

import argparse
import math
import tempfile
import time

import torch
import torch.nn.functional as F
from harness import machine_line, markdown_table
from torch import Tensor, nn

import regrow
from regrow.data.formats.labelled import relabelled
from regrow.tasks.image.data import ImageData
from regrow.tasks.image.preprocessing import Preprocessing
from regrow.tasks.image.sources import load_images
from regrow.tasks.recipes import resolve

RECIPE, MOST_POINTS, MOST_TIME = "cifar10-resnet8", 1.5, 1.1


def convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = convolution(inputs, outputs, 3, stride), convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def in_memory(config: regrow.Config) -> list[tuple[Tensor, Tensor]]:
    """Each split's standardised pixels `[N, 32, 32, 3]` and labels. Those for training have their border already."""
    train, val = load_images(config.data)
    parts = (ImageData(part, Preprocessing(shape=(3, 32, 32))) for part in (train, relabelled(val, train.classes)))
    (x, y), (val_x, val_y) = (part.fetch(torch.arange(len(part)), 0) for part in parts)
    std, mean = torch.std_mean(x.float(), (0, 2, 3))
    splits = (F.pad(x, [config.data.padding] * 4), y), (val_x, val_y)
    return [((pixels.permute(0, 2, 3, 1).contiguous() - mean) / std, labels) for pixels, labels in splits]


def plain_loop(config: regrow.Config, data: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """Accuracy and seconds, with each batch in one pass, channels-last, and augmented by a single gather."""
    (x, y), (val_x, val_y) = data
    torch.manual_seed(config.seed)
    stem, head = [convolution(3, 16, 3), nn.ReLU(True)], [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*stem, Unit(16, 16), Unit(16, 32), Unit(32, 64), *head).to(memory_format=torch.channels_last)
    settings, size, span = config.optimizer, config.batch.size, torch.arange(32)
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [each for each in model.parameters() if each.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=settings.nesterov, fused=True)
    per_epoch = math.ceil(len(y) / size)
    total = config.train.total_steps(per_epoch)
    warmup = math.ceil(0.05 * total)

    def rate(step: int) -> float:
        decay = (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
        return (step + 1) / (warmup + 1) if step < warmup else decay

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    started = time.perf_counter()
    for step in range(total):
        if step % per_epoch == 0:
            batches = iter(torch.randperm(len(y)).split(size))
        chosen = next(batches)
        top, left = torch.randint(2 * config.data.padding + 1, (2, len(chosen), 1))
        columns = left + torch.where(torch.rand(len(chosen), 1) < 0.5, span, span.flip(0))
        images = x[chosen[:, None, None], (top + span)[:, :, None], columns[:, None]]
        F.cross_entropy(model(images.permute(0, 3, 1, 2)), y[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.eval()
    with torch.no_grad():
        predicted = torch.cat([model(part.permute(0, 3, 1, 2)).argmax(1) for part in val_x.split(size)])
    return (predicted == val_y).float().mean().item(), time.perf_counter() - started


def with_regrow(settings: dict) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        result = regrow.train(RECIPE, {**settings, "out": out})
    return result["val"]["accuracy"], result["time_to_train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10 in any form that data.path takes; without it, it is downloaded")
    parser.add_argument("--epochs", type=float, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    settings = {"data.path": options.data, "train.epochs": options.epochs, "compute.threads": options.threads}
    settings |= {"eval.every": None, "log.level": "warning", "log.progress": False, "compute.device": "cpu"}
    data = in_memory(resolve(RECIPE, settings).config)
    torch.set_num_threads(options.threads)
    runs: dict[str, list[tuple[float, float]]] = {"plain PyTorch": [], "regrow": []}
    for seed in options.seeds:
        runs["plain PyTorch"].append(plain_loop(resolve(RECIPE, settings | {"seed": seed}).config, data))
        runs["regrow"].append(with_regrow(settings | {"seed": seed}))

    means = {name: torch.tensor(each).mean(0).tolist() for name, each in runs.items()}
    (plain_accuracy, plain_seconds), (accuracy, seconds) = means.values()
    rows = [[name, f"{score:.2%}", f"{t:.1f}", f"{t / plain_seconds:.2f}x"] for name, (score, t) in means.items()]
    print(machine_line(), markdown_table(["trainer", "top-1", "seconds", "time against plain"], rows), sep="\n\n")
    if 100 * (plain_accuracy - accuracy) > MOST_POINTS:
        raise SystemExit(f"regrow is more than {MOST_POINTS} points behind the plain loop")
    if seconds > MOST_TIME * plain_seconds:
        raise SystemExit(f"regrow takes more than {MOST_TIME} times as long as the plain loop")


if __name__ == "__main__":
    main()
