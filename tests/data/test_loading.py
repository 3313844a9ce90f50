import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction

import numpy as np
import psutil
import pytest
import torch

from regrow.base.errors import InputError, RunError
from regrow.config.layout import LayoutSection
from regrow.data.batches import Batches
from regrow.data.loading import Loader

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")]


class Made:
    def __init__(self, item, length=11):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item(index), index


def in_order(item, length=11, size=2, micro=1):
    return Batches(Made(item, length), None, size=size, micro=micro, shuffle=False)


def forking(batches, steps, workers=1, **options):
    return Loader(LayoutSection(workers=workers, worker_start="fork", **options), batches, range, range(steps))


def plain(micros):
    return [(micro.index, micro.rows, micro.inputs.tolist(), micro.target.tolist()) for micro in micros]


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("share", [range, lambda count: range(1, count)], ids=["all", "sometimes none"])
def test_the_batches_never_depend_on_the_workers(share):
    data = Made(lambda _: np.array([torch.rand(()), np.random.rand(), random.random()]))
    batches, steps = Batches(data, None, size=5, micro=2), range(2, 9)
    expected = [plain(batches.fetch(step, micro) for micro in share(1 if step % 3 == 2 else 3)) for step in steps]
    for workers, prefetch in [(0, 2), (1, 1), (4, 3)]:
        with Loader(
            LayoutSection(workers=workers, prefetch=prefetch, worker_start="fork"), batches, share, steps
        ) as loader:
            assert [plain(loader.at(step)) for step in steps] == expected


def test_every_worker_has_work_and_all_are_gone_afterwards():
    with forking(in_order(lambda _: os.getpid(), size=1), 9, workers=3, prefetch=1) as loader:
        pids = {loader.at(step)[0].inputs.item() for step in range(9)}
    assert len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))


def test_a_step_may_be_repeated_or_left_out():
    with forking(in_order(lambda _: os.getpid(), size=1), 9) as loader:
        micros = [loader.at(step)[0] for step in (0, 0, 1, 6, 7, 10)]
    assert [micro.target.item() for micro in micros] == [0, 0, 1, 6, 7, 10]
    assert micros[4].inputs != os.getpid()


def test_workers_load_as_far_ahead_as_they_are_told(tmp_path):
    def item(index):
        (tmp_path / str(index)).touch()
        return torch.zeros(1_000_000)  # more than the line between the processes holds

    with forking(in_order(item, size=1), 11, prefetch=3) as loader:
        loader.at(0)
        wait_until((tmp_path / "3").exists)
        time.sleep(0.1)
        assert not (tmp_path / "4").exists()


def test_forking_after_a_threaded_operation_gives_the_same_sums():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.rand(1_000_000).sum()
        batches = in_order(lambda _: torch.rand(1_000_000).sum(), length=4, size=4)
        with forking(batches, 1) as loader:
            assert plain(loader.at(0)) == plain(batches.fetch(0, micro) for micro in range(4))
    finally:
        torch.set_num_threads(threads)


def test_forked_workers_do_not_share_the_position_of_an_open_file(tmp_path):
    def item(index):
        file.seek(index)
        time.sleep(0.01)
        return file.read(1)[0]

    (tmp_path / "data").write_bytes(bytes(range(100, 111)))
    with (tmp_path / "data").open("rb", buffering=0) as file, forking(in_order(item, size=11), 1, workers=3) as loader:
        assert [micro.inputs.item() for micro in loader.at(0)] == list(range(100, 111))


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError("bad item"), KeyError), (InputError("bad item"), InputError), (Awkward("bad", "item"), Awkward)],
)
def test_an_error_surfaces_at_its_own_step_with_the_traceback(error, kind):
    def faulty_transform(index):
        if index == 4:
            raise error
        return 0

    with forking(in_order(faulty_transform), 5, workers=2, prefetch=4) as loader:
        loader.at(0)
        loader.at(1)
        with pytest.raises(kind, match=r"(?s)in faulty_transform.*bad item.*item 4"):
            loader.at(2)
        assert [micro.target.item() for micro in loader.at(3)] == [6, 7]


