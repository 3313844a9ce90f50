"""Which text trains and which validates. That follows from the data alone, so every run on it holds out the same."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, cast

from regrow.base.errors import InputError
from regrow.base.rounding import ceil
from regrow.base.task import BatchedData, Task
from regrow.base.wording import listed
from regrow.config.schema import DataSection
from regrow.data.cache import cache_folder, cache_key, cached
from regrow.data.content import file_digests
from regrow.data.corpus.arrays import DamagedCacheError
from regrow.data.corpus.metadata import metadata_among
from regrow.data.corpus.source import Source
from regrow.data.formats.documents import find_files, holds_records
from regrow.runs.checkpoint import Checkpoint

_FILE = "split.txt"
_APART = b"apart"
_HOLDOUT = 0.05
_MOST_CHARACTERS = 4_000_000
_ROLES = {
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "heldout", "holdout"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_FILLERS = {"train", "training", "of", "part", "shard", "set", "data", "split"}
_SHARD_HASH = re.compile(r"(\d+-of-\d+)-[0-9a-f]+")  # as in the hub's train-00000-of-00002-3fa1c9.parquet

log = logging.getLogger("regrow")


class Split(Enum):
    APART = auto()
    """Validation and test files do not train, and text is held out before anything is learnt from it."""
    LAST_TOKENS = auto()
    """Version 0.1's split: every file trains, and the last tokens or sequences validate."""


class Sources(NamedTuple):
    train: Source
    val: Source | None

    def with_end_held_out(self, share: float | None) -> "Sources":
        """If nothing validates yet, the end of the training text does."""
        if self.val or share == 0:
            return self
        count = self.train.characters()
        held_out = held_out_of(count, share, _MOST_CHARACTERS)
        return Sources(*self.train.cut_at(count - held_out)) if held_out < count else self


def files_with_split(checkpoint: Checkpoint) -> Mapping[str, bytes]:
    """A checkpoint's files, one of which names its split. Version 0.1 did not write that one."""
    return {_FILE: _last_tokens_of(checkpoint.state.get("data", {}).get("train", "")), **checkpoint.files}


def with_split(make: Callable[[Split], Task], files: Mapping[str, bytes]) -> Task:
    """The task that `make` gives under the right split for a checkpoint's `files`, and which stores that split.

    Weights from version 0.1 keep its split on the text that trained them: under another, they would validate on what
    they have learnt. On any other text they get the split of a new run.
    """
    if (stored := files.get(_FILE, _APART)) != _APART:
        try:
            task = make(Split.LAST_TOKENS)
        except DamagedCacheError:
            raise
        except InputError:
            pass  # that version would have refused these files too, as it does a corpus's metadata
        else:
            if stored == _last_tokens_of(cast(BatchedData, task.train).fingerprint()):
                return replace(task, files={**task.files, _FILE: stored})
    task = make(Split.APART)
    return replace(task, files={**task.files, _FILE: _APART})


def sources_of(section: DataSection, text_key: str, holdout: float | None, split: Split, *, progress: bool) -> Sources:
    """The files that train, and those that validate if any lie apart."""
    paths = section.path or [_help_topics()]
    label = f"data.path {', '.join(map(str, paths))}"
    val = _text_files(section.val_path, "data.val_path", split)
    val_label = f"data.val_path {', '.join(map(str, section.val_path))}"
    train = _text_files(paths, "data.path", split)

    if split is Split.LAST_TOKENS:
        taken = {file.resolve() for file in val}
        kept = [file for file in train if file.resolve() not in taken]
    else:
        roles = _roles(train, paths)
        train = [file for file in train if file not in roles]
        if not train:
            raise InputError(
                f"{label} holds only files for validation and tests ({listed([file.name for file in roles])}); "
                "add the training text, or name a file itself to train on it"
            )
        if not val and holdout is None:
            val = [file for file, role in roles.items() if role == "val" and file.stat().st_size]
            val_label = f"the validation text in {label}"
        if roles:
            log.info("Not trained on, being named for validation or tests: %s.", listed([*map(str, roles)]))
        apart = set(file_digests([*val, *roles]))  # by content, which also finds copies
        kept = [file for file, digest in zip(train, file_digests(train), strict=True) if digest not in apart]
        if not (kept or section.val_path):
            raise InputError(f"the training text in {label} is a copy of its validation or test text; give other text")
    if not kept:
        log.warning("data.val_path holds all the text of %s, so the scores are those of training text.", label)

    def source(files: Sequence[Path], label: str, part: str) -> Source:
        place = cache_key([path.resolve() for path in paths], [path.resolve() for path in section.val_path], part)
        return Source.of(files, label, f"{place}-{split.name}", text_key, show_progress=progress)

    return Sources(source(kept or train, label, "train"), source(val, val_label, "val") if val else None)


