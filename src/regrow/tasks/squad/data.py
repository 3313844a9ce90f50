"""The task's data sets. A training item is one window; a validation item is a question with all its windows.

So no question is ever split between micro-batches, and its answer does not depend on the layout.
"""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.task import BatchedData
from regrow.base.wording import listed
from regrow.data.formats.documents import find_files
from regrow.data.formats.tables import JSON_SUFFIXES
from regrow.data.paths import has_suffix
from regrow.tasks.squad.config import QuestionsSection
from regrow.tasks.squad.model import VERSION_2
from regrow.tasks.squad.questions import Question, has_unanswerable, read_questions
from regrow.tasks.squad.windows import Cutter, Window, with_whole_answer

_VALIDATING = ("dev", "val")
_HELD_OUT = re.compile(r"(dev|val|valid|validation|test)(?![a-z])", re.IGNORECASE)

log = logging.getLogger("regrow")


class Items:
    """The windows of a micro-batch, item by item. It is no pytree, so it is not searched for tensors."""

    def __init__(self, windows: Sequence[Sequence[Window]], *, are_questions: bool) -> None:
        self.windows, self.are_questions = windows, are_questions

    def with_rows(self, *tensors: Tensor) -> Iterator[tuple[Sequence[Window], list[Tensor]]]:
        """Each item's windows, and its rows of each tensor."""
        parts = [tensor.detach().cpu().split(list(map(len, self.windows))) for tensor in tensors]
        return ((windows, rows) for windows, *rows in zip(self.windows, *parts, strict=True))


@dataclass(frozen=True)
class Targets:
    spans: Tensor
    """`[rows, 2]`: the positions of each answer's first and last tokens."""
    padding: Tensor
    items: Items


class Questions(BatchedData):
    """Nothing is read before it is needed, so scoring a checkpoint needs no training data."""

    def __init__(self, files: Callable[[], list[Path]], cutter: Cutter, *, validates: bool) -> None:
        self._files, self._cutter, self._validates = files, cutter, validates
        self.records: dict[str, bytes] = {}
        """Files for the checkpoints that say what these questions teach. It is filled when training reads them."""

    @cached_property
    def questions(self) -> list[Question]:
        questions = read_questions(self._files())
        if unlabelled := next((each for each in questions if each.answers is None), None):
            raise InputError(
                f'{unlabelled.place} has no "answers"; give them, as [] where the context holds none, '
                "or answer the file with `regrow predict`"
            )
        return questions

    @cached_property
    def _items(self) -> list[list[Window]]:
        by_question = self._cutter.cut(self.questions)
        if self._validates:  # neighbours of like length need next to no padding
            return sorted(by_question, key=lambda windows: windows[0].positions.stop)
        if lost := [each for each in self.questions if each.answers and each.span() is None]:
            others = f" (and so do {len(lost) - 1:,} more)" if len(lost) > 1 else ""
            raise InputError(
                f"{lost[0].place} has an answer that is not in its context{others}; "
                "copy each answer from the context, letter for letter"
            )
        if has_unanswerable(self.questions):
            self.records[VERSION_2] = b""
        return [[window] for windows in by_question for window in with_whole_answer(windows)]

    def __len__(self) -> int:
        return len(self._items)

    def fetch(self, indices: Tensor, epoch: int) -> tuple[dict[str, Tensor], Targets]:
        items = [self._items[index] for index in indices.tolist()]
        windows = [window for item in items for window in item]
        inputs, spans = self._cutter.inputs(windows), torch.tensor([window.label() for window in windows])
        return inputs, Targets(spans, inputs["attention_mask"] == 0, Items(items, are_questions=self._validates))

    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for question in self.questions:
            golds = [tuple(gold) for gold in question.answers or ()]
            content.update(ascii((question.text, question.context, golds)).encode())
        return content.hexdigest()


def data_sets(section: QuestionsSection, cutter: Cutter, *, by_name: bool) -> tuple[Questions | None, Questions | None]:
    """With `by_name`, what a folder names for validation or testing is not trained on, even if it does not validate."""
    paths, validating = section.path, _files(section.val_path, "data.val_path")
    if not validating:
        found = _files([path for path in paths if path.is_dir()], "data.path")
        validating = [file for file in found if file.name.lower().startswith(_VALIDATING)]
        others = {*_files(paths, "data.path")} - {*validating} if validating else set()
        if validating and all(by_name and _is_held_out(file, paths) for file in others):
            paths = ()
    train = Questions(partial(_training_files, paths, validating, by_name), cutter, validates=False) if paths else None
    return train, Questions(validating.copy, cutter, validates=True) if validating else None


def _training_files(paths: Sequence[Path], validating: Sequence[Path], by_name: bool) -> list[Path]:
    found, taken = _files(paths, "data.path"), {file.resolve() for file in validating}
    files = [file for file in found if file.resolve() not in taken] or found
    unused = [file for file in files if by_name and _is_held_out(file, paths)]
    names = listed([str(file) for file in unused])
    if unused == files:
        raise InputError(f"data.path has only {names}, named for validation or testing; name the file to train on")
    if unused:
        log.info("Named for validation or testing, so not trained on: %s.", names)
    return [file for file in files if file not in unused]


def _is_held_out(file: Path, given: Sequence[Path]) -> bool:
    """Whether its name or a subfolder's says so, under each of the given paths that lead to it."""
    ways = [file.relative_to(path).parts for path in given if file.is_relative_to(path)]
    return bool(ways) and all(any(map(_HELD_OUT.match, parts)) for parts in ways)


def _files(paths: Sequence[Path], setting: str) -> list[Path]:
    """The files that are named, and the JSON files in the folders that are."""
    if missing := next((path for path in paths if not path.exists()), None):
        raise InputError(f"{setting}: {missing} does not exist; give SQuAD's JSON files, or a folder of them")
    files = [file for file in find_files(paths, setting) if file in paths or has_suffix(file, JSON_SUFFIXES)]
    if paths and not files:
        raise InputError(f"{setting}: there is no .json or .jsonl file in {', '.join(map(str, paths))}")
    return files
