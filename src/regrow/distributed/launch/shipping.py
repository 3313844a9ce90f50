"""Handing a user's code to a process that this one starts. Code can travel only as a pickle.

Loading a pickle runs code, so this one lies in a file that has no name, and the child inherits its descriptor.
"""

import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

from regrow.base.errors import InputError

_SPAWNED_SCRIPT = "__mp_main__"


@contextmanager
def shipped(value: object, refusal: str) -> Iterator[int]:
    """The descriptor for children to inherit. `refusal` says what cannot be pickled, with `{}` for the reason."""
    # What the script defines goes whole. Cloudpickle knows a script by its usual name, not by multiprocessing's.
    script = sys.modules.get(_SPAWNED_SCRIPT)
    if script is not None and script.__name__ == _SPAWNED_SCRIPT:
        cloudpickle.register_pickle_by_value(script)
    with tempfile.TemporaryFile() as file:
        try:
            cloudpickle.dump(value, file)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(refusal.format(error)) from error
        file.flush()
        yield file.fileno()


def load_shipped(descriptor: int) -> Any:
    """In the child. The file is mapped and not read, since all children share one position in it."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
        os.close(descriptor)
        return pickle.loads(content)
