"""A plan as text. What matters most comes last, where a terminal leaves it in view."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from textwrap import indent
from typing import Any

import yaml

from regrow.base.wording import Rows, as_table, counted
from regrow.config.layout import readable_size

Part = Mapping[str, Any]


def render(plan: Part) -> str:
    config, split, recommended = plan["config"], plan["split"], plan["recommended"]
    layout = config["layout"]
    shape = f"Layout: {counted(layout['replicas'], 'replica')} x {counted(layout['stages'], 'stage')}"
    shape += f" on {counted(layout['replicas'] * len(split['memory']), 'process', 'es')}"
    if layout["split"]:
        shape += ", split as given" + ("" if recommended else "; the planner recommends no other")
    sections = {
        "Config": yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True, width=116),
        "Blocks, for one micro-batch": _blocks(plan["blocks"]),
        "Batches": _batches(plan["batch"]),
        shape: _split(split),
    }
    if recommended:
        counts = ",".join(str(len(stage["blocks"])) for stage in recommended["stages"])
        sections[f"Recommended: --layout.split '[{counts}]'"] = _split(recommended)
    parts = [f"{title}\n{indent(text.rstrip(), '  ')}" for title, text in sections.items()]
    unrun = ["The model is too large to try here, so all of this is computed from its shapes."] * plan["shapes_only"]
    ending = [*unrun, _folder(plan), *(f"warning: {caution}" for caution in plan["cautions"])]
    return "\n\n".join([*parts, "\n".join(ending)])


def _blocks(blocks: Sequence[Part]) -> str:
    rows = [
        (
            block["name"] + " (recomputed)" * block["recomputed"],
            f"{block['parameters']:,}",
            _flops(block["flops"]),
            readable_size(block["activation_bytes"]),
        )
        for block in blocks
    ]
    return _table([("block", "parameters", "work", "activations"), *rows], texts=1)


def _batches(batch: Part) -> str:
    steps, per_epoch = batch["steps"], batch["steps_per_epoch"]
    lines = [f"{counted(batch['samples'], 'sample')}; {counted(steps, 'step')}, at {per_epoch:,} an epoch"]
    if batch["dropped"]:
        lines[0] += f"; {batch['dropped']:,} left out of each epoch"
    for title, step in (("a step", batch["step"]), ("an epoch's last step", batch["short_step"])):
        if step:
            lines.append(f"{title}: {_micro_batches(step['micro_batches'])}")
            lines += _shares(step["replicas"]) if len(step["replicas"]) > 1 else []
    return "\n".join(lines)


def _shares(replicas: Sequence[Sequence[int]]) -> list[str]:
    """A line for each range of replicas that get the same micro-batches."""
    lines = []
    for rows, alike in groupby(range(len(replicas)), key=replicas.__getitem__):
        first, *others = alike
        who = f"replicas {first} to {others[-1]}, each" if others else f"replica {first}"
        lines.append(f"  {who}: {_micro_batches(rows) if rows else 'nothing'}")
    return lines


def _micro_batches(rows: Sequence[int]) -> str:
    """Such as `100 samples, as 3 micro-batches of 32 and 1 of 4`."""
    full = rows.count(rows[0])
    text = f"{counted(sum(rows), 'sample')}, as {counted(full, 'micro-batch', 'es')} of {rows[0]:,}"
    return text if full == len(rows) else f"{text} and 1 of {rows[-1]:,}"


def _split(split: Part) -> str:
    total = sum(stage["flops"] for stage in split["stages"]) or 1
    stages = [
        (
            str(index),
            str(stage["process"]),
            _span(stage["blocks"]),
            f"{stage['parameters']:,}",
            _flops(stage["flops"]),
            f"{stage['flops'] / total:.0%}",
        )
        for index, stage in enumerate(split["stages"])
    ]
    memory = [(str(process), *map(readable_size, held.values())) for process, held in enumerate(split["memory"])]
    parts = [
        _table([("stage", "process", "blocks", "parameters", "work", "share"), *stages], texts=3),
        _table([("process", *split["memory"][0]), *memory], texts=1),
    ]
    if any(size for sent in split["traffic"] for size in sent.values()):
        sent = [(str(process), *map(readable_size, each.values())) for process, each in enumerate(split["traffic"])]
        parts.append(_table([("process", "sent in a step: to stages", "to replicas"), *sent], texts=1))
    if len(memory) > 1:
        parts.append(f"The pipeline is idle for {split['idle_share']:.0%} of a step.")
    return "\n\n".join(parts)


def _folder(plan: Part) -> str:
    step = plan["start_step"]
    state = ", which has finished" if plan["finished"] else f", which resumes at step {step:,}"
    return f"Run folder: {plan['out']}{state if step else ''}"


def _table(rows: Rows, texts: int) -> str:
    """The columns after the first `texts` hold amounts, and go to the right."""
    return as_table(rows, right=range(texts, len(rows[0])))


def _span(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]} ({len(names)})"


def _flops(flops: float) -> str:
    prefixes = ("", "k", "M", "G", "T", "P")
    power = min((len(f"{flops:.0f}") - 1) // 3, len(prefixes) - 1)
    return f"{flops / 1000**power:.1f} {prefixes[power]}FLOP"
