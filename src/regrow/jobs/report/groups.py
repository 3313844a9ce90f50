"""Runs that differ only in seed, and the settings that tell such groups apart."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from regrow.config.identity import settings_label, value_text
from regrow.jobs.report.runs import Run

_RECORDING = ("log", "checkpoint")


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    runs: list[Run]

    def setting(self, key: str) -> str:
        """Its value as text, or its several values. That is empty where the runs have no such key."""
        return ", ".join(dict.fromkeys(value_text(run.settings[key]) for run in self.runs if key in run.settings))


def group_by_seed(runs: Sequence[Run]) -> list[Group]:
    """A run that repeats a seed stays out of that seed's group, where it would make the spread look smaller."""
    by_seed: dict[tuple[str, int], dict[str, Run]] = {}
    for run in runs:
        shared = {key: value for key, value in run.settings.items() if key != "seed" and not _only_records(key)}
        if run.varied is not None:  # a sweep may have gone on with another layout
            shared = {key: value for key, value in shared.items() if not key.startswith("layout.")}
        alike, seed, repeat = json.dumps([shared, run.varied], sort_keys=True), value_text(run.settings.get("seed")), 0
        while seed in by_seed.setdefault((alike, repeat), {}):
            repeat += 1
        by_seed[alike, repeat][seed] = run
    members = [list(group.values()) for group in by_seed.values()]
    labels = [settings_label(group[0].varied or {}) for group in members]
    uses = Counter(labels)  # two sweeps may have varied the same settings
    return [
        Group(label if label and uses[label] == 1 else _name(group, runs), group)
        for label, group in zip(labels, members, strict=True)
    ]


def split_settings(groups: Sequence[Group]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The settings that differ between runs, with their value in each group; and those that all runs share."""
    runs = [run for group in groups for run in group.runs]
    differing, shared = {}, {}
    for key in {key: None for run in runs for key in run.settings}:
        if all(key in run.settings and run.settings[key] == runs[0].settings[key] for run in runs):
            shared[key] = groups[0].setting(key)
        else:
            differing[key] = [group.setting(key) for group in groups]
    return differing, shared


def distinguishing_settings(differing: dict[str, list[str]], most: int = 3) -> list[str]:
    """The keys to show beside a group's name: all that set groups apart, if they are few.

    Of the keys that some groups lack, only the density counts: it tells a sparse run from a dense one.
    """
    values = {key: {text for text in texts if text or key == "sparsity.density"} for key, texts in differing.items()}
    keys = [key for key in values if len(values[key]) > 1 and key != "seed" and not _only_records(key)]
    return keys if len(keys) <= most else []


def _name(members: Sequence[Run], runs: Sequence[Run]) -> str:
    """A pattern such as `rigl-*`, where there is one that no other run matches."""
    if len(members) == 1:
        return members[0].name
    start = re.sub(r"[0-9]+$", "", os.path.commonprefix([run.name for run in members]))  # noqa: RUF071 (not a path)
    if start and sum(run.name.startswith(start) for run in runs) == len(members):
        return f"{start}*"
    return f"{members[0].name} and {len(members) - 1} more"


def _only_records(key: str) -> bool:
    return key.partition(".")[0] in _RECORDING
