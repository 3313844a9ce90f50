import subprocess
import sys
from contextlib import suppress

import cloudpickle
import psutil
import pytest


@pytest.fixture(scope="module", autouse=True)
def _jobs_travel_by_value(request):
    """Workers cannot import a test module by the name that pytest gives it."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def start(tmp_path):
    """Starts Python, or another program, in `tmp_path`, and ends what is left of it after the test."""
    started = []

    def start(*arguments, program=sys.executable, env=None):
        command = [program, *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()
