import os
import platform
import subprocess
import sys

import pytest

# In a fresh process, whose heap has no room to spare. Prints the MiB that stay resident inside, and afterwards.
SCRIPT = """
import psutil
from regrow.training.machine import keeping_freed_memory

def resident():
    return psutil.Process().memory_info().rss >> 20

before = resident()
with keeping_freed_memory():
    arrays = [b"x" * (4 << 20) for _ in range(50)]
    del arrays
    print(resident() - before)
print(resident() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is set up")
@pytest.mark.parametrize(("variables", "kept"), [({}, 200), ({"MALLOC_TRIM_THRESHOLD_": "100000"}, 0)])
def test_freed_memory_is_kept_until_the_end_unless_the_user_says_otherwise(variables, kept):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment | variables)
    assert list(map(int, output.split())) == pytest.approx([kept, 0], abs=10)
