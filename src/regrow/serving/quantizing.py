"""Choosing which layers become int8: all of them, but for those that would spoil the validation scores."""

import copy
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.seeding import generator_at
from regrow.base.task import Task
from regrow.base.wording import listed
from regrow.config.schema import Config
from regrow.model.blocks import evaluating
from regrow.model.hub.fused.forward import fuse
from regrow.model.hub.origin import is_transformers, quietly
from regrow.model.metric_sums import scores
from regrow.serving.scoring import micro_batches, score, sums_of
from regrow.sparse.packing import Packed, pack, quantizable, unpack
from regrow.training.goal import Goal

_MOST_SCORED, _MOST_RANKED = 5000, 4  # samples; micro-batches
_LOSS_RISE, _SCORE_FALL = 0.01, 0.003  # shares
_LEAST_LOSS_RISE = 0.005
_MOST_OUTLIERS, _OUTLYING = 8, 8

log = logging.getLogger("regrow")


class Choice(NamedTuple):
    packed: Packed
    scores: dict[str, Any]
    floats: list[str]


def all_in_int8(model: nn.Module) -> Packed:
    return pack(model, [name for group in quantizable(model) for name in group], _outliers(model))


def checked_int8(task: Task, config: Config) -> Choice:
    """While the scores are spoilt, the 1, 2, 4, ... layers that change the loss most stay in floating point."""
    groups, outliers = quantizable(task.model), _outliers(task.model)
    micros = micro_batches(task, config, _MOST_SCORED)

    def packed_with(int8: Collection[Sequence[str]]) -> Packed:
        return pack(task.model, [name for group in int8 for name in group], outliers)

    before = score(_as_shipped(task, packed_with([])), config, micros)
    goal, kept = Goal.of(config.eval, task.score, before), 0
    while True:
        packed = packed_with(groups[kept:])
        after = score(_as_shipped(task, packed), config, micros) if kept < len(groups) else before
        if not _is_spoilt(before, after, goal):
            break
        if not kept:
            log.info("int8 takes the %s. Looking for the layers that spoil it.", _change(before, after, goal))
            few = micros[:: -(-len(micros) // _MOST_RANKED)]
            plain = _losses(_as_shipped(task, packed_with([])), config, few)
            groups.sort(
                key=lambda group: -_distance(plain, _losses(_as_shipped(task, packed_with([group])), config, few))
            )
        kept = max(2 * kept, 1)
    floats = [name for group in groups[:kept] for name in group]
    log.info("int8%s takes the %s.", f", but for {listed(floats)}," if floats else "", _change(before, after, goal))
    return Choice(packed, {"run": before, "folder": after}, floats)


def _as_shipped(task: Task, packed: Packed) -> Task:
    model, blocks = copy.deepcopy((task.model, task.blocks))
    unpack(model, packed)
    fuse(model)
    return replace(task, model=model, blocks=blocks)


def _is_spoilt(before: Mapping[str, float], after: Mapping[str, float], goal: Goal) -> bool:
    """A score may also lose one sample's worth, so that a small validation set does not decide by chance."""
    old, new = before.get("loss", math.nan), after.get("loss", math.nan)
    if math.isfinite(old) and not new <= old + _LOSS_RISE * abs(old) + _LEAST_LOSS_RISE:
        return True
    old, new = goal.merit({"val": before}), goal.merit({"val": after})
    return goal.higher_is_better and new < old - abs(old) * (_SCORE_FALL + 1.5 / max(before["count"], 1))


def _change(before: Mapping[str, float], after: Mapping[str, float], goal: Goal) -> str:
    names = [name for name in dict.fromkeys([goal.metric, "loss"]) if name in before and name in after]
    return " and the ".join(f"{name} from {before[name]:.5g} to {after[name]:.5g}" for name in names)


def _losses(task: Task, config: Config, micros: Sequence[int]) -> list[float]:
    return [scores(sums).get("loss", 0.0) for sums in sums_of(task, config, micros)]


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    distance = math.dist(first, second)
    return math.inf if math.isnan(distance) else distance


def _outliers(model: Any) -> dict[str, Tensor]:
    """The inputs of a language model's output layer that are many times the size of the others, on any text.

    In GPT-2 three of them would take nearly all the 255 steps. Made-up tokens find them, so this needs no data.
    """
    head = model.get_output_embeddings() if is_transformers(model) and model.can_generate() else None
    if type(head) is not nn.Linear or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return {}
    length = min(32, getattr(model.config, "max_position_embeddings", 32) // 2 + 1)
    tokens = torch.randint(head.out_features, (2, length), generator=generator_at("outliers"))
    seen: list[Tensor] = []
    with evaluating(model, ()), quietly(), head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(tokens.to(model.device))
    if not seen:
        return {}
    sizes = seen[0].flatten(0, -2).float().square().mean(0).sqrt().cpu()
    largest = sizes.topk(min(_MOST_OUTLIERS, len(sizes)))
    found = largest.indices[largest.values > _OUTLYING * sizes.median()].sort().values
    return {name: found for name, module in model.named_modules() if module is head and len(found)}
