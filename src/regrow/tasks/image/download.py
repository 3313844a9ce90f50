"""Fetching the built-in data sets into the cache, once, whole and checked."""

import hashlib
import logging
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, exclusive

_TIMEOUT_SECONDS = 30
_MOST_BYTES = 1 << 28

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Source:
    """The addresses that hold a data set, in the order in which they are tried, and each file's SHA-256."""

    mirrors: tuple[str, ...]
    files: Mapping[str, str]


SOURCES = {
    "mnist": Source(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "fashion-mnist": Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        ),
        {
            "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
    ),
    "cifar10": Source(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
    ),
    "cifar100": Source(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"},
    ),
}


def downloaded(name: str) -> Path:
    """The cache folder of a data set, after fetching the files that it lacks."""
    source, folder = SOURCES[name], cache_folder("datasets", name)
    for file, sha256 in source.files.items():
        path = folder / file
        if not path.exists():
            with exclusive(path):
                if not path.exists():  # another process may have fetched it while this one waited
                    _fetch(path, [mirror + file for mirror in source.mirrors], sha256)
    return folder


def _fetch(path: Path, urls: list[str], sha256: str) -> None:
    partial, failures = path.with_name(f"{path.name}.partial"), []
    for url in urls:
        log.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MOST_BYTES)
            if hashlib.sha256(content).hexdigest() == sha256:
                partial.write_bytes(content)
                partial.replace(path)
                return
            failures.append(f"{url}: what arrived has the wrong checksum")
        except (OSError, HTTPException) as error:
            partial.unlink(missing_ok=True)
            failures.append(f"{url}: {getattr(error, 'reason', error)}")
    hint = f"Try again, put the file in {path.parent}, or give a copy of the data set as data.path"
    raise InputError("\n".join([f"cannot download {path.name}:", *(f"  {failure}" for failure in failures), hint]))
