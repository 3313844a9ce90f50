import subprocess
import sys

import pytest

from regrow.base.errors import InputError
from regrow.data.cache import cache_folder, exclusive


def test_the_cache_follows_its_own_variable_then_xdg_then_home(tmp_path, monkeypatch):
    expected = {
        "REGROW_CACHE": "REGROW_CACHE/a",
        "XDG_CACHE_HOME": "XDG_CACHE_HOME/regrow/a",
        "HOME": "HOME/.cache/regrow/a",
    }
    for name in expected:
        monkeypatch.setenv(name, str(tmp_path / name))
    for name, folder in expected.items():
        assert cache_folder("a").samefile(tmp_path / folder)
        monkeypatch.delenv(name)


def test_a_cache_that_cannot_be_made_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="set REGROW_CACHE"):
        cache_folder("a")


def test_a_process_waits_for_the_holder_and_goes_on_when_it_dies(tmp_path):
    holder = """
import os, pathlib, sys, time
from regrow.data.cache import exclusive
with exclusive(path := pathlib.Path(sys.argv[1])):
    print(flush=True)
    time.sleep(0.3)
    path.write_text("filled")
    os._exit(1)
"""
    with subprocess.Popen([sys.executable, "-c", holder, tmp_path / "entry"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with exclusive(tmp_path / "entry"):
            assert (tmp_path / "entry").read_text() == "filled"
