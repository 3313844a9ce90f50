"""Pickling a user's code for a new process, which will not run the user's script."""

import sys
from typing import BinaryIO

import cloudpickle

_SPAWNED_SCRIPT = "__mp_main__"


def ship(value: object, file: BinaryIO) -> None:
    """What the script defines goes whole. Cloudpickle knows a script by its usual name, not by multiprocessing's."""
    script = sys.modules.get(_SPAWNED_SCRIPT)
    if script is not None and script.__name__ == _SPAWNED_SCRIPT:
        cloudpickle.register_pickle_by_value(script)
    cloudpickle.dump(value, file)