def test_a_batch_may_hold_any_object_and_large_tensors():
    def collate(items):
        return {"share": Fraction(1, 3), "pid": os.getpid(), "large": torch.arange(100_000)}, torch.zeros(len(items))

    with forking(Batches(Made(float), collate, size=2, micro=2), 1) as loader:
        inputs = loader.at(0)[0].inputs
    assert inputs["pid"] != os.getpid()
    assert inputs["share"] == Fraction(1, 3)
    assert inputs["large"].equal(torch.arange(100_000))
    assert inputs["large"].data_ptr() % 64 == 0


def test_a_step_may_have_more_micro_batches_than_a_process_may_have_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = psutil.Process().num_fds() + 150
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        with forking(in_order(lambda _: torch.zeros(70_000), length=count, size=count), 1) as loader:
            assert [micro.target.item() for micro in loader.at(0)] == list(range(count))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_data_cannot_tell_that_it_is_in_a_worker():
    with forking(in_order(lambda _: torch.utils.data.get_worker_info() is None), 1) as loader:
        assert loader.at(0)[0].inputs.item()


def test_a_daemon_process_loads_its_own_data(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    with forking(in_order(lambda _: os.getpid()), 1) as loader:
        assert loader.at(0)[0].inputs.item() == os.getpid()


@pytest.mark.parametrize(
    ("die", "message"),
    [(lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"), (lambda: os._exit(3), "with status 3")],
)
def test_a_dead_worker_is_an_error(die, message):
    with (
        forking(in_order(lambda index: die() if index == 1 else 0), 5) as loader,
        pytest.raises(RunError, match=message),
    ):
        loader.at(0)


def test_a_worker_that_is_stuck_is_ended():
    with forking(in_order(lambda index: time.sleep(1000) if index == 2 else os.getpid()), 5) as loader:
        pid = loader.at(0)[0].inputs.item()
    assert not psutil.pid_exists(pid)


def test_data_that_cannot_be_spawned_is_refused_and_leaves_no_process():
    lock, before = threading.Lock(), psutil.Process().children()
    loader = Loader(LayoutSection(workers=1, worker_start="spawn"), in_order(lambda _: lock.locked()), range, range(3))
    with pytest.raises(InputError, match=r"layout\.worker_start"), loader:
        pass
    assert [child for child in psutil.Process().children() if child not in before] == []


SCRIPT = """
import collections, os, random, signal, socket, sys
import numpy, torch
from regrow.config.layout import LayoutSection
from regrow.data.batches import Batches
from regrow.data.loading import Loader

Inputs = collections.namedtuple("Inputs", "draws pid")

class Data:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return Inputs(torch.rand(2) + numpy.random.rand() + random.random(), os.getpid()), index

if __name__ == "__main__" or "unguarded" in sys.argv:
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    for number in signals:
        signal.signal(number, lambda *_: None)
    torch.set_default_dtype(torch.float64)
    socket.setdefaulttimeout(0.001)
    batches = Batches(Data(), None, size=2, micro=2)
    layouts = (LayoutSection(workers=1, worker_start=start) for start in ("fork", "spawn"))
    forked, spawned = (Loader(layout, batches, range, range(9)) for layout in layouts)
    with spawned, forked:
        for step in range(6):
            for number in signals:  # the first time, the spawned worker is still starting
                os.killpg(os.getpid(), number)
            for loader in (forked, spawned):
                inputs = loader.at(step)[0].inputs
                assert type(inputs) is Inputs and inputs.pid[0] != os.getpid()
                assert torch.equal(inputs.draws, batches.fetch(step, 0).inputs.draws)
        print("loaded", flush=True)
        sys.stdin.read()
"""


def test_workers_outlast_signals_to_the_group_but_not_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, pipe = [sys.executable, tmp_path / "script.py"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == "loaded\n"
            children = psutil.Process(trainer.pid).children()
        finally:
            trainer.kill()
    assert len(children) == 3  # with multiprocessing's resource tracker
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.slow
def test_a_script_that_spawns_workers_without_a_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", "unguarded"]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, start_new_session=True)
    assert 'needs `if __name__ == "__main__":`' in ended.stderr
