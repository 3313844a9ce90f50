"""The files of one corpus, and their place in the cache."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from regrow.base.cache import cache_folder, cache_key
from regrow.base.rounding import ceil
from regrow.config.schema import DataSection
from regrow.tasks.cached import cached
from regrow.tasks.language.text import Piece, find_files, read_pieces

_CACHE_FORMAT = 1  # raise it when the same files would give other tokens
_WORTH_ANNOUNCING = 2**22
_HOLDOUT = 0.05

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Source:
    """`place` names the corpus in the cache, and `version` changes whenever one of its files does."""

    label: str
    files: tuple[Path, ...]
    text_key: str
    show_progress: bool
    place: str
    version: str

    @classmethod
    def find(
        cls, paths: Sequence[Path], setting: str, text_key: str, *, show_progress: bool, apart: "Source | None" = None
    ) -> "Source":
        """The text at `paths`, without the files of `apart`: validation text often lies in the training folder."""
        files = find_files(paths, setting)
        taken = {file.resolve() for file in apart.files} if apart else set()
        files = [file for file in files if file.resolve() not in taken] or files
        stats = [(file.resolve(), file.stat()) for file in files]
        return cls(
            label=f"{setting} {', '.join(map(str, paths))}",
            files=tuple(files),
            text_key=text_key,
            show_progress=show_progress,
            place=cache_key([path.resolve() for path in paths], text_key, apart and apart.place),
            version=cache_key(
                _CACHE_FORMAT, [(file, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for file, at in stats]
            ),
        )

    def pieces(self, purpose: str) -> Iterator[Piece]:
        """One pass over the text."""
        with self.reading(purpose) as advance:
            yield from read_pieces(self.files, self.text_key, advance)

    @contextmanager
    def reading(self, purpose: str) -> Iterator[Callable[[int], object]]:
        """Tells the user the `purpose` of a long pass over the files, and its progress, which it takes in bytes."""
        total = sum(file.stat().st_size for file in self.files)
        if long := total > _WORTH_ANNOUNCING:
            log.info("%s, once: %s (%.0f MB)", purpose, self.label, total / 1e6)
        console = Console(stderr=True)
        columns = (purpose, BarColumn(), DownloadColumn(), TimeRemainingColumn())
        hidden = not (long and self.show_progress and console.is_terminal)
        with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
            bar = progress.add_task(purpose, total=total)
            yield lambda amount: progress.advance(bar, amount)

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        """The folder that `write` fills from this version of the text."""
        return cached(cache_folder("text", self.place), self.version, name, write)


def sources_of(section: DataSection, text_key: str, *, show_progress: bool) -> tuple[Source, Source | None]:
    """The text for training, and that for validation if it lies apart."""
    find = partial(Source.find, text_key=text_key, show_progress=show_progress)
    val = find(section.val_path, "data.val_path") if section.val_path else None
    return find(section.path or [_help_topics()], "data.path", apart=val), val


def held_out_of(count: int, share: float | None, usual_most: int) -> int:
    """How many of `count` validate under `data.holdout`."""
    return min(ceil(_HOLDOUT * count), usual_most) if share is None else ceil(share * count)


def _help_topics() -> Path:
    """A file of the English text that comes with Python, for runs that name no data.

    Its topics quote each other at length. Each paragraph is kept once, or validation would meet the training text.
    """
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs).encode()
    home, name = cache_folder("text", cache_key(text)), "python-help-topics.txt"
    return cached(home, "1", "topics", lambda folder: (folder / name).write_bytes(text)) / name
