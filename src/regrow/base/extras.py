"""Importing the libraries that only an extra installs."""

import importlib
from typing import Any

from regrow.base.errors import InputError


def library(module: str) -> Any:
    """A module that comes with the extra `hub`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this needs {module}, which is not installed; run `pip install 'regrow[hub]'`") from None
