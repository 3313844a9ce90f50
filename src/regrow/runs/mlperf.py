"""A run's events in the format of MLPerf's logs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError

MLPERF_LOG = "mlperf.log"


class Events:
    """Does nothing until it is `writing`."""

    def __init__(self) -> None:
        self._logger: Any = None

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        """A resumed run adds to its log."""
        with closing(logging.FileHandler(folder / MLPERF_LOG)) as handler:
            logger = logging.Logger("mlperf")  # outside the tree of loggers, so that no one else prints its lines
            logger.addHandler(handler)
            self._logger = library().MLLogger(logger, default_stack_offset=2, root_dir=str(Path(__file__).parents[2]))
            try:
                yield
            finally:
                self._logger = None

    def start(self, interval: str, **metadata: Any) -> None:
        if self._logger:
            self._logger.start(f"{interval}_start", metadata=metadata)

    def stop(self, interval: str, **metadata: Any) -> None:
        if self._logger:
            self._logger.end(f"{interval}_stop", metadata=metadata)

    def note(self, values: Mapping[str, Any], **metadata: Any) -> None:
        for key, value in values.items() if self._logger else ():
            self._logger.event(key, value, metadata=metadata)


def library() -> Any:
    try:
        from mlperf_logging.mllog import mllog
    except ImportError:
        raise InputError("log.mlperf needs the package mlperf-logging; run `pip install 'regrow[mlperf]'`") from None
    return mllog