def held_out_of(count: int, share: float | None, usual_most: int) -> int:
    """How many of `count` validate under `data.holdout`."""
    return min(ceil(_HOLDOUT * count), usual_most) if share is None else ceil(share * count)


def _text_files(paths: Sequence[Path], setting: str, split: Split) -> list[Path]:
    """Version 0.1 took a README for text, so its runs still do."""
    files = find_files(paths, setting)
    if split is Split.LAST_TOKENS:
        return files
    if metadata := set(metadata_among(files, paths)):
        names = listed(sorted(map(str, metadata)))
        if not (files := [file for file in files if file not in metadata]):
            raise InputError(f"{setting} holds only files that describe a corpus ({names}); add the corpus's shards")
        log.info("Left out, as they describe the corpus: %s.", names)
    plain = [str(file) for file in files if not holds_records(file)]
    if 0 < len(plain) < len(files):
        log.info("Read as plain text, beside the JSON Lines or Parquet: %s.", listed(plain))
    return files


def _last_tokens_of(fingerprint: str) -> bytes:
    """A fingerprint starts with the digest of the tokens, which no length of sequence changes."""
    return f"last tokens of {fingerprint.partition(':')[0]}".encode()


def _roles(files: Sequence[Path], paths: Sequence[Path]) -> dict[Path, str]:
    """`val` or `test`, for each file that its name, or that of a folder below one of `paths`, sets apart."""
    named = {path.resolve() for path in paths if path.is_file()}
    folders = sorted(paths, key=lambda path: -len(path.parts))
    below = {
        file: next(file.relative_to(folder).parts for folder in folders if file.is_relative_to(folder))
        for file in files
        if not (named and file.resolve() in named)
    }
    names = {name for parts in below.values() for name in parts}
    others = {_words(name.partition(".")[0]) for name in names}
    role_of = {name: role for name in names if (role := _role(name, others))}
    found = {file: [role_of[name] for name in parts if name in role_of] for file, parts in below.items()}
    return {file: roles[0] for file, roles in found.items() if roles}


def _role(name: str, others: set[tuple[str, ...]]) -> str | None:
    """`val` or `test`, if such a word stands alone (`wiki.valid.tokens`) or is all that tells the name from another.

    So `tales-test.txt` beside `tales-train.txt` has one, and `the-turing-test.txt` among other books has none.
    """
    for words in map(_words, name.split(".")):
        for index, word in enumerate(words):
            rest = words[:index] + words[index + 1 :]
            if word in _ROLES and (not rest or rest in others):
                return _ROLES[word]
    return None


def _words(name: str) -> tuple[str, ...]:
    """A name's words, without numbers or words such as `part` that do not tell one text from another."""
    name = _SHARD_HASH.sub(r"\1", name.lower())
    return tuple(word for word in re.findall(r"[^\W\d_]+", name) if word not in _FILLERS)


def _help_topics() -> Path:
    """A file of the English text that comes with Python, for runs that name no data.

    Its topics quote each other at length. Each paragraph is kept once, or validation would meet the training text.
    """
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs).encode()
    home, name = cache_folder("text", cache_key(text)), "python-help-topics.txt"
    return cached(home, "1", "topics", lambda folder: (folder / name).write_bytes(text)) / name
